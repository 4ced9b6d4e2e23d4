import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tf_anchors import Dataset, Record, evaluate, read_dataset, reference
from tf_anchors.evaluation.metrics import coco_figures, coco_tables, voc_curves
from tf_anchors.evaluation.verdicts import Scored, judge
from tf_anchors.serving.overlap import area
from tf_anchors.serving.runners import Runner

A, B, C, FAR = [0, 0, 9, 9], [20, 20, 29, 39], [50, 10, 70, 20], [90, 90, 99, 99]
SIZE = (128, 256)  # powers of two, so that normalised boxes are exact
BLANK = np.zeros((1, 2, 3), np.uint8)
COCO_KEYS = ["ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"]


def scored(boxes, found, scores, difficult=(), crowd=(), labels=None, found_labels=None):
    """One image. `difficult` and `crowd` list the objects that are so."""
    flags = (np.isin(np.arange(len(boxes)), x) for x in (difficult, crowd))
    boxes, found = (np.reshape(x, (-1, 4)).astype(float) for x in (boxes, found))
    labels = np.int32([1] * len(boxes) if labels is None else labels)
    found_labels = np.int32([1] * len(found) if found_labels is None else found_labels)
    order = np.argsort(-np.float32(scores), kind="stable")
    detections = found[order], found_labels[order], np.float32(scores)[order]
    return Scored(boxes, labels, *flags, area(boxes), *detections)


def curve_of(images, iou=0.5):
    return voc_curves(*judge(images, iou))[1]


def coco_ap(images):
    return coco_figures(list(coco_tables(*judge(images)).values()))


def replaying(detections, names, floor=0.01):
    """A detector that gives the next `(boxes, scores, labels)` for each image."""
    stream = iter(detections)

    def run(_):
        boxes, scores, labels = next(stream)
        return {"boxes": [boxes], "scores": [scores], "labels": [labels], "count": [len(scores)]}

    return Runner(run, names, floor)


def evaluated(images, names=("cat", "dog", "fox"), floor=0.01):
    scale = np.float32(SIZE * 2)
    records = [Record("", BLANK, SIZE, np.float32(x.boxes / scale), *x[1:4]) for x in images]
    found = [(x.found_boxes / scale, x.scores, x.found_labels) for x in images]
    return evaluate(replaying(found, names, floor), Dataset(records, names))


def random_image(rng, detections=30):
    """Boxes on a coarse grid, so that IoUs tie and meet thresholds, and sizes meet their limits."""
    corners = rng.integers(0, 4, (rng.integers(0, 7), 2)) * 8
    boxes = np.hstack([corners, corners + rng.choice([16, 32, 40, 96], corners.shape)])
    sources = np.vstack([boxes, [[8, 8, 40, 40]]])
    picks = rng.integers(len(sources), size=rng.integers(detections))
    found = (sources[picks] + rng.choice([-4, 0, 0, 0, 4], (len(picks), 4))).clip(0)
    labels = rng.integers(1, 4, len(sources))
    found_labels = np.where(rng.random(len(picks)) < 0.8, labels[picks], 1)
    scores, crowd = rng.integers(2, 50, len(picks)) / 50, np.flatnonzero(rng.random(7) < 0.15)
    return scored(boxes, found, scores, (), crowd, labels[:-1], found_labels)


