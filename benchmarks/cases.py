"""The inputs that every contender gets, as NumPy arrays."""

import gzip
import json
from collections import defaultdict
from functools import partial
from xml.etree import ElementTree

import numpy as np

from benchmarks.sets import DATA
from tf_anchors import reference


def _ssd(side, chain, wide, strides, maps):
    ratios = [(2, 0.5, 3, 1 / 3) if k in wide else (2, 0.5) for k in range(len(maps))]
    levels = [reference.ssd_level(chain[k : k + 2], r, strides[k]) for k, r in enumerate(ratios)]
    return levels, [(n, n) for n in maps], (side, side)


def _on_image(levels, height, width):
    maps = [(-(-height // level.stride), -(-width // level.stride)) for level in levels]
    return levels, maps, (height, width)


def fpn(height, width):
    """RetinaNet's pyramid, with nine anchors a cell."""
    return _on_image(reference.fpn_levels(), height, width)


def atss_pyramid(height, width):
    """The pyramid of the ATSS paper, with one square anchor of 8 strides a cell."""
    return _on_image(reference.fpn_levels(scale=8, octaves=1, ratios=[1]), height, width)


SSD300 = _ssd(
    300,
    (21, 45, 99, 153, 207, 261, 315),
    range(1, 4),
    (8, 16, 32, 64, 100, 300),
    (38, 19, 10, 5, 3, 1),
)
FPN = fpn(800, 1344)
RPN = _on_image([reference.faster_rcnn_level()], 600, 800)


def anchors_of(grid):
    return np.float32(reference.AnchorGrid(*grid).boxes)


def in_pixels(boxes, grid):
    return np.float32(boxes * np.tile(grid[2], 2))


def random_boxes(rng, count, smallest=0.03, largest=0.8):
    """Sides spread evenly in the logarithm, ratios from 1/2 to 2, all inside the image."""
    side = np.exp(rng.uniform(np.log(smallest), np.log(largest), (count, 1)))
    size = np.minimum(side * 2 ** (rng.uniform(-0.5, 0.5, (count, 1)) * [1, -1]), 1)
    low = rng.uniform(0, 1 - size)
    return np.float32(np.hstack([low, low + size]))


def _padded(images, grid=SSD300, classes=21):
    most = max(1, *map(len, images))
    boxes = np.float32([np.pad(x, [(0, most - len(x)), (0, 0)]) for x in images])
    real = np.arange(most) < np.array([len(x) for x in images])[:, None]
    labels = np.int32(np.random.default_rng(0).integers(1, classes, real.shape) * real)
    return {"grid": grid, "boxes": boxes, "labels": labels}


def generated(batch, objects, grid=SSD300, exactly=False, classes=21, **sides):
    rng = np.random.default_rng(batch + objects)
    counts = [objects] * batch if exactly else rng.poisson(objects, batch).clip(1)
    return _padded([random_boxes(rng, count, **sides) for count in counts], grid, classes)


def voc2007():
    coco = json.loads(gzip.decompress((DATA / "voc2007_boxes/pascal_val2007.json.gz").read_bytes()))
    boxes = defaultdict(list)
    for box in coco["annotations"]:
        boxes[box["image_id"]].append(box["bbox"])
    convert = partial(reference.convert_boxes, source="xywh")
    images = coco["images"][:32]
    return _padded(
        [convert(boxes[x["id"]], source_shape=(x["height"], x["width"])) for x in images]
    )


def bccd():
    def boxes(path):
        found = ElementTree.parse(path).iter("bndbox")
        sides = [[float(x.findtext(k)) for k in ("ymin", "xmin", "ymax", "xmax")] for x in found]
        return np.divide(sides, [480, 640] * 2)

    return _padded([boxes(path) for path in sorted((DATA / "bccd/Annotations").iterdir())[:32]])


def padded_to(count, make):
    case = make()
    extra = [(0, 0), (0, count - case["labels"].shape[1])]
    boxes = np.pad(case["boxes"], [*extra, (0, 0)])
    return case | {"boxes": boxes, "labels": np.pad(case["labels"], extra)}


def atss_scene(batch, objects, size, force):
    return generated(batch, objects, atss_pyramid(*size), exactly=batch == 1) | {"force": force}


def heads(batch, classes, grid=SSD300):
    """Noise under a background bias, as after training, and a few objects with many anchors."""
    rng = np.random.default_rng(classes)
    anchors = anchors_of(grid)
    logits = rng.standard_normal((batch, len(anchors), classes), np.float32) * 1.5
    deltas = rng.standard_normal((batch, len(anchors), 4), np.float32) * 0.5
    scene = generated(batch, 8, grid, classes=classes)
    targets = reference.assign_targets(anchors, scene["boxes"], scene["labels"], force="ties")
    logits[..., 0] += 9
    image, anchor = np.nonzero(targets.labels)
    logits[image, anchor, targets.labels[image, anchor]] += 10
    deltas[image, anchor] += targets.deltas[image, anchor]
    wanted = {"labels": targets.labels, "wanted": np.float32(targets.deltas)}
    return {"anchors": anchors, "logits": logits, "deltas": deltas, **wanted}


def sigmoid_heads(batch, classes, grid=SSD300):
    """Scores around 0.01, which is where a RetinaNet starts."""
    case = heads(batch, classes + 1, grid)
    return {"logits": case["logits"][..., 1:] - 4.6, "labels": case["labels"]}


def rpn_heads(batch, grid=RPN):
    rng, count = np.random.default_rng(3), len(anchors_of(grid))
    logits = rng.standard_normal((batch, count, 1), np.float32)
    deltas = rng.standard_normal((batch, count, 4), np.float32) * 0.5
    return {"grid": grid, "logits": logits, "deltas": deltas}


def rpn_targets(batch, sampled=False):
    scene = generated(batch, 8, RPN, classes=2)
    rule = {"positive_iou": 0.7, "negative_iou": 0.3, "force": "ties", "scaling": (1, 1, 1, 1)}
    targets = reference.assign_targets(anchors_of(RPN), scene["boxes"], scene["labels"], **rule)
    if sampled:
        draws = np.random.default_rng(0).random(targets.labels.shape)
        targets = reference.sample_targets(targets, draws)
    return rpn_heads(batch) | {"labels": targets.labels, "wanted": np.float32(targets.deltas)}


def box_sets(count, grid):
    rng, anchors = np.random.default_rng(0), anchors_of(grid)
    return {"anchors": anchors, "boxes": random_boxes(rng, count or len(anchors))}


def photo():
    """A uint8 camera frame, of smooth patches with some noise."""
    rng = np.random.default_rng(0)
    patches = rng.integers(0, 224, (12, 16, 3), np.uint8).repeat(40, 0).repeat(40, 1)
    return patches + rng.integers(0, 32, patches.shape, np.uint8)


def threshold_for(scores, candidates=1000):
    """The score above which this many lie. It gives nets with random weights equal work in NMS."""
    threshold = float(np.sort(np.ravel(scores))[-candidates - 1])
    if (above := np.sum(np.asarray(scores) > threshold)) < 0.9 * candidates:
        raise ValueError(f"Scores tie at {threshold}, which leaves only {above} candidates.")
    return threshold


_FEW_OBJECTS = {
    "32 images, about 3 objects": partial(generated, 32, 3),
    "32 images, about 8 objects": partial(generated, 32, 8),
    "32 images of VOC2007": voc2007,
    "32 images of BCCD": bccd,
}
_ONE_AT_A_TIME = {"32 images of about 3 objects, one at a time": partial(generated, 32, 3)}
_MANY_BOXES = {"201,600 boxes": partial(box_sets, None, FPN)}

# By the function that each contender's module has for them, and in the order in which they run.
CASES = {
    "assign_targets": {
        **_FEW_OBJECTS,
        "32 images, about 150 objects": partial(generated, 32, 150),
        **{
            f"{name}, padded to 100": partial(padded_to, 100, x) for name, x in _FEW_OBJECTS.items()
        },
        "1 image, 1 object": partial(generated, 1, 1, exactly=True),
    },
    "bboxes_encode_in_map": _ONE_AT_A_TIME,
    "multibox_loss": {"32 images, 21 classes": partial(heads, 32, 21)},
    "detect": {
        "8 images, 21 classes": partial(heads, 8, 21),
        "8 images, 81 classes": partial(heads, 8, 81),
        "1 image, 21 classes": partial(heads, 1, 21),
    },
    "match_atss": {
        "32 images of 640x640, about 8 objects": partial(atss_scene, 32, 8, (640, 640), "best"),
        "1 image of 800x1344, 100 objects": partial(atss_scene, 1, 100, (800, 1344), "best"),
        "32 images of 640x640, `force=None`": partial(atss_scene, 32, 8, (640, 640), None),
    },
    "focal_loss": {
        "32 images, 80 classes": partial(sigmoid_heads, 32, 80),
        "FPN, 1 image, 80 classes": partial(sigmoid_heads, 1, 80, FPN),
    },
    "propose": {
        "1 image of 600x800": partial(rpn_heads, 1),
        "32 images of 600x800": partial(rpn_heads, 32),
        "FPN, 1 image": partial(rpn_heads, 1, FPN),
    },
    "anchors": {
        "FPN, size known at run time": lambda: {"size": FPN[2], "static": False},
        "FPN, size known while tracing": lambda: {"size": FPN[2], "static": True},
    },
    "encode_boxes": _MANY_BOXES,
    "decode_boxes": _MANY_BOXES,
    "convert_boxes": _MANY_BOXES,
    "giou_loss": _MANY_BOXES,
    "pairwise_iou": {"100 x 8,732 boxes": partial(box_sets, 100, SSD300)},
    "sample_targets": {"8 images of 600x800": partial(rpn_targets, 8)},
    "rpn_loss": {"8 images of 600x800": partial(rpn_targets, 8, sampled=True)},
    "assign_targets_in_map": _ONE_AT_A_TIME,
}
