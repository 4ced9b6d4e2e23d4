"""A run's folder loses nothing, and the command resumes it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from layouts import put, write_voc
from scenes import own_net

import tf_anchors as ta
from tf_anchors.training.checks import warn_of_small_objects
from tf_anchors.training.held_out import held_out, hold_out, write_listing
from tf_anchors.training.runs import locked

FEW = ta.generate_shapes(3, size=(64, 80))
SETTINGS = ta.TrainSettings(epochs=1, augmentation="jitter")
THIN = "--init", "scratch", "--width", 0.1, "--size", "64x96", "--augmentation", "jitter"


def train(folder, settings=SETTINGS, data=FEW):
    return ta.train(own_net(), data, folder, settings)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(folder)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize("name", ["model.keras", "run.json", "curves.png", "checkpoints/mine"])
def test_someone_elses_file_is_not_replaced(tmp_path, name):
    put(tmp_path / name, '{"mine": 1}')
    with pytest.raises((FileExistsError, ValueError), match="Choose another folder"):
        train(tmp_path)
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_a_folder_takes_one_run_at_a_time(tmp_path):
    with locked(tmp_path), pytest.raises(FileExistsError, match="Another run"):
        train(tmp_path)
    assert not (tmp_path / "run.json").exists()


def test_a_url_is_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        train("gs://bucket/x")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_model_put_into_a_finished_run_stays(run):
    own_net().save(run / "model.keras")
    mine = (run / "model.keras").read_bytes()
    with pytest.raises(FileExistsError, match="not the model that this run last wrote"):
        train(run)
    assert (run / "model.keras").read_bytes() == mine


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content"),
    [("run.json", '{"format_'), ("run.json", "[]"), ("checkpoints/latest.npz", "PK\3\4 cut")],
)
def test_a_damaged_file_is_named(run, name, content):
    put(run / name, content)
    with pytest.raises(ValueError, match=f"{name.split('/')[0]}.* damaged"):
        train(run)


@pytest.mark.slow
def test_changed_images_are_refused(run):
    changed = FEW.records[0]._replace(image=255 - FEW.records[0].image)
    with pytest.raises(ValueError, match="images = checksum"):
        train(run, data=replace(FEW, records=[changed, *FEW.records[1:]]))


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_written_leaves_the_last(run, monkeypatch):
    def full_disk(path, **_):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = (run / "checkpoints/latest.npz").read_bytes()
    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="Cannot write .*latest.npz: No space"):
        train(run, replace(SETTINGS, epochs=2))
    assert (run / "checkpoints/latest.npz").read_bytes() == before


def test_held_out_images_are_seeded_and_found_after_the_data_moves(shapes, tmp_path):
    data = ta.read_dataset(write_voc(replace(shapes, records=shapes.records[:20]), tmp_path / "a"))
    rest, held = hold_out(data, 0.2, seed=0)
    names = [[record.name for record in x.records] for x in (rest, held, hold_out(data, 0.2, 1)[1])]
    assert list(map(len, names)) == [16, 4, 4] and names[1] != names[2]
    assert not set(names[0]) & set(names[1])
    write_listing(tmp_path, data, held)
    found = held_out(
        tmp_path / "model.keras", ta.read_dataset((tmp_path / "a").rename(tmp_path / "b"))
    )
    assert [x.image.name for x in found.records] == [x.image.name for x in held.records]
    assert held_out(tmp_path / "model.keras", shapes) is None


def test_small_objects_get_a_size_that_suits_them(caplog):
    record = FEW.records[0]._replace(size=(1080, 1920))
    warn_of_small_objects(replace(FEW, records=[record]), (320, 320))
    assert not caplog.text
    small = record._replace(boxes=np.float32([[0, 0, 27 / 1080, 27 / 1920]] * len(record.labels)))
    warn_of_small_objects(replace(FEW, records=[small]), (320, 320))
    assert "100% of the objects are too small" in caplog.text
    assert "--size 640x1152" in caplog.text or "--size 672x1152" in caplog.text


@pytest.mark.parametrize(
    ("option", "value"), [("--batch-size", 10**9), ("--width", 1000), ("--size", 10**6)]
)
def test_a_value_past_any_use_is_refused(cli, tmp_path, option, value):
    arguments = write_voc(FEW, tmp_path / "data"), "--out", tmp_path / "run", *THIN, option, value
    assert str(value) in cli("train", *arguments, status=1).err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_command_resumes_with_fitted_anchors_and_refuses_other_weights(
    cli, shapes, tmp_path, capsys
):
    data, out = (
        write_voc(replace(shapes, records=shapes.records[:8]), tmp_path / "data"),
        tmp_path / "run",
    )
    cli("train", data, "--out", out, *THIN, "--fit-anchors", "--epochs", 1, "--val-fraction", 0.25)
    first = ta.load_model(out / "model.keras")
    assert first.img_shape == (64, 96) and first.levels[0].sizes != ((40, 40),)

    cli("train", data, "--out", out, "--epochs", 2)
    history = json.loads((out / "run.json").read_text())["history"]
    assert [figures["epoch"] for figures in history] == [1, 2] and "ap" in history[1]
    assert ta.load_model(out / "model.keras").levels == first.levels
    assert json.loads(cli("evaluate", out, data, "--json"))["images"] == 2

    first.save(tmp_path / "other.keras")
    refused = cli("train", data, "--out", out, "--init", tmp_path / "other.keras", status=1)
    assert "Resume it as it was started" in refused.err


@pytest.mark.slow
def test_the_command_trains_a_model_further_and_names_a_broken_image(
    cli, trained, shapes, tmp_path
):
    data = write_voc(replace(shapes, records=shapes.records[:6]), tmp_path / "data")
    put(data / "ImageSets/Main/train.txt", "\n".join(x.name for x in shapes.records[:4]))
    put(data / "ImageSets/Main/val.txt", "\n".join(x.name for x in shapes.records[4:6]))
    arguments = "train", data, "--init", trained[1], "--epochs", 1, "--augmentation", "ssd", "--out"
    cli(*arguments, tmp_path / "run")
    stored = json.loads((tmp_path / "run/run.json").read_text())
    assert stored["data"]["training_images"] == 4 and stored["history"][0]["ap50"] > 0.2
    put(data / "JPEGImages/shapes_0005.png", "broken")
    assert "shapes_0005.png: not an image" in cli(*arguments, tmp_path / "other", status=1).err
    assert not (tmp_path / "other").exists()
