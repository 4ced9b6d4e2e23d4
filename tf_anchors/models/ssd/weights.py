"""Reads other libraries' weights, under the names of `SSDNet.named_weights`."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import keras
import numpy as np
import tensorflow as tf

from tf_anchors.files import PathLike, local_path
from tf_anchors.models.hub import HubModel, read_tensors, tensor_names
from tf_anchors.models.ssd.params import SSDParams

IMAGENET = HubModel("timm/vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f")

_FIRST = "conv1/conv1_1/weights"
_TORCH_LAYERS = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
_log = logging.getLogger(__name__)


class Restorable(Protocol):
    """What this module needs of an `SSDNet`."""

    @property
    def params(self) -> SSDParams: ...

    @property
    def named_weights(self) -> dict[str, keras.Variable]: ...


class Checkpoint:
    """A TF1 name-based checkpoint of SSD-TensorFlow, or of slim's `vgg_16`.

    Attributes:
        shapes: Of the variables, by name without the scope.
        backbone_only: Whether it is `vgg_16`.
        topology: See `SSDParams`.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = _prefix(local_path(path))
        try:
            self._reader = tf.train.load_checkpoint(self.path)
        except (tf.errors.OpError, ValueError, RuntimeError) as error:
            raise ValueError(f"{path}: cannot read a checkpoint here ({error}).") from None
        shapes = self._reader.get_variable_to_shape_map()
        scopes = [name.removesuffix(_FIRST) for name in shapes if name.endswith(_FIRST)]
        if len(scopes) != 1:
            raise ValueError(
                f"{path}: expected one variable named */{_FIRST}, and found {len(scopes)}. "
                "Give a TF1 checkpoint of SSD-TensorFlow or of slim's vgg_16."
            )
        self._scope = scopes[0]
        self.shapes = {name.removeprefix(self._scope): tuple(s) for name, s in shapes.items()}
        self.backbone_only = self._scope == "vgg_16/"
        self.topology = "ssd512" if "block12/conv4x4/weights" in self.shapes else "ssd300"

    def read(self, name: str) -> np.ndarray:
        """One variable."""
        if name not in self.shapes:
            raise ValueError(f"{self.path} has no variable {self._scope}{name}. Check the preset.")
        try:
            return self._reader.get_tensor(self._scope + name)
        except (tf.errors.OpError, IndexError, RuntimeError) as error:
            raise ValueError(f"{self.path}: its data is missing or damaged ({error}).") from None

    @property
    def num_classes(self) -> int:
        """Counts the background."""
        head = min((x.split("/")[0] for x in self.shapes if "_box/" in x), default="block4_box")
        scores, moves = (len(self.read(f"{head}/conv_{x}/biases")) for x in ("cls", "loc"))
        return 4 * scores // moves


def _prefix(path: Path) -> str:
    if not path.is_dir():
        return re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    # The folder's "checkpoint" file often holds a path from the machine that wrote it.
    state = tf.train.get_checkpoint_state(str(path))
    latest = state and re.split(r"[/\\]", state.model_checkpoint_path)[-1]
    found = sorted({x.name.removesuffix(".index") for x in path.iterdir() if _is_checkpoint(x)})
    if latest not in found and len(found) != 1:
        raise ValueError(f"{path} holds {len(found)} checkpoints {found}. Name one.")
    return str(path / (latest if latest in found else found[0]))


def _is_checkpoint(path: Path) -> bool:
    return path.is_file() and path.suffix in (".index", ".ckpt")


