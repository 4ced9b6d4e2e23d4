"""The parts of a detector as plain JSON values, and back."""

import functools
import json
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import keras

from tf_anchors.anchors.levels import AnchorLevel
from tf_anchors.files import Stored, upgraded
from tf_anchors.matching.atss import match_atss
from tf_anchors.matching.iou import match_iou
from tf_anchors.models.stages import all_layers
from tf_anchors.ops.losses import multibox_loss, rpn_loss
from tf_anchors.ops.quality import quality_loss

if TYPE_CHECKING:
    from tf_anchors.models.detector import Detector

FORMAT_VERSION = 2
"""Of the configuration and the layout of the weights in a `.keras` file."""

_Net = TypeVar("_Net", bound="Detector")
_OURS = (match_atss, match_iou, multibox_loss, quality_loss, rpn_loss)
_FUNCTIONS: dict[str, Callable[..., Any]] = {function.__name__: function for function in _OURS}


def _from_version_1(config: Stored) -> Stored:
    """Version 1 held only an `SSDNet`, in float32 and with SSD's own matcher and loss."""
    matcher, loss = _function_config(match_iou), _function_config(multibox_loss)
    new: Stored = {"dtype": "float32", "best_threshold": None, "frozen": []}
    return config | new | {"matcher": matcher, "loss": loss}


def common_config(net: "Detector") -> Stored:
    """What every kind of detector stores besides its parts."""
    return {
        "format_version": FORMAT_VERSION,
        "dtype": keras.dtype_policies.serialize(net.dtype_policy),
        "best_threshold": net.best_threshold,
        "frozen": [k for k, layer in enumerate(all_layers(net)) if not layer.trainable],
        "matcher": _function_config(net.matcher),
        "loss": _function_config(net.loss_function),
    }


def from_config(from_parts: Callable[..., _Net], config: Stored) -> _Net:
    """Makes the net of a configuration of any version, and gives it its `common_config`."""
    config = upgraded(config, FORMAT_VERSION, {1: _from_version_1})
    net = from_parts(config, dtype=keras.dtype_policies.get(config["dtype"]))
    net.matcher = _function_from(config["matcher"], "matcher")
    net.loss_function = _function_from(config["loss"], "loss_function")
    net.best_threshold = config["best_threshold"]
    for k, layer in enumerate(all_layers(net)):
        layer.trainable = k not in config["frozen"]
    return net


def identity(net: "Detector") -> Stored:
    """See `Detector.identity`. Keras numbers its layers' names per process, so those stay out."""
    shapes = [(tuple(weight.shape), weight.trainable) for weight in net.weights]
    checksum = zlib.crc32(repr(shapes).encode())
    return {
        **design_config(net.class_names, net.img_shape, net.levels),
        "preprocessing": net.preprocessing.name,
        "matcher": _function_config(net.matcher),
        "loss": _function_config(net.loss_function),
        "layers": f"{net.count_params():,} weights, checksum {checksum:08x}",
    }


def design_config(
    class_names: Sequence[str], img_shape: Sequence[int], levels: Sequence[AnchorLevel]
) -> Stored:
    """The classes, the input size and the anchors."""
    return {
        "class_names": list(class_names),
        "img_shape": list(img_shape),
        "levels": [json.loads(level.to_json()) for level in levels],
    }


def _function_config(function: Callable[..., Any]) -> Stored:
    """One of our functions, or a `functools.partial` of one. Any other keeps only its name."""
    inner, options = getattr(function, "func", function), getattr(function, "keywords", {})
    name = getattr(inner, "__name__", type(inner).__name__)
    plain = all(isinstance(value, str | int | float | None) for value in options.values())
    if _FUNCTIONS.get(name) is inner and plain and not getattr(function, "args", ()):
        return {"name": name, "options": dict(options)}
    return {"name": name, "options": None}


def _function_from(config: Stored, attribute: str) -> Callable[..., Any]:
    """The inverse of `_function_config`. A function that was not kept says so when it is called."""
    name, options = config["name"], config["options"]
    if options is not None:
        return functools.partial(_FUNCTIONS[name], **options) if options else _FUNCTIONS[name]

    def missing(*_: Any) -> Any:
        raise ValueError(
            f"This model was trained with {name}, and a model's file holds no code. "
            f"To train it further, set net.{attribute} again."
        )

    missing.__name__ = name
    return missing


def with_policy(config: Any, policy: str) -> Any:
    """The configuration with this dtype policy in every layer."""
    if isinstance(config, list | tuple):
        return type(config)(with_policy(x, policy) for x in config)
    if not isinstance(config, dict):
        return config
    if str(config.get("class_name")).endswith("DTypePolicy"):
        return keras.dtype_policies.serialize(keras.dtype_policies.get(policy))
    return {key: with_policy(value, policy) for key, value in config.items()}


def rebuilt(net: _Net, config: Stored) -> _Net:
    """A new net from `net`'s changed configuration. Its code is loaded, and so trusted."""
    kinds = {type(layer) for layer in all_layers(net)}
    # Keras finds its own, and a layer named here would hide an op of that name, such as Add.
    classes = {x.__name__: x for x in kinds if not x.__module__.startswith("keras.")}
    stored = {"class_name": "Rebuilt", "config": config}
    new = keras.saving.deserialize_keras_object(
        stored, custom_objects=classes | {"Rebuilt": type(net)}, safe_mode=False
    )
    new.matcher, new.loss_function = net.matcher, net.loss_function
    return new
