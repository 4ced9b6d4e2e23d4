import json
from pathlib import Path

import numpy as np
import pytest

from tf_anchors import Dataset, evaluate, read_dataset, reference
from tf_anchors.evaluation.metrics import Scored, coco_ap, voc_curves
from tf_anchors.serving.runners import Runner

A, B, FAR = [0, 0, 9, 9], [20, 20, 29, 39], [90, 90, 99, 99]


def scored(boxes, found, scores, difficult=None, crowd=None):
    flags = (np.array(x or [0] * len(boxes), bool) for x in (difficult, crowd))
    boxes, found = (np.reshape(x, (-1, 4)).astype(float) for x in (boxes, found))
    ones = (np.ones(len(x), int) for x in (boxes, found))
    return Scored(boxes, next(ones), *flags, found, next(ones), np.array(scores, float))


def test_a_duplicate_is_a_false_positive():
    curve = voc_curves([scored([A, B], [B, A, A], [0.7, 0.9, 0.8]), scored([A], [], [])])[1]
    assert curve.precision.tolist() == [1, 1 / 2, 2 / 3]
    assert curve.ap_all_points == pytest.approx((1 + 2 / 3) / 3)
    assert curve.ap_11_point == pytest.approx((4 + 3 * 2 / 3) / 11)


def test_a_difficult_object_excuses_only_the_detections_on_it():
    image = scored([A, B], [B, B, FAR, A], [0.9, 0.8, 0.7, 0.6], difficult=[0, 1])
    curve = voc_curves([image])[1]
    assert (curve.objects, curve.precision.tolist(), curve.ap_all_points) == (1, [0, 0.5], 0.5)


def test_corners_are_inclusive_pixels_and_an_iou_of_one_half_is_a_hit():
    assert voc_curves([scored([A], [[0, 0, 9, 4]], [1])])[1].ap_all_points == 1


def test_coco_ignores_detections_inside_a_crowd():
    image = scored([A, B], [[21, 21, 24, 24], [0, 0, 9, 6.5]], [0.9, 0.8], crowd=[0, 1])
    assert coco_ap([image]) == pytest.approx({"ap": 0.5, "ap50": 1, "ap75": 0})
    assert coco_ap([scored([A], [], [])])["ap"] == 0


def test_evaluate_matches_names_and_lists_absent_classes(shapes):
    records = iter(shapes.records)

    def perfect(_):
        x = next(records)
        outputs = x.boxes, np.ones(len(x.labels)), 5 - x.labels, len(x.labels)
        return {
            k: [v] for k, v in zip(("boxes", "scores", "labels", "count"), outputs, strict=True)
        }

    report = evaluate(Runner(perfect, ["cat", *shapes.class_names[::-1]]), shapes).as_dict()
    assert [report[x] for x in ("ap", "ap50", "voc_ap_11_point")] == pytest.approx([1, 1, 1])
    assert report["absent"] == ["cat"] and set(report["classes"]) == set(shapes.class_names)


def test_data_without_objects_is_refused(trained, shapes):
    record = shapes.records[0]._replace(crowd=np.ones_like(shapes.records[0].crowd))
    with pytest.raises(ValueError, match="no objects"):
        evaluate(trained[0], Dataset([record], shapes.class_names))


def numbers(path, columns):
    rows = [line.split()[1:] for line in path.read_text().splitlines() if line.strip()]
    return np.array(rows, float).reshape(-1, columns)


def test_the_first_published_example(shared):
    images = []
    for path in sorted((shared / "map_padilla_7img/groundtruths").iterdir()):
        found = numbers(shared / "map_padilla_7img/detections" / path.name, 5)
        boxes = (
            reference.convert_boxes(x, "xywh").round() for x in (numbers(path, 4), found[:, 1:])
        )
        images.append(scored(*boxes, found[:, 0]))
    curve = voc_curves(images, 0.3)[1]
    assert (curve.ap_11_point, curve.ap_all_points) == pytest.approx((0.268398, 0.245687), abs=1e-6)


@pytest.mark.parametrize(
    ("iou", "aps"), [(0.5, (0.886364, 0.895833)), (0.75, (0.492424, 0.509722))]
)
def test_the_second_published_example(shared, iou, aps):
    images, folder = [], shared / "map_padilla_cats"
    for x in read_dataset(folder / "gts_vocpascal_format").records:
        path = folder / "dets_classname_abs_xyx2y2" / Path(x.name).with_suffix(".txt").name
        found = numbers(path, 5) if path.exists() else np.zeros((0, 5))
        images.append(scored(x.pixel_boxes(x.size), found[:, [2, 1, 4, 3]], found[:, 0]))
    curve = voc_curves(images, iou)[1]
    assert (curve.ap_11_point, curve.ap_all_points) == pytest.approx(aps, abs=1e-6)


def test_the_published_coco_scores(shared):
    path = shared / "coco_val2014_100/instances_val2014_100.json"
    content = json.loads(path.read_text())
    results = json.loads(path.with_name("instances_val2014_fakebbox100_results.json").read_text())
    label = {x["id"]: k for k, x in enumerate(content["categories"], 1)}
    pairs = zip(content["images"], read_dataset(path).records, strict=True)
    images = []
    for image, x in sorted(pairs, key=lambda pair: pair[0]["id"]):
        found = [r for r in results if r["image_id"] == image["id"]]
        boxes = reference.convert_boxes([r["bbox"] for r in found], "xywh")
        labels, scores = (
            np.int32([label[r["category_id"]] for r in found]),
            [r["score"] for r in found],
        )
        images.append(Scored(x.pixel_boxes(x.size), *x[4:], boxes, labels, np.array(scores)))
    found = coco_ap(images)
    assert (found["ap"], found["ap50"]) == pytest.approx((0.504581, 0.696973), abs=1e-6)