def restore(net: Restorable, path: PathLike, *, reset_classes: bool = False) -> None:
    """Gives an `SSDNet` the weights of a TF1 checkpoint, all or none. See `SSDNet.restore`."""
    checkpoint, weights = Checkpoint(path), net.named_weights
    if checkpoint.backbone_only:
        values = {name: checkpoint.read(name) for name in weights if re.match(r"conv\d/conv", name)}
        if "fc6/weights" in checkpoint.shapes:
            dense = [checkpoint.read(f"fc{k}/{x}") for k in "67" for x in ("weights", "biases")]
            values |= _subsampled(*dense)
        assign(net, values, path)
        _log.warning("Restored the VGG16 backbone alone. The other layers need training.")
        return
    # SSD512 has every variable of SSD300, but its last blocks stride differently.
    if checkpoint.topology != net.params.topology:
        raise ValueError(
            f"{path} has the layers of {checkpoint.topology}, and this net those of "
            f"{net.params.topology}. Choose the preset that it was trained with."
        )
    skipped = [name for name in weights if reset_classes and "/conv_cls/" in name]
    values = {name: checkpoint.read(name) for name in weights if name not in skipped}
    if not skipped and checkpoint.num_classes != net.params.num_classes:
        raise ValueError(
            f"The checkpoint has {checkpoint.num_classes} classes and this net has "
            f"{net.params.num_classes}. Pass reset_classes=True to load all but the class heads."
        )
    assign(net, values, path)
    if skipped:
        _log.warning("Skipped the %d class-head variables. They need training.", len(skipped))


def load_imagenet(net: Restorable, path: PathLike | None = None) -> None:
    """Gives an `SSDNet` the ImageNet weights of VGG16, from conv1 to conv7.

    Args:
        net: It must have `preprocessing="imagenet"`.
        path: A safetensors file of timm's or torchvision's VGG16. The default comes from the
            Hugging Face hub.
    """
    if net.params.preprocessing != "imagenet" or net.params.width != 1:
        raise ValueError(
            "ImageNet weights need preprocessing='imagenet' and width=1, not "
            f"{net.params.preprocessing!r} and {net.params.width}. Or train from scratch."
        )
    path = path or IMAGENET.download()
    timm = "pre_logits.fc1.bias" in tensor_names(path)
    dense = ["pre_logits.fc1", "pre_logits.fc2"] if timm else ["classifier.0", "classifier.3"]
    layers = [f"features.{k}" for k in _TORCH_LAYERS] + dense
    keys = [f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]
    arrays = list(read_tensors(path, keys, "VGG16").values())
    arrays[-4], arrays[-2] = arrays[-4].reshape(-1, 512, 7, 7), arrays[-2].reshape(4096, -1, 1, 1)
    arrays = [x.transpose(2, 3, 1, 0) if x.ndim == 4 else x for x in arrays]
    convolutions = [f"conv{b}/conv{b}_{k + 1}" for b in range(1, 6) for k in range(2 + (b > 2))]
    names = [f"{layer}/{kind}" for layer in convolutions for kind in ("weights", "biases")]
    # Subsampling keeps 9 of fc6's 49 taps and a quarter of fc7's inputs. Unless the rest make up
    # for them, as in dropout, the image all but vanishes from block 7 and every block after it.
    top = _subsampled(*arrays[-4:])
    top["conv6/weights"] = top["conv6/weights"] * (49 / 9)
    top["conv7/weights"] = top["conv7/weights"] * 4
    assign(net, dict(zip(names, arrays[:-4], strict=True)) | top, path)


def _subsampled(
    fc6: np.ndarray, bias6: np.ndarray, fc7: np.ndarray, bias7: np.ndarray
) -> dict[str, np.ndarray]:
    """The paper's conv6 and conv7: every third tap and every fourth unit of the dense layers."""
    return {
        "conv6/weights": fc6[::3, ::3, :, ::4],
        "conv6/biases": bias6[::4],
        "conv7/weights": fc7[:, :, ::4, ::4],
        "conv7/biases": bias7[::4],
    }


def assign(net: Restorable, values: Mapping[str, np.ndarray], source: object) -> None:
    """Sets the weights that the net has, once all their values are seen to fit."""
    weights = net.named_weights
    used = {name: value for name, value in values.items() if name in weights}
    for name, value in used.items():
        if value.shape != tuple(weights[name].shape):
            raise ValueError(
                f"{source}: {name} has shape {value.shape}, and this net needs "
                f"{tuple(weights[name].shape)}. Check the preset, the width and the anchors."
            )
        if not np.isfinite(value).all():
            raise ValueError(f"{source}: {name} is not finite. Use an earlier checkpoint.")
    for name, value in used.items():
        weights[name].assign(value)
