"""Decides which detections found an object, by VOC's rule and by COCO's.

Images are judged a few hundred at a time, and only some 30 bytes a detection outlive that, so
memory stays small. Boxes here are in pixels.
"""

from collections.abc import Iterable
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import numpy as np

from tf_anchors.serving.overlap import area, covered, iou

FALSE_ALARM, HIT, EXCUSED = 0, 1, 2

COCO_IOUS = np.linspace(0.5, 0.95, 10)
COCO_SIZES = {
    "all": (0, np.inf),
    "small": (0, 32**2),
    "medium": (32**2, 96**2),
    "large": (96**2, np.inf),
}
"""Areas in pixels, with both ends included."""

_COCO_MOST = 100  # detections of one class in one image
_IOU_BITS = 1 << np.arange(len(COCO_IOUS), dtype=np.uint16)
_INCLUSIVE = np.array([0, 0, 1, 1])  # in VOC, the far corner is a pixel of the box
_CHUNK = 256


class Scored(NamedTuple):
    """One image's M objects, and its K detections by falling score."""

    boxes: np.ndarray  # [M, 4]
    labels: np.ndarray  # [M]; below 1 marks a region that is ignored for every class
    difficult: np.ndarray  # [M]
    crowd: np.ndarray  # [M]
    areas: np.ndarray  # [M], which COCO's sizes go by
    found_boxes: np.ndarray  # [K, 4]
    found_labels: np.ndarray  # [K]
    scores: np.ndarray  # [K]


class DetectionTable(NamedTuple):
    """The verdict on every detection, in the order given."""

    image: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    outcome: np.ndarray
    """By VOC's rule: `FALSE_ALARM`, `HIT` or `EXCUSED`."""
    coco_hits: np.ndarray
    """A column for each of `COCO_SIZES`, in which bit `t` is set for a hit at `COCO_IOUS[t]`."""
    coco_false_alarms: np.ndarray


class ObjectTable(NamedTuple):
    """What became of every object, in the order given. A score of 0 stands for no detection."""

    image: np.ndarray
    labels: np.ndarray
    counted: np.ndarray
    """Whether VOC's rule expects it to be found."""
    coco_counted: np.ndarray
    """The same by COCO's, with a column for each of `COCO_SIZES`."""
    hit_score: np.ndarray
    wrong_score: np.ndarray
    """Of the best false alarm that lies on it and has another class."""
    wrong_label: np.ndarray


class _Pairs(NamedTuple):
    """The detections and objects that touch, as row numbers."""

    detection: np.ndarray
    object: np.ndarray
    same_class: np.ndarray


_Table = TypeVar("_Table", DetectionTable, ObjectTable)


def judge(images: Iterable[Scored], voc_iou: float = 0.5) -> tuple[DetectionTable, ObjectTable]:
    """Judges the detections of one or more images."""
    stream, done = iter(images), 0
    # These grow in place. Joining a list of chunks at the end would hold everything twice.
    stores = [[bytearray() for _ in kind._fields] for kind in (DetectionTable, ObjectTable)]
    while chunk := list(islice(stream, _CHUNK)):
        tables = _judge_chunk(chunk, done, voc_iou)
        for store, column in zip(chain(*stores), chain(*tables), strict=True):
            store.extend(column.tobytes())
        done += len(chunk)
    return _from_bytes(stores[0], tables[0]), _from_bytes(stores[1], tables[1])


def _from_bytes(stores: list[bytearray], like: _Table) -> _Table:
    pairs = zip(stores, like, strict=True)
    return type(like)(*(np.frombuffer(x, y.dtype).reshape(-1, *y.shape[1:]) for x, y in pairs))


def _judge_chunk(
    images: list[Scored], first: int, voc_iou: float
) -> tuple[DetectionTable, ObjectTable]:
    numbers = np.arange(first, first + len(images), dtype=np.int32)
    detection_image = numbers.repeat([len(image.scores) for image in images])
    object_image = numbers.repeat([len(image.labels) for image in images])
    chunk = Scored(*map(np.concatenate, zip(*images, strict=True)))
    chunk = chunk._replace(
        labels=chunk.labels.astype(np.int32), crowd=chunk.crowd | (chunk.labels < 1)
    )
    detection, target = _touching(images)
    labels = chunk.labels[target]
    pairs = _Pairs(detection, target, (chunk.found_labels[detection] == labels) | (labels < 1))

    outcome, hit, wrong = _voc_rule(chunk, pairs, voc_iou)
    coco_counted = _in_sizes(chunk.areas) & ~chunk.crowd[:, None]
    coco = _coco_rule(chunk, pairs, _ranks(detection_image, chunk.found_labels), coco_counted)
    # Row -1, for no detection, is the one appended.
    scores, labels = np.append(chunk.scores, np.float32(0)), np.append(chunk.found_labels, 0)
    counted = ~(chunk.difficult | chunk.crowd)
    fates = scores[hit], scores[wrong], labels[wrong]
    return (
        DetectionTable(detection_image, chunk.found_labels, chunk.scores, outcome, *coco),
        ObjectTable(object_image, chunk.labels, counted, coco_counted, *fates),
    )


