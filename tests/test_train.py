import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
import training_job
from layouts import put, write_voc
from scenes import tiny_net
from training_job import SETTINGS, job

from tf_anchors import Dataset, TrainSettings, evaluate, train
from tf_anchors.cli.models import load_net
from tf_anchors.training.runs import Run


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    weights, _ = job(tmp_path_factory.mktemp("one"))
    start = np.concatenate([x.ravel() for x in tiny_net().get_weights()])
    assert np.median(abs(weights - start)) > 2e-4
    return weights


def command(kind, folder):
    return [sys.executable, training_job.__file__, kind, str(folder)]


def test_training_teaches_the_net_to_detect(trained, shapes):
    net, path = trained
    assert evaluate(net, shapes).ap50 > 0.3
    assert all(map(np.array_equal, load_net(str(path)).get_weights(), net.get_weights()))
    assert list((path.parent / "logs").glob("events.out.tfevents.*"))


def test_two_replicas_equal_one_device(one_device, tmp_path):
    subprocess.run(command("mirrored", tmp_path), check=True, timeout=200)
    np.testing.assert_allclose(np.load(tmp_path / "mirrored.npy"), one_device, atol=1e-4)
    alone = training_job.fitted(tf.distribute.get_strategy())
    np.testing.assert_allclose(np.load(tmp_path / "fitted.npy"), alone, atol=1e-5)


def test_two_workers_equal_one_device(one_device, tmp_path):
    # Workers listen on every interface, so they get a network that has only loopback.
    isolated = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--kill-child"]
    up = (
        "import fcntl, socket, struct; SIOCSIFFLAGS, IFF_UP = 0x8914, 1; "
        "fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack('16sH22x', b'lo', IFF_UP))"
    )
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs a network namespace of its own")
    lines = [shlex.join([sys.executable, "-c", up])]
    for k in range(2):
        cluster = {"worker": ["127.0.0.1:23451", "127.0.0.1:23452"]}
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": k}})
        start = [
            "env",
            f"TF_CONFIG={config}",
            "no_proxy=127.0.0.1",
            *command(f"worker{k}", tmp_path),
        ]
        lines.append(shlex.join(start) + " &")
    subprocess.run([*isolated, "sh", "-c", "\n".join([*lines, "wait"])], check=True, timeout=200)
    for k in range(2):
        np.testing.assert_allclose(np.load(tmp_path / f"worker{k}.npy"), one_device, atol=1e-4)


def test_a_run_killed_while_it_writes_resumes_to_the_same_weights(one_device, tmp_path):
    assert subprocess.run(command("killed", tmp_path), timeout=200).returncode == -9
    weights, history = job(tmp_path / "run")
    assert len(history) == 1
    np.testing.assert_allclose(weights, one_device, atol=1e-6)


def test_a_finished_run_can_be_extended_but_not_changed(tmp_path):
    weights, _ = job(tmp_path)
    again, history = job(tmp_path)
    assert not history and np.array_equal(weights, again)
    with pytest.raises(ValueError, match="batch_size = 3, not 2"):
        job(tmp_path, settings=replace(SETTINGS, batch_size=2))

    longer = replace(SETTINGS, epochs=4, learning_rate=1e30)
    with pytest.raises(FloatingPointError, match="not finite.*checkpoint of step 6 is kept"):
        job(tmp_path, settings=longer)
    assert np.array_equal(job(tmp_path)[0], weights)


def test_a_run_resumes_in_the_middle_of_an_epoch(one_device, tmp_path, monkeypatch):
    save = Run.save

    def interrupt(run, step):
        save(run, step)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tf_anchors.training.train._SAVE_EVERY", 2)
        patch.setattr(Run, "save", interrupt)
        job(tmp_path)
    np.testing.assert_allclose(job(tmp_path)[0], one_device, atol=1e-6)


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_trains_all_but_the_frozen_blocks(shapes, tmp_path, precision):
    net = tiny_net(class_names=shapes.class_names)
    before = {name: x.numpy() for name, x in net.named_weights.items()}
    data = Dataset(shapes.records[:16], shapes.class_names)
    settings = TrainSettings(epochs=1, batch_size=2, precision=precision)
    (figures,) = train(net, data, tmp_path, settings, validation=data, progress=False)
    same = {name[:5] for name, x in net.named_weights.items() if np.array_equal(x, before[name])}
    assert same == {"conv1", "conv2"} and 0 <= figures["ap50"] <= 1


def test_someone_elses_model_is_not_overwritten(tmp_path):
    put(tmp_path / "model.keras", "mine")
    with pytest.raises(FileExistsError):
        job(tmp_path)
    assert (tmp_path / "model.keras").read_text() == "mine"


def test_the_command_trains_validates_and_names_a_broken_image(cli, trained, shapes, tmp_path):
    data = write_voc(Dataset(shapes.records[:6], shapes.class_names), tmp_path / "data")
    put(data / "ImageSets/Main/train.txt", "\n".join(x.name for x in shapes.records[:4]))
    put(data / "ImageSets/Main/val.txt", "\n".join(x.name for x in shapes.records[4:6]))
    arguments = "train", data, "--init", trained[1], "--epochs", 1, "--out"
    cli(*arguments, tmp_path / "run", "--fit-anchors")
    assert json.loads((tmp_path / "run/run.json").read_text())["data"].startswith("4 images")
    assert load_net(str(tmp_path / "run/model.keras")).class_names == shapes.class_names
    put(data / "JPEGImages/shapes_0005.png", "broken")
    assert "shapes_0005.png: not an image" in cli(*arguments, tmp_path / "other", status=1).err
    assert not (tmp_path / "other").exists()
