"""The presets, and the weights that `train` starts them from."""

import json

import numpy as np
import pytest
from layouts import write_voc
from peer_backbone import EVERY, IMAGES, STORE, made_up
from safetensors.numpy import save_file
from test_weights import THIN, shapes_of, write_checkpoint

import tf_anchors as ta
from ssd_vgg_300 import SSD300, SSD512, SSDNet
from tf_anchors.models import mobilenet
from tf_anchors.models.ssd.geometry import Geometry
from tf_anchors.training.starting import Start, starting_net

TIMM = json.loads(STORE.read_text())
DATA = ta.generate_shapes(4, size=(64, 80))


@pytest.fixture(scope="module")
def weights_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("hub") / "model.safetensors"
    save_file({name: made_up(name, shape) for name, shape in TIMM["shapes"].items()}, path)
    return path


@pytest.fixture
def hub(weights_file, monkeypatch):
    """Serves the made-up weights, and lists what was asked for."""
    asked = []

    def download(name, file, revision):
        asked.append((name, revision))
        return weights_file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return asked


@pytest.mark.slow
def test_the_imported_backbone_equals_timms(weights_file):
    net = ta.Detector.from_preset("lite", ["a"], weights=weights_file)
    for ours, theirs in zip(net.backbone(IMAGES), TIMM["outputs"], strict=True):
        np.testing.assert_allclose(ours.numpy().ravel()[::EVERY], theirs, atol=1e-4)
    assert len(net.anchor_grid().boxes) == 40 * 40 + 20 * 20 + 10 * 10


@pytest.mark.slow
def test_the_command_trains_lite_from_the_hub_by_default(cli, hub, tmp_path, caplog):
    arguments = write_voc(DATA, tmp_path / "data"), "--out", tmp_path / "run"
    cli("train", *arguments, "--size", "64x96", "--epochs", 1)
    assert hub == [mobilenet.IMAGENET] and "Devices: " in caplog.text
    start = ta.Detector.from_preset("lite", DATA.class_names).backbone
    trained = ta.load_model(tmp_path / "run/model.keras").backbone
    moved = [
        layer.name
        for layer in start.layers
        if layer.weights
        if not all(
            map(np.array_equal, layer.get_weights(), trained.get_layer(layer.name).get_weights())
        )
    ]
    assert moved[0] == "blocks-1-0" and len(moved) == 2 + 2 * 12


def test_a_cut_download_and_a_failed_one_are_named(weights_file, tmp_path, monkeypatch):
    cut = tmp_path / "model.safetensors"
    cut.write_bytes(weights_file.read_bytes()[:100_000])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        starting_net(Start(str(cut)), DATA, ta.TrainSettings(), None)

    def fail(*_, **__):
        raise RuntimeError("peer closed connection")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(OSError, match="Cannot download timm/.*peer closed"):
        mobilenet.IMAGENET.download()


@pytest.mark.slow
@pytest.mark.parametrize("preset", [SSD300, SSD512])
def test_an_anchor_file_names_its_net(preset, tmp_path):
    ta.save_anchors(Geometry(preset).grid(), tmp_path / "anchors.json")
    start = Start("scratch", width=0.03, anchors=str(tmp_path / "anchors.json"))
    net, record = starting_net(start, DATA, ta.TrainSettings(), None)
    assert net.params.topology == record["preset"] == preset.topology and not net.pretrained


@pytest.mark.slow
def test_a_tf1_checkpoint_needs_its_preset_and_keeps_all_but_the_class_heads(tmp_path):
    values, path = write_checkpoint(tmp_path / "a", shapes_of(THIN)), str(tmp_path / "a")
    with pytest.raises(ValueError, match="does not record its anchor sizes"):
        starting_net(Start(path, width=0.03), DATA, ta.TrainSettings(), None)
    net, _ = starting_net(Start(path, "ssd300", width=0.03), DATA, ta.TrainSettings(), None)
    assert isinstance(net, SSDNet) and net.class_names == DATA.class_names and net.pretrained
    assert net.preprocessing.name == "ssd_tensorflow"
    np.testing.assert_array_equal(
        net.named_weights["conv7/biases"], values["ssd_300_vgg/conv7/biases"]
    )
