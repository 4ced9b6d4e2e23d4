"""Fetches and reads safetensors files of ImageNet weights."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tf_anchors.extras import optional
from tf_anchors.files import PathLike, local_path


class HubModel(NamedTuple):
    """A model on the Hugging Face hub, at a fixed commit."""

    name: str
    revision: str

    def download(self) -> str:
        """The path of its weights in the hub's cache."""
        hub = optional("huggingface_hub", "train")
        try:
            return hub.hf_hub_download(self.name, "model.safetensors", revision=self.revision)
        except Exception as error:  # the hub's HTTP client has errors of its own
            raise OSError(
                f"Cannot download {self.name}: {error} Run again, or pass a local copy of its "
                "model.safetensors as --init."
            ) from error


def tensor_names(path: PathLike) -> list[str]:
    """The names in a safetensors file."""
    safetensors = optional("safetensors", "train")
    try:
        with safetensors.safe_open(local_path(path), "numpy") as file:
            return list(file.keys())
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path}: not a whole safetensors file ({error}). Fetch it again."
        ) from None


def read_tensors(path: PathLike, names: Iterable[str], model: str) -> dict[str, np.ndarray]:
    """The named tensors of a safetensors file that should hold `model`."""
    names = list(names)
    if missing := sorted(set(names) - set(tensor_names(path))):
        raise ValueError(f"{path}: not the weights of {model}, since it has no {missing[0]}.")
    with optional("safetensors", "train").safe_open(path, "numpy") as file:
        return {name: file.get_tensor(name) for name in names}
