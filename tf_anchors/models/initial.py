"""Gives a preset its starting weights, from whichever kind of file holds them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tf_anchors.anchors.levels import AnchorLevel
from tf_anchors.models.detector import Detector
from tf_anchors.models.hub import tensor_names
from tf_anchors.models.preset_names import PRESET_ADVICE, SSD_PRESETS
from tf_anchors.models.presets import ssd_module, ssd_preset
from tf_anchors.models.ssd.weights import Checkpoint


def _is_checkpoint(init: str) -> bool:
    return init not in ("imagenet", "scratch") and Path(init).suffix.lower() != ".safetensors"


def implied_preset(init: str, levels: Sequence[AnchorLevel] | None) -> str:
    """The preset that these weights and anchors belong to. Where they name none, it is `lite`."""
    by_levels = {len(ssd_preset(name).feat_layers): name for name in ("ssd300", "ssd512")}
    ssd = by_levels.get(len(levels or ()))
    if _is_checkpoint(init):
        if not Checkpoint(init).backbone_only:
            raise ValueError(PRESET_ADVICE)
        return ssd or "ssd300"
    if init not in ("imagenet", "scratch"):
        return ssd or "ssd300" if "features.0.weight" in tensor_names(init) else "lite"
    return ssd or "lite"


def initial_net(init: str, preset: str, class_names: Sequence[str], **options: Any) -> Detector:
    """A preset with weights from `"imagenet"`, `"scratch"`, a safetensors file or a TF1 checkpoint.

    `options` are `img_shape`, `levels` and `width`, as for `Detector.from_preset`.
    """
    if not _is_checkpoint(init):
        weights = None if init == "scratch" else init
        return Detector.from_preset(preset, class_names, weights=weights, **options)
    checkpoint = Checkpoint(init)
    if preset not in SSD_PRESETS:
        raise ValueError(f"{init} holds the weights of VGG. Choose a preset from {SSD_PRESETS}.")
    net = Detector.from_preset(preset, class_names, weights=None, **options)
    same = checkpoint.backbone_only or checkpoint.num_classes == len(class_names) + 1
    net.restore(init, reset_classes=not same)
    return net


def converted(path: str, preset: str, class_names: Sequence[str] | None) -> Detector:
    """A whole SSD-TensorFlow checkpoint as a net."""
    checkpoint = Checkpoint(path)
    if checkpoint.backbone_only:
        raise ValueError(f"{path} holds VGG16 alone. Pass it to train --init.")
    params = ssd_preset(preset)._replace(
        num_classes=checkpoint.num_classes, class_names=class_names
    )
    net = ssd_module().SSDNet(params)
    net.restore(path)
    return net
