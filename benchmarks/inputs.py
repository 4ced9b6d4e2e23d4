"""Writes the files that whole jobs read. Each function takes a new folder and a size."""

import json

import numpy as np
import tensorflow as tf
from PIL import Image

import tf_anchors as ta
from benchmarks.cases import random_boxes
from ssd_vgg_300 import SSD300, SSDNet
from tests import layouts

_OBJECTS = 7  # in each image


def _write_coco(folder, images, names, objects):
    """`objects` holds each image's pixel boxes and labels."""
    annotations = [
        {"image_id": k, "category_id": int(label), "bbox": [left, top, right - left, bottom - top]}
        for k, (boxes, labels) in enumerate(objects)
        for (top, left, bottom, right), label in zip(boxes.round(1).tolist(), labels, strict=True)
    ]
    content = {
        "categories": [{"id": k, "name": name} for k, name in enumerate(names, 1)],
        "images": [
            {"id": k, "file_name": f"{k}.jpg", "height": 480, "width": 640} for k in range(images)
        ],
        "annotations": annotations,
    }
    layouts.put(folder / "boxes.json", json.dumps(content))


def write_boxes(folder, images):
    """A COCO file with 20 classes, and no images."""
    rng, sides = np.random.default_rng(0), np.array([480.0, 640.0] * 2)
    objects = [
        (random_boxes(rng, _OBJECTS) * sides, rng.integers(1, 21, _OBJECTS)) for _ in range(images)
    ]
    _write_coco(folder, images, [f"class {k}" for k in range(20)], objects)
    return folder / "boxes.json"


def write_photos(folder, images):
    """JPEGs of 480x640 with shapes in them, and their COCO file."""
    folder.mkdir()
    data = ta.generate_shapes(images, size=(480, 640))
    for k, record in enumerate(data.records):
        Image.fromarray(record.load()).save(folder / f"{k}.jpg", quality=90)
    objects = [(record.pixel_boxes(record.size), record.labels) for record in data.records]
    _write_coco(folder, images, data.class_names, objects)
    return folder


def write_format(folder, images, writer):
    """A data set with tiny images, by one of the tests' writers."""
    rng, size, flags = np.random.default_rng(0), (24, 32), np.zeros(_OBJECTS, bool)
    pixels, labels = np.zeros((*size, 3), np.uint8), np.arange(1, _OBJECTS + 1)
    records = [
        ta.Record(f"{k:06}", pixels, size, random_boxes(rng, _OBJECTS, 0.2), labels, flags, flags)
        for k in range(images)
    ]
    return getattr(layouts, writer)(ta.Dataset(records, [f"class_{k}" for k in labels]), folder)


def write_checkpoint(folder, classes):
    """SSD300's weights, as SSD-TensorFlow saves them."""
    weights = SSDNet(SSD300._replace(num_classes=classes)).named_weights
    tf.raw_ops.SaveV2(
        prefix=str(folder / "ssd.ckpt"),
        tensor_names=[f"ssd_300_vgg/{name}" for name in weights],
        shape_and_slices=[""] * len(weights),
        tensors=[weight.numpy() for weight in weights.values()],
    )
    return folder / "ssd.ckpt"
