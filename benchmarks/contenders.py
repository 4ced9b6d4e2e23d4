"""What enters a race, and how the outputs of two entries are compared.

A library's module has one function for each op. It takes a case, and returns a `Contender` for each
of its modes or, for a mode that cannot run, the reason.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

SWAPPED = [1, 0, 3, 2]  # x first to y first, and back
NO_FORCE = "forces no match, which is less work"
SHARED_FORCE = "forces each object's first best anchor, even where two objects share it"
LEAVES_DELTAS = "does not zero the deltas of the anchors that it drops, which is less work"
_MOST_COMPARED = 2_000_000


def as_arrays(outputs):
    """Each output as it is, or an even sample of a very large one."""
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    flat = [np.asarray(x).ravel() for x in outputs]
    return {k: x[:: 1 + x.size // _MOST_COMPARED] for k, x in enumerate(flat)}


def as_targets(labels, deltas):
    """Labels from 1, and the deltas of the positives."""
    labels = np.maximum(np.ravel(labels), 0)
    return {"labels": labels, "deltas": np.reshape(deltas, (-1, 4)) * (labels > 0)[:, None]}


def as_detections(boxes, scores, labels=None):
    """A row for each detection, from per-image arrays in which padding scores 0 or less."""
    rows = []
    for image, (own_boxes, own_scores) in enumerate(zip(boxes, scores, strict=True)):
        ones = np.ones(len(own_scores))
        own_labels = ones if labels is None else labels[image]
        table = np.column_stack([image * ones, own_labels, own_scores, own_boxes])
        rows.append(table[np.asarray(own_scores) > 0])
    return {"detections": rows}


def as_sample(labels):
    """Samples are random, so only each image's numbers of positives and negatives can agree."""
    labels = np.asarray(labels)
    return {"positives": (labels > 0).sum(axis=1), "negatives": (labels == 0).sum(axis=1)}


def as_anchor_sizes(boxes):
    """Each library places, orders and rounds anchors its own way. The sizes, in thirds of an
    octave, are common to all."""
    boxes = np.reshape(boxes, (-1, 4))
    return {"sizes": np.sort(np.round(1.5 * np.log2((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))))}


class Contender(NamedTuple):
    call: Callable[[], Any]
    """What is timed."""
    read: Callable[[Any], dict] = as_arrays
    """Brings the call's outputs into the form that all share. It is not timed."""
    differs: str = ""
    """What it computes differently, if anything."""


def agreement(ours, theirs):
    """The share of the values that agree, in the output where that is lowest."""
    if "detections" in ours:
        pairs = list(zip(ours["detections"], theirs["detections"], strict=True))
        shared = sum((abs(a[:, None] - b) < 1e-3).all(-1).any(-1).sum() for a, b in pairs)
        return shared / sum(max(len(a), len(b)) for a, b in pairs)
    return min(_share_close(ours[name], theirs[name]) for name in ours)


def _share_close(a, b):
    """Zeros on both sides do not count, or any two sparse tables would agree."""
    if a.shape != b.shape:
        return 0.0
    used = (a != 0) | (b != 0)
    close = np.isclose(a[used], b[used], rtol=1e-3, atol=1e-4 * np.abs(a[used]).mean())
    return close.mean()
