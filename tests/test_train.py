import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
import training_job
from gpu_kernels import lacking_gpu_kernels
from scenes import own_backbone, own_net, tiny_net
from training_job import SETTINGS, job, normalised_job

from tf_anchors import Dataset, Detector, Pipeline, TrainSettings, evaluate, load_model, train
from tf_anchors.models.recipe import VGG_RECIPE
from tf_anchors.training.learner import Learner
from tf_anchors.training.runs import Run
from tf_anchors.training.settings import planned

pytestmark = pytest.mark.slow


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
    assert all(map(np.array_equal, load_model(path).get_weights(), net.get_weights()))
    assert list((path.parent / "logs").glob("events.out.tfevents.*"))
    assert (path.parent / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_two_replicas_equal_one_device(one_device, tmp_path):
    subprocess.run(command("mirrored", tmp_path), check=True, timeout=200)
    np.testing.assert_allclose(np.load(tmp_path / "mirrored.npy"), one_device, atol=1e-4)
    alone = training_job.fitted(tf.distribute.get_strategy())
    np.testing.assert_allclose(np.load(tmp_path / "fitted.npy"), alone, atol=1e-5)
    # BatchNorm takes its statistics from each replica's share, so only its progress is compared.
    assert np.isfinite(np.load(tmp_path / "normalised.npy")).all()
    statistics = load_model(tmp_path / "other/model.keras").backbone.get_layer("norm_8")
    assert np.abs(statistics.moving_variance.numpy() - 1).min() > 0.01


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


def test_batch_norm_and_dropout_resume_exactly_in_the_middle_of_an_epoch(
    tmp_path, monkeypatch, caplog
):
    save = Run.save

    def interrupt(run, step):
        save(run, step)
        if step == 4:
            raise KeyboardInterrupt

    folder = tmp_path / "r[1]"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tf_anchors.training.loop._SAVE_EVERY", 2)
        patch.setattr(Run, "save", interrupt)
        normalised_job(folder)
    assert f"so far is {folder / 'model.keras'}" in caplog.text and "same command" in caplog.text
    assert load_model(folder / "model.keras").pretrained
    np.testing.assert_allclose(
        normalised_job(folder), normalised_job(tmp_path / "whole"), atol=1e-6
    )


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_trains_all_but_the_frozen_blocks(shapes, tmp_path, precision):
    net = tiny_net(class_names=shapes.class_names)
    before = {name: x.numpy() for name, x in net.named_weights.items()}
    data = Dataset(shapes.records[:16], shapes.class_names)
    settings = TrainSettings(epochs=1, batch_size=2, precision=precision, augmentation="ssd")
    train(net, data, tmp_path, settings)
    same = {name[:5] for name, x in net.named_weights.items() if np.array_equal(x, before[name])}
    assert same == {"conv1", "conv2"} and len(net.trainable_weights) == len(before)


def test_train_keeps_what_the_user_froze_and_minimises_their_loss(shapes, tmp_path):
    class Shifted(Detector):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + 1000

    backbone = own_backbone(bias_regularizer=keras.regularizers.L1(1), bias_initializer="ones")
    backbone.get_layer("norm_4").trainable = False
    net, before = Shifted(backbone, shapes.class_names, (64, 80)), backbone.get_weights()
    settings = TrainSettings(1, 8, 1e-6, freeze=1, augmentation="jitter", val_fraction=0)
    (figures,) = train(net, Dataset(shapes.records[:8], shapes.class_names), tmp_path, settings)
    terms = figures["classification"] + figures["localization"]
    assert figures["loss"] == pytest.approx(terms + 1000 + 2 * 8, abs=0.01)
    weights = zip(backbone.weights, before, strict=True)
    moved = {x.path.split("/")[0] for x, old in weights if not np.array_equal(x, old)}
    assert moved == {"conv_4", "conv_8", "norm_8"}


def test_the_best_epoch_is_kept_until_patience_runs_out(shapes, tmp_path, monkeypatch):
    net, scores, seen = own_net(), iter([0.1, 0.5, 0.48, 0.4, 0.9]), []

    def scripted(runner, data, **options):
        seen.append((net.get_weights(), {record.name for record in data.records}))
        score = next(scores)
        return SimpleNamespace(ap=score, ap50=score, best_threshold=score / 2)

    monkeypatch.setattr("tf_anchors.training.loop.evaluate", scripted)
    settings = TrainSettings(epochs=5, batch_size=48, patience=2, augmentation="jitter")
    assert [x["ap"] for x in train(net, shapes, tmp_path, settings)] == [0.1, 0.5, 0.48, 0.4]
    # On 10 images, 0.48 is as good as 0.5, and 0.4 is not.
    for kept in (net, load_model(tmp_path / "model.keras")):
        assert all(map(np.array_equal, kept.get_weights(), seen[2][0]))
        assert kept.best_threshold == 0.24
    listed = set((tmp_path / "held_out.txt").read_text().split())
    assert listed == seen[0][1] and len(listed) == 10
    assert json.loads((tmp_path / "run.json").read_text())["data"]["training_images"] == 86
    assert train(own_net(), shapes, tmp_path, settings) == []


@pytest.mark.parametrize("preset", ["lite", "ssd300"])
def test_every_op_of_the_training_step_has_a_gpu_kernel(shapes, preset):
    net = Detector.from_preset(preset, shapes.class_names, weights=None, width=0.05)
    plan = planned({"freeze": 0}, net.recipe, 96, 300, pretrained=True, precision="float32")
    learner = Learner(net, plan, 100, tf.distribute.get_strategy())
    batches = Pipeline(shapes, net.img_shape, 2, augmentation="jitter").batches()
    step = learner.step_function(batches.element_spec)
    assert not lacking_gpu_kernels(step)
    assert "_XlaMustCompile" not in str(step.graph.as_graph_def())  # which would slow the start


def test_vggs_rate_grows_with_the_root_of_the_objects_between_its_bounds():
    def rate(objects, pretrained=True):
        options = {"pretrained": pretrained, "precision": "float32"}
        return planned({}, VGG_RECIPE, 100, objects, **options).backbone_rate

    assert [rate(n) for n in (1, 100, 400, 3600, 10**6)] == [0.05, 0.05, 0.1, 0.3, 0.3]
    assert rate(400, pretrained=False) == 1
