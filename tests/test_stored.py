"""Files that a release wrote must open, whole, in every later one.

Run this file with a new folder's name to store the files of a new format version.
"""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
from scenes import tiny_net

import tf_anchors as ta
from tf_anchors import reference
from tf_anchors.serving.runners import as_runner

VERSIONS = sorted((Path(__file__).parent / "stored").glob("version_*"))
EXPORTS = ["saved_model", "model.tflite", "model.onnx"]
NAMES = ["cat", "狗", "bird"]
IMAGE = np.random.RandomState(0).randint(0, 256, (50, 70, 3)).astype(np.uint8)
NO = np.array([False])
DATA = ta.Dataset(
    [ta.Record("a", IMAGE, None, np.float32([[0.1, 0.2, 0.6, 0.5]]), np.int32([2]), NO, NO)], NAMES
)
SETTINGS = ta.TrainSettings(2, 1, 0.01, weight_decay=0.05, freeze=0, plain_epochs=9, seed=0)
SIZES = [[(10, 14), (20, 9)], [(30, 40)]]


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def folder(request):
    return request.param


def new_net():
    levels = ta.AnchorLevel(SIZES[0], 2), ta.AnchorLevel(SIZES[1], None, 0.25)
    return tiny_net(class_names=NAMES, feat_layers=["block2", "block3"], anchor_levels=levels)


def assert_detects_as_stored(detector, folder):
    found, stored = detector(IMAGE), json.loads((folder / "detections.json").read_text())
    assert list(detector.class_names) == NAMES
    for name, values in stored.items():
        np.testing.assert_allclose(getattr(found, name)[:5], values, atol=1e-4)


@pytest.mark.parametrize("load", [ta.load_model, keras.saving.load_model])
def test_a_model_detects_as_it_did(folder, load):
    assert_detects_as_stored(as_runner(load(str(folder / "model.keras"))), folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_detects_as_it_did(folder, name):
    assert_detects_as_stored(ta.load_detector(folder / name), folder)


@pytest.mark.slow
def test_a_run_resumes_from_its_checkpoint(folder, tmp_path):
    run, net = shutil.copytree(folder / "run", tmp_path / "run"), new_net()
    assert ta.train(net, DATA, run, SETTINGS, progress=False) == []
    assert_detects_as_stored(as_runner(net), folder)
    assert len(ta.train(net, DATA, run, replace(SETTINGS, epochs=3), progress=False)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("path", [x for f in VERSIONS for x in f.glob("lite.keras")])
def test_a_lite_model_gives_the_outputs_that_it_did(path):
    stored = json.loads(path.with_suffix(".json").read_text())
    np.testing.assert_allclose(some_outputs(ta.load_model(path)), stored, atol=1e-4)


def some_outputs(net):
    return np.concatenate(net(IMAGE[None]), axis=-1).ravel()[::23]


@pytest.mark.slow
def test_the_model_in_a_finished_run_of_version_1_is_told_from_a_foreign_one(tmp_path):
    run = shutil.copytree(VERSIONS[0] / "run", tmp_path / "r[1]")
    new_net().save(run / "model.keras")
    with pytest.raises(FileExistsError, match="not the model that this run last wrote"):
        ta.train(new_net(), DATA, run, SETTINGS)
    shutil.copy(VERSIONS[0] / "model.keras", run)
    assert ta.train(new_net(), DATA, run, SETTINGS) == []


def test_an_anchor_file_gives_its_grid(folder):
    levels = [(SIZES[0], 2, 0.5), (SIZES[1], None, 0.25)]
    expected = reference.AnchorGrid(levels, [(32, 40), (16, 20)], (64, 80)).boxes
    np.testing.assert_allclose(ta.load_anchors(folder / "anchors.json").boxes, expected, atol=1e-6)


def store(folder):
    net = new_net()
    ta.train(net, DATA, folder / "run", SETTINGS)
    shutil.rmtree(folder / "run/logs")
    for name in ("curves.png", ".lock"):
        (folder / "run" / name).unlink(missing_ok=True)
    (folder / "run/model.keras").rename(folder / "model.keras")
    ta.save_anchors(net.anchor_grid(), folder / "anchors.json")
    for name in EXPORTS:
        ta.export(net, folder / name, max_detections=5)
    found = as_runner(net)(IMAGE)
    fields = {name: getattr(found, name)[:5].tolist() for name in ("boxes", "scores", "labels")}
    (folder / "detections.json").write_text(json.dumps(fields) + "\n")

    lite = ta.Detector.from_preset("lite", NAMES, weights=None, width=0.03, img_shape=(64, 96))
    lite = ta.Detector(lite.backbone, NAMES, (64, 96), head=ta.PyramidHead(3, [1, 1, 1], 4))
    rng = np.random.default_rng(0)
    lite.set_weights([x + rng.uniform(0, 0.1, x.shape) for x in lite.get_weights()])
    lite.save(folder / "lite.keras")
    (folder / "lite.json").write_text(json.dumps(some_outputs(lite).tolist()) + "\n")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
