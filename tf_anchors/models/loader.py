"""Loads a `.keras` file without running code from it."""

import json
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import keras

from tf_anchors.files import MAX_FILE_BYTES, PathLike, local_path
from tf_anchors.models.detector import Detector
from tf_anchors.models.presets import ssd_module

_COMPUTING = re.compile(
    r"keras(\.src)?(\.(layers|ops|models|initializers|regularizers|constraints|dtype_policies"
    r"|applications|activations)(\.\w+)*)?"
)
"""The modules of Keras whose classes only compute, but for those of `_REACHING`."""
_REACHING = re.compile("Lambda|lambda|TFSM|Torch|Jax|Flax|Lookup|Vectorization|FeatureSpace")
_MARKERS = {"__tuple__", "__keras_tensor__", "__numpy__", "__tensor__", "__slice__", "__ellipsis__"}


def load_model(path: PathLike) -> Detector:
    """Loads a `Detector` or an `SSDNet`, without its optimiser.

    It builds Keras's own computing layers, and classes that this process has registered with
    `keras.saving.register_keras_serializable`. A file that names anything else is refused.
    """
    if local_path(path).suffix.lower() != ".keras":
        raise ValueError(f"{path}: expected a .keras model, such as from train or convert.")
    try:
        with zipfile.ZipFile(path) as archive, archive.open("config.json") as file:
            stored = json.loads(file.read(MAX_FILE_BYTES))
        kind = {"Detector": Detector, "SSDNet": ssd_module().SSDNet}.get(stored["class_name"])
        if kind is None:
            raise ValueError(f"It holds a {stored['class_name']}.")
        for entry in _objects(stored["config"]):
            _check(entry)
        net = kind.from_config(stored["config"])
        net.load_weights(path)
    except (zipfile.BadZipFile, LookupError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not a usable detector. {error}") from None
    return net


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    """Each entry from which Keras would make an object."""
    if isinstance(config, dict):
        if "class_name" in config:
            yield config
        config = list(config.values())
    if isinstance(config, list):
        for value in config:
            yield from _objects(value)


def _check(entry: dict[str, Any]) -> None:
    name, module = entry["class_name"], str(entry.get("module"))
    if name == "function":
        name = registered = entry["config"]
        activations = set(dir(keras.activations)) - {"get", "serialize", "deserialize"}
        allowed = name in activations and module in ("builtins", "keras.activations")
    else:
        registered = entry.get("registered_name")
        computing = bool(_COMPUTING.fullmatch(module)) and not _REACHING.search(name)
        allowed = name in _MARKERS or (computing and name[0].isupper())
    if not allowed and registered not in keras.saving.get_custom_objects():
        raise ValueError(
            f"It names {name}, which could run code. Export the model from the program that "
            "defines it, or register that class there with register_keras_serializable."
        )