def pycocotools_scores(images):
    def entries(boxes, labels, **more):
        sides = boxes[:, 2:] - boxes[:, :2]
        columns = {"bbox": np.hstack([boxes[:, 1::-1], sides[:, ::-1]]), "category_id": labels}
        columns |= more
        rows = zip(*(x.tolist() for x in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def flat(per_image):
        return [row | {"image_id": k} for k, rows in enumerate(per_image) for row in rows]

    objects = flat(entries(x.boxes, x.labels, area=x.areas, iscrowd=x.crowd) for x in images)
    truth = COCO()
    truth.dataset = {
        "images": [{"id": k} for k in range(len(images))],
        "categories": [{"id": k} for k in (1, 2, 3)],
        "annotations": [row | {"id": k} for k, row in enumerate(objects, 1)],
    }
    truth.createIndex()
    found = flat(entries(x.found_boxes, x.found_labels, score=x.scores) for x in images)
    scores = COCOeval(truth, truth.loadRes(found), "bbox")
    scores.evaluate(), scores.accumulate(), scores.summarize()
    return scores


def test_a_duplicate_is_a_false_positive():
    curve = curve_of([scored([A, B], [B, A, A], [0.7, 0.9, 0.8]), scored([A], [], [])])
    assert curve.precision.tolist() == [1, 1 / 2, 2 / 3]
    assert curve.ap_all_points == pytest.approx((1 + 2 / 3) / 3)
    assert curve.ap_11_point == pytest.approx((4 + 3 * 2 / 3) / 11)


def test_a_difficult_object_excuses_only_the_detections_on_it():
    curve = curve_of([scored([A, B], [B, B, FAR, A], [0.9, 0.8, 0.7, 0.6], difficult=[1])])
    assert (curve.objects, curve.precision.tolist(), curve.ap_all_points) == (1, [0, 0.5], 0.5)


def test_corners_are_inclusive_pixels_and_an_iou_of_one_half_is_a_hit():
    assert curve_of([scored([A], [[0, 0, 9, 4]], [1])]).ap_all_points == 1


@pytest.mark.parametrize("region", [{"crowd": [1]}, {"labels": [1, -1]}])
def test_detections_inside_a_crowd_or_an_ignored_region_do_not_count(region):
    result = evaluated([scored([A, B], [[21, 21, 24, 24], [0, 0, 9, 6.5]], [0.9, 0.8], **region)])
    assert (result.ap, result.ap50, result.ap75) == pytest.approx((0.5, 1, 0))
    assert (result.curves["cat"].ap_all_points, result.precision, result.recall) == (1, 1, 1)


@pytest.mark.parametrize(("seed", "images", "detections"), [(0, 270, 6), (1, 20, 30), (2, 4, 400)])
def test_coco_figures_equal_pycocotools(seed, images, detections):
    rng = np.random.default_rng(seed)
    images = [random_image(rng, detections) for _ in range(images)]
    report, expected = evaluated(images).as_dict(), pycocotools_scores(images)
    found = [-1 if report[key] is None else report[key] for key in COCO_KEYS]
    assert found == pytest.approx(expected.stats[:6], abs=1e-12)
    by_class = expected.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    assert [x["ap"] for x in report["classes"].values()] == pytest.approx(by_class[by_class >= 0])


def test_the_threshold_and_the_confusion_of_a_worked_example():
    labels = {"labels": [1, 1, 2], "found_labels": [1, 1, 1, 2, 3, 3, 1]}
    first = scored(
        [A, B, C], [A, FAR, C, C, B, FAR, B], [0.9, 0.8, 0.75, 0.7, 0.65, 0.3, 0.1], **labels
    )
    second = scored([A, B], [A, B], [0.5, 0.6], labels=[2, 2], found_labels=[2, 2])
    result = evaluated([second, first, scored([A], [], [], labels=[2])])
    # From 0.5 up there are 4 hits and 3 false alarms for 6 objects: 8/13. With all it is 10/15.
    assert result.best_threshold == pytest.approx((0.1 + 0.01) / 2)
    assert (result.precision, result.recall, result.f1) == pytest.approx((5 / 9, 5 / 6, 10 / 15))

    cut = first._replace(**{x: getattr(first, x)[:-1] for x in Scored._fields[-3:]})
    result = evaluated([second, cut, scored([A], [], [], labels=[2])])
    assert result.best_threshold == pytest.approx((0.5 + 0.3) / 2)
    assert result.confusion.tolist() == [[0, 2, 0, 0], [0, 1, 0, 1], [1, 0, 3, 0], [0, 0, 0, 0]]
    assert (result.misses.tolist(), result.false_alarms.tolist()) == ([0, 1, 1], [0, 3, 0])
    assert result.worst_images(5) == [1, 2]
    cat = result.as_dict()["classes"]["cat"]
    assert (cat["precision"], cat["recall"], cat["ap_large"]) == (1 / 3, 1 / 2, None)


def test_no_threshold_gives_a_better_f1_than_the_best():
    rng = np.random.default_rng(3)
    images = [random_image(rng) for _ in range(12)]
    result = evaluated(images)

    def f1(threshold):
        kept = [(*x[:5], *(column[x.scores > threshold] for column in x[5:])) for x in images]
        curves = voc_curves(*judge(Scored(*x) for x in kept)).values()
        return 2 * sum(x.hits.sum() for x in curves) / sum(len(x.hits) + x.objects for x in curves)

    assert result.f1 == pytest.approx(f1(result.best_threshold))
    assert result.f1 == pytest.approx(max(map(f1, np.arange(0.01, 1, 0.02))))
    assert result.confusion.min() == 0
    assert result.confusion[1:].sum(1).tolist() == [x.objects for x in result.curves.values()]


def test_a_model_that_finds_nothing_has_no_best_threshold():
    report = evaluated([scored([A], [], []), scored([], [B], [0.4])]).as_dict()
    assert [report[x] for x in ("ap", "best_threshold", "precision", "f1")] == [0, None, 0, 0]
    assert json.loads(json.dumps(report, allow_nan=False))["confusion"][0] == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("floor", "objects", "warning"),
    [
        (0.5, [A, B], "0.5 built in"),
        (None, [A, B], "under 0.70"),
        (0.5, [A], ""),
        (0.01, [A, B], ""),
    ],
)
def test_a_built_in_threshold_that_cuts_the_curve_is_reported(caplog, floor, objects, warning):
    evaluated([scored(objects, [A], [0.7])], floor=floor)
    assert warning in caplog.text and ("cuts" in caplog.text) == bool(warning)


def test_evaluate_matches_names_and_lists_absent_classes(shapes):
    perfect = [(x.boxes, np.ones(len(x.labels)), 5 - x.labels) for x in shapes.records]
    report = evaluate(replaying(perfect, ["cat", *shapes.class_names[::-1]]), shapes).as_dict()
    assert [report[x] for x in ("ap", "ap50", "voc_ap_11_point")] == pytest.approx([1, 1, 1])
    assert report["absent"] == ["cat"] and set(report["classes"]) == set(shapes.class_names)


def test_data_without_objects_is_refused():
    with pytest.raises(ValueError, match="no objects"):
        evaluated([scored([A, B], [A], [0.9], difficult=[0], crowd=[1])])


@pytest.mark.slow
def test_memory_grows_by_under_60_bytes_a_detection():
    """That is 600 MB for 50,000 images of 200 detections."""
    image = scored([A, B], [A] + [FAR] * 199, np.linspace(1, 0.1, 200))
    tracemalloc.start()
    tables = judge([image] * 3000)
    coco_tables(*tables), voc_curves(*tables)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 * 200 * 3000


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
    curve = curve_of(images, 0.3)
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
    curve = curve_of(images, iou)
    assert (curve.ap_11_point, curve.ap_all_points) == pytest.approx(aps, abs=1e-6)


def test_the_published_coco_scores(shared):
    """Sizes go by the file's areas, which are those of the masks."""
    path = shared / "coco_val2014_100/instances_val2014_100.json"
    results = path.with_name("instances_val2014_fakebbox100_results.json")
    truth = COCO(path)
    found = truth.loadRes(str(results))
    expected = COCOeval(truth, found, "bbox")
    expected.evaluate(), expected.accumulate(), expected.summarize()

    label = {number: k for k, number in enumerate(truth.cats, 1)}
    images = []
    for number, x in sorted(zip(truth.imgs, read_dataset(path).records, strict=True)):
        entries = found.imgToAnns[number]
        boxes = reference.convert_boxes([r["bbox"] for r in entries], "xywh")
        labels, scores = [label[r["category_id"]] for r in entries], [r["score"] for r in entries]
        crowd = np.flatnonzero(x.crowd)
        image = scored(x.pixel_boxes(x.size), boxes, scores, (), crowd, x.labels, labels)
        images.append(image._replace(areas=x.areas))
    figures = list(coco_ap(images).values())
    assert figures[:2] == pytest.approx([0.504581, 0.696973], abs=1e-6)
    assert figures == pytest.approx(expected.stats[:6], abs=1e-6)


def test_an_objects_size_goes_by_its_stated_area():
    box, no = np.float32([[0, 0, 1, 1]]), np.array([False])
    record = Record("", BLANK, SIZE, box, np.int32([1]), no, no, areas=np.array([900.0]))
    result = evaluate(replaying([(box, [0.9], [1])], ["cat"]), Dataset([record], ["cat"]))
    assert (result.ap_small, result.ap_large) == (1, None)
