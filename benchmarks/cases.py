"""The inputs that every contender gets, as NumPy arrays."""

import gzip
import json
import os
from collections import defaultdict
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from tf_anchors import reference

DATA = Path(os.environ.get("TF_ANCHORS_DATA", Path(__file__).parents[2] / "shared" / "data"))


def _ssd(side, chain, wide, strides, maps):
    ratios = [(2, 0.5, 3, 1 / 3) if k in wide else (2, 0.5) for k in range(len(maps))]
    levels = [reference.ssd_level(chain[k : k + 2], r, strides[k]) for k, r in enumerate(ratios)]
    return levels, [(n, n) for n in maps], (side, side)


def fpn(height, width):
    levels = reference.fpn_levels()
    return (
        levels,
        [(-(-height // x.stride), -(-width // x.stride)) for x in levels],
        (height, width),
    )


SSD300 = _ssd(
    300,
    (21, 45, 99, 153, 207, 261, 315),
    range(1, 4),
    (8, 16, 32, 64, 100, 300),
    (38, 19, 10, 5, 3, 1),
)
SSD512 = _ssd(
    512,
    (20.48, 51.2, 133.12, 215.04, 296.96, 378.88, 460.8, 542.72),
    range(1, 5),
    (8, 16, 32, 64, 128, 256, 512),
    (64, 32, 16, 8, 4, 2, 1),
)
FPN = fpn(800, 1344)


def anchors_of(grid):
    return np.float32(reference.AnchorGrid(*grid).boxes)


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


def heads(batch, classes, grid=SSD300, background=None, spread=1.5, threshold=0.01):
    """Noise under a background bias, as after training, and a few objects with many anchors."""
    rng = np.random.default_rng(classes)
    anchors = anchors_of(grid)
    logits = rng.standard_normal((batch, len(anchors), classes), np.float32) * spread
    deltas = rng.standard_normal((batch, len(anchors), 4), np.float32) * 0.5
    scene = generated(batch, 8, grid, classes=classes)
    targets = reference.assign_targets(anchors, scene["boxes"], scene["labels"], force="ties")
    if background != 0:
        logits[..., 0] += 9
        image, anchor = np.nonzero(targets.labels)
        logits[image, anchor, targets.labels[image, anchor]] += 10
        deltas[image, anchor] += targets.deltas[image, anchor]
    return {
        "anchors": anchors,
        "logits": logits,
        "deltas": deltas,
        "labels": targets.labels,
        "wanted": np.float32(targets.deltas),
        "threshold": threshold,
    }


def box_sets(count, grid):
    rng, anchors = np.random.default_rng(0), anchors_of(grid)
    return {"anchors": anchors, "boxes": random_boxes(rng, count or len(anchors))}


def picture():
    return {"images": np.random.default_rng(0).integers(0, 256, (1, 300, 300, 3), np.uint8)}


CASES = {
    "targets": {
        "32 images, about 3 objects": partial(generated, 32, 3),
        "32 images, about 8 objects": partial(generated, 32, 8),
        "32 images, about 150 objects": partial(generated, 32, 150),
        "32 images of VOC2007": voc2007,
        "32 images of BCCD": bccd,
        "1 image, no objects": partial(generated, 1, 0, exactly=True),
        "1 image, 1 object": partial(generated, 1, 1, exactly=True),
        "1 image, 1,000 objects": partial(generated, 1, 1000, exactly=True, largest=0.2),
        "64 images, 1 object": partial(generated, 64, 1, exactly=True),
        "SSD512, 64 images, about 8 objects": partial(generated, 64, 8, SSD512),
        "FPN, 1 image, about 8 objects": partial(generated, 1, 8, FPN),
        "FPN, 1 image, 1,000 objects": partial(generated, 1, 1000, FPN, True, largest=0.2),
    },
    "anchors": {"FPN, 800x1344 at run time": lambda: {"size": (800, 1344)}},
    "loss": {
        "32 images, 21 classes": partial(heads, 32, 21),
        "1 image, 21 classes": partial(heads, 1, 21),
        "64 images, 2 classes": partial(heads, 64, 2),
        "1 image, 1,000 classes": partial(heads, 1, 1000),
        "SSD512, 8 images, 81 classes": partial(heads, 8, 81, SSD512),
    },
    "detect": {
        "8 images, 21 classes": partial(heads, 8, 21),
        "8 images, 81 classes": partial(heads, 8, 81),
        "1 image, 21 classes": partial(heads, 1, 21),
        "8 images, threshold 0.5": partial(heads, 8, 21, threshold=0.5),
        "8 images, untrained": partial(heads, 8, 21, background=0, spread=0.1),
        "64 images, 2 classes": partial(heads, 64, 2),
        "1 image, 1,000 classes": partial(heads, 1, 1000),
        "FPN, 1 image, 81 classes": partial(heads, 1, 81, FPN),
    },
    "iou": {
        "8 x 8,732": partial(box_sets, 8, SSD300),
        "1,000 x 8,732": partial(box_sets, 1000, SSD300),
    },
    "encode": {"201,600 boxes": partial(box_sets, None, FPN)},
    "decode": {"201,600 boxes": partial(box_sets, None, FPN)},
    "encode_in_dataset": {"32 images of about 3 objects": partial(generated, 32, 3)},
    "adapters": {"1 image, 21 classes": lambda: heads(1, 21) | {"scene": generated(1, 3)}},
    "model": {"SSD300, 1 image": picture},
    "train_step": {"SSD300, 8 images": partial(generated, 8, 13)},
}