def _touching(images: list[Scored]) -> np.ndarray:
    """`[2, P]`: the detections and objects that are within a pixel, numbered over all images."""
    pairs, first = [], np.zeros((2, 1), int)
    for image in images:
        ymin, xmin, ymax, xmax = image.found_boxes.T[..., None]
        top, left, bottom, right = (image.boxes + [-1, -1, 1, 1]).T
        near = (ymin < bottom) & (xmin < right) & (ymax > top) & (xmax > left)
        pairs.append(first + near.nonzero())
        first = first + np.array(near.shape)[:, None]
    return np.concatenate(pairs, axis=1)


def _voc_rule(chunk: Scored, pairs: _Pairs, threshold: float) -> tuple[np.ndarray, ...]:
    """A detection is judged by the object of its class that it overlaps most.

    It is a hit if it is the first there, and is excused if that object is difficult. VOC has no
    crowds: a detection that is no hit is excused if it lies in one.

    Returns:
        Each detection's outcome. Each object's hit, and best false alarm of another class, or -1.
    """
    found, boxes = chunk.found_boxes[pairs.detection], chunk.boxes[pairs.object]
    overlap, crowd = iou(found + _INCLUSIVE, boxes + _INCLUSIVE), chunk.crowd[pairs.object]
    close = (overlap >= threshold) & ~crowd

    def claims(allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The detections that have such a pair, their nearest objects, and each object's first."""
        order = np.flatnonzero(allowed)[np.argsort(-overlap[allowed], kind="stable")]
        claimants, nearest = np.unique(pairs.detection[order], return_index=True)
        claimed = pairs.object[order[nearest]]
        objects, earliest = np.unique(claimed, return_index=True)
        first = np.full(len(chunk.labels), -1)
        first[objects] = claimants[earliest]
        return claimants, claimed, first

    outcome = np.full(len(chunk.scores), FALSE_ALARM, np.int8)
    in_crowd = crowd & pairs.same_class & (covered(found, boxes) >= threshold)
    outcome[pairs.detection[in_crowd]] = EXCUSED
    claimants, claimed, hit = claims(close & pairs.same_class)
    outcome[hit[hit >= 0]] = HIT
    outcome[claimants[chunk.difficult[claimed]]] = EXCUSED
    *_, wrong = claims(close & ~pairs.same_class & (outcome[pairs.detection] == FALSE_ALARM))
    return outcome, hit, wrong


def _coco_rule(
    chunk: Scored, pairs: _Pairs, ranks: np.ndarray, counted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By falling score, each detection takes the free object that it overlaps most.

    It prefers an object that counts, and is excused if it takes another, or takes none and is of
    the wrong size itself. A crowd is always free. Detections of equal rank are in different images
    or classes and never compete, so one step serves them all, at all sizes and IoUs.

    Returns:
        `coco_hits` and `coco_false_alarms` of a `DetectionTable`.
    """
    kept = pairs.same_class & (ranks[pairs.detection] < _COCO_MOST)
    detection, target = pairs.detection[kept], pairs.object[kept]
    found, boxes = chunk.found_boxes[detection], chunk.boxes[target]
    overlap = _coco_overlap(found, boxes, chunk.crowd[target])
    order = np.lexsort([overlap, detection, ranks[detection]])  # a detection's best pair is last
    order = order[overlap[order] >= COCO_IOUS[0]]

    taken = np.zeros((len(chunk.labels), len(COCO_SIZES), len(COCO_IOUS)), bool)
    hits, matched = np.zeros((2, len(ranks), len(COCO_SIZES)), np.uint16)
    steps = np.split(order, np.flatnonzero(np.diff(ranks[detection[order]])) + 1)
    for step in filter(len, steps):
        objects, count = target[step], len(step)
        available = (overlap[step, None, None] >= COCO_IOUS) & ~taken[objects]
        preference = np.arange(1, count + 1)[:, None] + count * counted[objects]
        rows, starts = np.unique(detection[step], return_index=True)
        choice = np.maximum.reduceat(available * preference[..., None], starts)  # 0 for none
        hits[rows], matched[rows] = (choice > count) @ _IOU_BITS, (choice > 0) @ _IOU_BITS
        row, size, level = choice.nonzero()
        chosen = objects[(choice[row, size, level] - 1) % count]
        taken[chosen, size, level] = ~chunk.crowd[chosen]
    liable = _in_sizes(area(chunk.found_boxes)) & (ranks < _COCO_MOST)[:, None]
    return hits, ~matched * liable


def _coco_overlap(found: np.ndarray, boxes: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """IoU, or the share inside a crowd, from a corner and sides as a COCO file states them.

    Hand-made boxes often meet a threshold exactly, and then the order of the arithmetic decides.
    """
    sides = [(x[:, 2:] - x[:, :2]).round(9) for x in (found, boxes)]
    ends = np.minimum(found[:, :2] + sides[0], boxes[:, :2] + sides[1])
    shared = (ends - np.maximum(found[:, :2], boxes[:, :2])).clip(0).prod(axis=1)
    own, other = (x.prod(axis=1) for x in sides)
    whole = np.where(crowd, own, own + other - shared)
    return np.divide(shared, whole, out=np.zeros_like(shared), where=shared > 0)


def _ranks(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How many earlier detections have the same image and label."""
    groups = images.astype(np.int64) << 32 | labels
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(order), int)
    ranks[order] = np.arange(len(order)) - groups[order].searchsorted(groups[order])
    return ranks


def _in_sizes(areas: np.ndarray) -> np.ndarray:
    least, most = np.transpose(list(COCO_SIZES.values()))
    areas = areas.round(6)[:, None]  # so that a side of 32 is not 32.00000000000001
    return (areas >= least) & (areas <= most)
