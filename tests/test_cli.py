import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from layouts import encoded, put, write_coco
from PIL import Image

from tf_anchors import Dataset, evaluate, load_image

EXTRAS = ["PIL", "yaml", "matplotlib", "tqdm", "filelock", "safetensors", "onnxruntime"]


def in_process(*arguments, blocked=()):
    """Runs the console entry, with the `blocked` packages as if they were not installed."""
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({list(blocked)}))\n"
        "from tf_anchors.cli.main import run; run()"
    )
    env = {name: x for name, x in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=env)


@pytest.mark.parametrize(("arguments", "status"), [("--help", 0), ("train -h", 0), ("fit", 2)])
def test_help_and_usage_errors_import_no_tensorflow(arguments, status):
    result = in_process(*arguments.split(), blocked=["tensorflow", "numpy"])
    assert result.returncode == status and "usage: tf-anchors" in result.stdout + result.stderr


def test_the_oracle_imports_no_tensorflow():
    script = "import sys; sys.modules['tensorflow'] = None; from tf_anchors import reference"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.slow
def test_the_demo_needs_no_extras_and_prints_no_noise():
    result = in_process("demo", blocked=EXTRAS)
    assert (result.returncode, result.stderr) == (0, "")
    assert "19,220 anchors at 320x640" in result.stdout


@pytest.mark.slow
def test_the_demo_trains_serves_and_draws(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tf_anchors.cli.demo._SMALL", (64, 64))
    monkeypatch.setattr("tf_anchors.cli.demo._PICTURES", 120)
    monkeypatch.setattr("tf_anchors.cli.demo._check_saved_anchors", lambda net: None)
    printed = cli("demo", "--train", tmp_path)
    assert float(re.search(r"AP50 ([\d.]+)", printed)[1]) > 0.1
    assert Image.open(tmp_path / "detections.png").format == "PNG"


@pytest.mark.slow
def test_a_missing_extra_is_named(cli, trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert 'pip install ".[images]"' in cli("detect", trained[1], "a.png", status=1).err


def test_every_kind_of_photo_loads_as_the_same_picture(shapes, tmp_path):
    pixels = shapes.records[0].load()
    image, grey = Image.fromarray(pixels), pixels[..., :1].repeat(3, -1)
    put(tmp_path / "turned.png", encoded(np.rot90(pixels), orientation=6))
    put(tmp_path / "really_png.jpg", encoded(pixels))
    image.convert("RGBA").save(tmp_path / "rgba.webp", lossless=True)
    image.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=100)
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(load_image(path).astype(int), pixels, atol=4)
    for depth in (pixels[..., 0], pixels[..., 0] * np.uint16(257)):
        np.testing.assert_array_equal(load_image(put(tmp_path / "grey", encoded(depth))), grey)


@pytest.mark.slow
def test_detect_goes_on_past_a_broken_image(cli, trained, shapes, tmp_path):
    pixels = shapes.records[0].load()
    put(tmp_path / "in/a.jpg", b"\xff\xd8 broken")
    for name in ("in/b.PNG", "in/deeper/b.png"):
        put(tmp_path / name, encoded(pixels))
    arguments = "detect", trained[1], tmp_path / "in", "--score-threshold", 0.2
    printed = cli(*arguments, "--json", "--draw", tmp_path / "out", status=1)
    broken, first, _ = json.loads(printed.out)
    assert "a.jpg" in printed.err and "error" in broken
    expected = trained[0].detect(pixels, score_threshold=0.2)
    boxes = [x["box"] for x in first["detections"]]
    np.testing.assert_allclose(boxes, expected.boxes[: expected.count], atol=1e-5)
    assert len(list((tmp_path / "out").iterdir())) == 2
    assert "exists" in cli(*arguments, "--draw", tmp_path / "out", status=1).err
    assert f"{first['detections'][0]['score']:.3f}" in cli(*arguments, status=1).out


@pytest.mark.slow
def test_an_export_scores_as_its_source_does(cli, trained, shapes, tmp_path):
    some = Dataset(shapes.records[:12], shapes.class_names)
    data, out = write_coco(some, tmp_path / "data"), tmp_path / "model.onnx"
    cli("export", trained[1], "--out", out, "--images", data)
    report = json.loads(cli("evaluate", out, data, "--json", "--plot", tmp_path / "curves.png"))
    assert report["ap50"] == pytest.approx(evaluate(trained[0], some).ap50, abs=1e-3)
    assert f"AP50 {report['ap50']:.3f}" in cli("evaluate", trained[1], data)


@pytest.mark.parametrize(
    "name", ["model.keras", "model.tflite", "model.onnx", "saved/saved_model.pb"]
)
def test_a_file_that_is_no_model_is_named(cli, tmp_path, name):
    put(tmp_path / name, b"\0\0\0\0TFL3" if "lite" in name else b"nonsense")
    model = tmp_path / name.split("/")[0]
    assert f"{model}: not a" in cli("detect", model, "a.png", status=1).err
