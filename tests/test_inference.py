"""The commands `detect`, `evaluate` and `export`."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from layouts import encoded, put, write_coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scenes import tiny_net

from tf_anchors import Dataset, export, load_detector, load_image, read_dataset, ssd_level
from tf_anchors.models.loader import load_model
from tf_anchors.training.held_out import hold_out, write_listing

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(trained, shapes, tmp_path_factory):
    """Some data, a run whose best threshold is 0.17, and two exports of it."""
    folder = tmp_path_factory.mktemp("inference")
    write_coco(Dataset(shapes.records[:12], shapes.class_names), folder / "data")
    net = load_model(trained[1])
    net.best_threshold = 0.17
    (folder / "run").mkdir()
    net.save(folder / "run/model.keras")
    export(folder / "run", folder / "model.onnx")
    export(net, folder / "strict.tflite", score_threshold=0.4)
    return folder


def scores_of(printed):
    return [x["score"] for image in json.loads(printed) for x in image["detections"]]


@pytest.mark.parametrize("model", ["run", "model.onnx"])
def test_detect_uses_the_models_best_threshold(cli, folder, model):
    arguments = "detect", folder / model, folder / "data", "--json"
    weak = scores_of(cli(*arguments, "--score-threshold", 0.05))
    assert scores_of(cli(*arguments)) == pytest.approx([x for x in weak if x > 0.17])
    assert min(weak) < 0.17 and any(0.17 < x < 0.3 for x in weak)


def test_a_threshold_below_an_exports_own_is_refused_and_evaluate_reports_the_cut(
    cli, folder, caplog
):
    model, data = folder / "strict.tflite", folder / "data"
    assert "0.4 built in" in cli("detect", model, data, "--score-threshold", 0.2, status=1).err
    assert min(scores_of(cli("detect", model, data, "--json"))) > 0.4
    cli("evaluate", folder / "model.onnx", data)
    assert "cuts" not in caplog.text
    cli("evaluate", model, data)
    assert "cuts the precision-recall curve" in caplog.text


def test_detections_written_as_coco_open_again_and_score_as_evaluate_says(cli, folder, tmp_path):
    model, data, out = folder / "model.onnx", folder / "data", tmp_path / "labels/found.json"
    printed = cli("detect", model, data, "--coco", out, "--json", "--score-threshold", 0.01)
    again, first = read_dataset(out), json.loads(printed)[0]
    assert list(again.class_names) == load_detector(model).class_names
    assert again.records[0].image.samefile(first["image"])
    boxes = [x["box"] for x in first["detections"]]
    np.testing.assert_allclose(again.records[0].boxes, boxes, atol=1e-4)

    truth, found = COCO(), COCO(out)
    truth.dataset = json.loads(next(data.rglob("*.json")).read_text())
    for number, entry in enumerate(truth.dataset["annotations"], 1):
        entry.update(id=number, area=entry["bbox"][2] * entry["bbox"][3], iscrowd=0)
    truth.createIndex()
    ids = {x["file_name"].rpartition("/")[2]: k for k, x in truth.imgs.items()}
    categories = {x["name"]: k for k, x in truth.cats.items()}
    for entry in found.anns.values():
        entry["category_id"] = categories[found.cats[entry["category_id"]]["name"]]
        entry["image_id"] = ids[found.imgs[entry["image_id"]]["file_name"].rpartition("/")[2]]
    expected = COCOeval(truth, truth.loadRes(list(found.anns.values())), "bbox")
    expected.evaluate(), expected.accumulate(), expected.summarize()
    cli("detect", model, first["image"])  # to clear what pycocotools printed
    report = json.loads(cli("evaluate", model, data, "--json"))
    figures = [report[x] for x in ("ap", "ap50", "ap75", "ap_small")]
    assert figures == pytest.approx(expected.stats[:4], abs=1e-4) and report["ap50"] > 0.1


def test_pictures_keep_the_photos_size_and_are_not_taken_for_photos(cli, folder, shapes, tmp_path):
    put(tmp_path / "a.jpg", encoded(shapes.records[0].load().repeat(9, 0).repeat(25, 1), "JPEG"))
    arguments = "detect", folder / "model.onnx", tmp_path, "--draw", tmp_path
    cli(*arguments)
    cli(*arguments, "--overwrite")
    assert sorted(x.name for x in tmp_path.iterdir()) == ["a.detections.png", "a.jpg"]
    assert load_image(tmp_path / "a.detections.png").shape == (576, 2000, 3)
    assert "an input" in cli(*arguments, "--coco", tmp_path / "a.jpg", "--overwrite", status=1).err


def test_evaluate_draws_the_worst_images_first(cli, folder, tmp_path):
    arguments = "evaluate", folder / "model.onnx", folder / "data", "--draw", tmp_path
    mine, stale = put(tmp_path / "mine.png", "mine"), put(tmp_path / "worst-20-old.png", "old")
    assert "exists" in cli(*arguments, status=1).err
    printed = cli(*arguments, "--overwrite")
    assert "true \\ detected" in printed and "Best score threshold" in printed
    assert mine.exists() and not stale.exists()
    (worst,) = tmp_path.glob("worst-01-*.png")
    assert load_image(worst).shape == (64, 80, 3)


@pytest.mark.parametrize("split", [[], ["--split", "val"]])
def test_evaluate_finds_the_images_that_training_held_out(cli, folder, tmp_path, split):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    data = read_dataset(folder / "data")
    write_listing(run, data, hold_out(data, 0.25, 0)[1])
    model = shutil.copy(folder / "model.onnx", run)
    assert json.loads(cli("evaluate", model, folder / "data", *split, "--json"))["images"] == 3


def test_onnx_and_litert_files_run_without_tensorflow(folder, tmp_path):
    commands = [
        ["detect", "model.onnx", "data", "--draw", str(tmp_path), "--coco", f"{tmp_path}/a.json"],
        ["detect", "strict.tflite", "data"],
        ["evaluate", "model.onnx", "data", "--plot", f"{tmp_path}/a.png", "--draw", str(tmp_path)],
    ]
    script = (
        "import os, sys; sys.modules.update(tensorflow=None, keras=None)\n"
        "from tf_anchors.cli.main import main\n"
        f"os.chdir({str(folder)!r}); sys.exit(any(map(main, {commands})))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out run/model.keras", "its input"),
        ("--out run", "other files"),
        ("--out run --format onnx", "is a folder"),
        ("--out link --format onnx", "an input"),
        ("--out link", "is a file"),
        ("--out a.png --format litert --images a.png", "an input"),
        ("--out gs://bucket/model.onnx", "is a URL"),
        ("--out m.onnx --max-detections 1000000000000", "10,000"),
        ("--out m.onnx --iou-threshold nan", "0 to 1"),
        ("--out m --no-nms --own-size", "own size"),
    ],
)
def test_export_refuses_and_changes_nothing(cli, folder, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder / "run", "run")
    put(tmp_path / "run/saved_model.pb", "an earlier export")
    put(tmp_path / "a.png", "a photo")
    (tmp_path / "link").symlink_to("run/model.keras")

    def contents():
        return {x: x.is_file() and x.read_bytes() for x in tmp_path.rglob("*")}

    before = contents()
    printed = cli("export", "run/model.keras", "--overwrite", *arguments.split(), status=1)
    assert message in printed.err and contents() == before


def test_an_image_too_small_for_the_net_is_named_and_the_rest_go_on(cli, tmp_path):
    last = {"feat_layers": ["block3", "block10"], "img_shape": (150, 160)}
    levels = [ssd_level((10, 20), (), 4), ssd_level((99,), (), None)]
    export(tiny_net(anchor_levels=levels, **last), tmp_path / "own", resize=False)
    put(tmp_path / "in/a.png", encoded(np.zeros((20, 160, 3), np.uint8)))
    put(tmp_path / "in/b.png", encoded(np.zeros((150, 160, 3), np.uint8)))
    printed = cli("detect", tmp_path / "own", tmp_path / "in", status=1)
    assert "a.png: The image is 20 x 160" in printed.err and "b.png" in printed.out
