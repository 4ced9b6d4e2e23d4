"""Ready detectors, by name."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tf_anchors.anchors.levels import AnchorLevel
from tf_anchors.files import PathLike
from tf_anchors.models import mobilenet
from tf_anchors.models.design import check_width, square_level
from tf_anchors.models.preset_names import PRESETS
from tf_anchors.models.ssd import weights as vgg_weights
from tf_anchors.models.ssd.params import SSDParams

if TYPE_CHECKING:
    from tf_anchors.models.detector import Detector

LITE_SHAPE = (320, 320)
LITE_LEVELS = tuple(square_level(stride, stride) for stride in (8, 16, 32))


def build(
    kind: type["Detector"],
    name: str,
    class_names: Sequence[str],
    *,
    img_shape: tuple[int, int] | None = None,
    levels: Sequence[AnchorLevel] | None = None,
    weights: PathLike | None = "imagenet",
    width: float = 1.0,
    **options: Any,
) -> "Detector":
    """See `Detector.from_preset`."""
    if name not in PRESETS:
        raise ValueError(f"The preset must be one of {PRESETS}, not {name!r}.")
    check_width(width)
    if weights is not None and width != 1:
        raise ValueError(
            f"ImageNet weights need a width of 1, not {width}. "
            "Start from random ones, with --init scratch or weights=None."
        )
    path = None if weights == "imagenet" else weights
    if name == "lite":
        backbone = mobilenet.mobilenet(width, options.get("dtype"))
        if weights is not None:
            mobilenet.load_imagenet(backbone, path)
        shape, levels = img_shape or LITE_SHAPE, levels or LITE_LEVELS
        net = kind(backbone, class_names, shape, levels=levels, **options)
    else:
        params = ssd_preset(name)._replace(width=width, preprocessing="imagenet")
        net = ssd_module().SSDNet(params.adapted(class_names, img_shape, levels), **options)
        if weights is not None:
            vgg_weights.load_imagenet(net, path)
    return net


def ssd_module() -> Any:
    """`ssd_vgg_300`, which is built on this package and so is found by name."""
    return importlib.import_module("ssd_vgg_300")


def ssd_preset(name: str) -> SSDParams:
    """The parameters of `"ssd300"`, `"ssd300_voc"` or `"ssd512"`."""
    return getattr(ssd_module(), name.upper())
