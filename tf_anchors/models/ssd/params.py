"""The record that describes an SSD net. `ssd_vgg_300` exports it."""

import json
import numbers
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from tf_anchors.anchors.levels import AnchorLevel, Stride, positive_numbers
from tf_anchors.anchors.ssd import ssd_levels
from tf_anchors.anchors.storage import load_anchors
from tf_anchors.files import PathLike
from tf_anchors.models.design import check_width

_PREPROCESSING = ["ssd_tensorflow", "imagenet"]
_PER_LEVEL = ("feat_shapes", "anchor_sizes", "anchor_ratios", "anchor_steps", "normalizations")


class SSDParams(NamedTuple):
    """SSD-TensorFlow's twelve parameters, then ours. Change them with `_replace`."""

    img_shape: tuple[int, int]
    """The (height, width) that images are resized to."""
    num_classes: int
    """Counts the background."""
    no_annotation_label: int
    """Not used. Label a region -1 to have it ignored."""
    feat_layers: Sequence[str]
    """The blocks that have heads, one per level."""
    feat_shapes: Sequence[Sequence[int]]
    """For information. Anchors follow the real prediction layers."""
    anchor_size_bounds: Sequence[float]
    """For information. `ssd_size_bounds_to_values` turns bounds into `anchor_sizes`."""
    anchor_sizes: Sequence[Sequence[float]]
    """Per level, `(s, t)` in pixels. See `ssd_level`."""
    anchor_ratios: Sequence[Sequence[float]]
    """Per level, ratios of width / height."""
    anchor_steps: Sequence[Stride]
    """Per level, pixels between cells. None spreads the cells evenly over any image."""
    anchor_offset: float
    """The centre's place in its cell."""
    normalizations: Sequence[float]
    """Per level, the starting scale of an L2 normalisation before the head, or -1 for none."""
    prior_scaling: Sequence[float]
    """What `(dx, dy, dw, dh)` are divided by."""
    topology: str = "ssd300"
    """`"ssd300"` or `"ssd512"`, which differ from block 10 on."""
    width: float = 1.0
    """Multiplies the number of filters in each layer."""
    class_names: Sequence[str] | None = None
    """The names of labels 1, 2, and so on, without the background."""
    preprocessing: str = "ssd_tensorflow"
    """`"ssd_tensorflow"` or `"imagenet"`: how `detect` resizes and normalises."""
    anchor_levels: Sequence[AnchorLevel] | None = None
    """If given, these replace the anchor sizes, ratios, steps and offset."""

    def with_anchors(self, path: PathLike) -> "SSDParams":
        """These parameters with the levels and the image size of an anchor file."""
        grid = load_anchors(path)
        return self._replace(anchor_levels=grid.levels, img_shape=grid.img_shape)

    def adapted(
        self,
        class_names: Sequence[str],
        img_shape: tuple[int, int] | None,
        levels: Sequence[AnchorLevel] | None,
    ) -> "SSDParams":
        """These parameters for other classes and, where given, another size and other anchors."""
        return self._replace(
            num_classes=len(class_names) + 1,
            class_names=list(class_names),
            img_shape=img_shape or self.img_shape,
            anchor_levels=levels or self.anchor_levels,
        )


def checked_levels(params: SSDParams) -> tuple[AnchorLevel, ...]:
    """Checks the parameters, and returns their anchor levels."""
    if not isinstance(params, SSDParams):
        raise TypeError(
            f"params must be an SSDParams, not {type(params).__name__}. "
            "Start from SSDNet.default_params._replace(...)."
        )
    for name in ("img_shape", "prior_scaling", "feat_layers", *_PER_LEVEL):
        if not isinstance(getattr(params, name), list | tuple | np.ndarray):
            raise TypeError(f"{name} must be a list, not {getattr(params, name)!r}.")
    for name in _PER_LEVEL if params.anchor_levels is None else ("anchor_levels", "normalizations"):
        if len(getattr(params, name)) != len(params.feat_layers):
            raise ValueError(
                f"{name} has {len(getattr(params, name))} entries and feat_layers has "
                f"{len(params.feat_layers)}. Give one entry per level."
            )
    if len(positive_numbers("prior_scaling", params.prior_scaling)) != 4:
        raise ValueError(f"prior_scaling must hold 4 numbers, not {params.prior_scaling}.")
    check_width(params.width)
    if params.preprocessing not in _PREPROCESSING:
        raise ValueError(
            f"preprocessing must be one of {_PREPROCESSING}, not {params.preprocessing!r}."
        )
    _check_classes(params.num_classes, params.class_names)
    if params.anchor_levels is not None:
        return tuple(params.anchor_levels)
    return ssd_levels(
        params.anchor_sizes, params.anchor_ratios, params.anchor_steps, params.anchor_offset
    )


def _check_classes(count: int, names: Sequence[str] | None) -> None:
    if not isinstance(count, numbers.Integral):
        raise TypeError(f"num_classes must be an int, not {count!r}.")
    if count < 2:
        raise ValueError(f"num_classes counts the background, so it is at least 2, not {count}.")
    if names is not None and (
        isinstance(names, str) or not len(set(names)) == len(names) == count - 1
    ):
        raise ValueError(
            f"num_classes is {count} with the background, so class_names needs {count - 1} "
            f"distinct names, not {names!r}."
        )


def to_config(params: SSDParams) -> dict[str, Any]:
    """The parameters as plain JSON values."""

    def plain(value: Any) -> Any:
        return asdict(value) if isinstance(value, AnchorLevel) else value.tolist()

    return json.loads(json.dumps(params._asdict(), default=plain))


def from_config(config: dict[str, Any]) -> SSDParams:
    """The inverse of `to_config`, with tuples where the presets have them."""
    params = SSDParams(**config)
    levels = config["anchor_levels"]
    return params._replace(
        img_shape=tuple(config["img_shape"]),
        feat_shapes=list(map(tuple, params.feat_shapes)),
        anchor_sizes=list(map(tuple, params.anchor_sizes)),
        anchor_levels=levels and tuple(AnchorLevel(**level) for level in levels),
    )
