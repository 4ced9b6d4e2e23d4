"""Starts a detector from the weights of one that differs in its classes, size or anchors."""

import logging
from collections.abc import Sequence

from tf_anchors.anchors.levels import AnchorLevel
from tf_anchors.models.detector import Detector

_log = logging.getLogger(__name__)


def transferred(
    source: Detector,
    class_names: Sequence[str],
    img_shape: tuple[int, int],
    levels: Sequence[AnchorLevel] | None = None,
) -> Detector:
    """A net with the weights of `source`, but for predictors that now mean something else."""
    if levels and len(levels) != len(source.levels):
        raise ValueError(f"The model has {len(source.levels)} anchor levels, not {len(levels)}.")
    net = source.adapted(class_names, img_shape, levels)
    kinds = ["class_predictors"] if source.class_names != net.class_names else []
    if [len(x.sizes) for x in source.levels] != [len(x.sizes) for x in net.levels]:
        kinds = ["class_predictors", "box_predictors"]
    if not all(hasattr(net.head, x) for x in kinds):
        raise ValueError("This model's head fits only its own classes and anchors.")
    if kinds:
        _log.warning("The classes or anchors are new, so their predictors start afresh.")
    fresh = {id(w) for kind in kinds for layer in getattr(net.head, kind) for w in layer.weights}
    for old, new in zip(source.weights, net.weights, strict=True):
        if id(new) not in fresh:
            new.assign(old)
    return net
