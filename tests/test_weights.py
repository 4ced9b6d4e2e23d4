import json
import zlib

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file
from scenes import tiny_net

import ssd_vgg_300
from ssd_vgg_300 import SSD300, SSD512, SSDNet
from tf_anchors import load_detector, load_imagenet, load_model
from tf_anchors.models.transfer import transferred
from tf_anchors.ops.heads import join_levels

pytestmark = pytest.mark.slow
THIN = SSD300._replace(width=0.03)


def made_up(name, shape):
    z = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if name.endswith("gamma"):
        return np.float32(20 + z)
    return np.float32(z * (0.01 if z.ndim == 1 else np.sqrt(2 / np.prod(shape[:3]))))


def write_checkpoint(prefix, shapes):
    """Writes a name-based checkpoint as TF1's saver does, and returns its values."""
    values = {name: made_up(name, shape) for name, shape in shapes.items()}
    slots = {"global_step": np.int64(7), f"{min(values)}/Adam": np.zeros(3, np.float32)}
    names, tensors = zip(*(values | slots).items(), strict=True)
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=[""] * len(names), tensors=tensors
    )
    return values


def shapes_of(params, scope="ssd_300_vgg"):
    return {f"{scope}/{name}": x.shape for name, x in SSDNet(params).named_weights.items()}


@pytest.mark.parametrize("ending", ["/a.ckpt", "/a.ckpt.index", "/a.ckpt.data-00000-of-00001", ""])
def test_restores_from_any_of_a_checkpoints_names(tmp_path, ending):
    values = write_checkpoint(tmp_path / "a.ckpt", shapes_of(THIN))
    net = SSDNet(THIN._replace(preprocessing="imagenet"))
    net.restore(f"{tmp_path}{ending}")
    for name, weight in net.named_weights.items():
        np.testing.assert_array_equal(weight, values[f"ssd_300_vgg/{name}"])
    assert net.params.preprocessing == "ssd_tensorflow"


def test_a_folder_gives_its_latest_checkpoint_even_after_a_move(tmp_path):
    write_checkpoint(tmp_path / "model.ckpt-9", shapes_of(THIN._replace(num_classes=5)))
    write_checkpoint(tmp_path / "model.ckpt-10", shapes_of(THIN))
    with pytest.raises(ValueError, match="2 checkpoints"):
        SSDNet(THIN).restore(tmp_path)
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/elsewhere/model.ckpt-10"\n')
    SSDNet(THIN).restore(tmp_path)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no file", "cannot read a checkpoint"),
        ("no data", "missing or damaged"),
        ("no variable", "no variable ssd_300_vgg/block11_box/conv_loc/weights"),
        ("shape", r"block11_box/conv_loc/weights has shape \(3, 3, 2, 2\)"),
        ("classes", "has 5 classes and this net has 21. Pass reset_classes=True"),
        ("ssd512", "layers of ssd512"),
    ],
)
def test_a_faulty_checkpoint_is_refused_and_changes_nothing(tmp_path, fault, message):
    other = {"classes": THIN._replace(num_classes=5), "ssd512": SSD512._replace(width=0.03)}
    shapes, last = shapes_of(other.get(fault, THIN)), "ssd_300_vgg/block11_box/conv_loc/weights"
    if fault == "no variable":
        del shapes[last]
    if fault == "shape":
        shapes[last] = (3, 3, 2, 2)
    if fault != "no file":
        write_checkpoint(tmp_path / "a", shapes)
    if fault == "no data":
        (tmp_path / "a.data-00000-of-00001").unlink()
    net = SSDNet(THIN)
    before = net.get_weights()
    with pytest.raises(ValueError, match=message):
        net.restore(tmp_path / "a")
    assert all(map(np.array_equal, before, net.get_weights()))


def changed_by(action, net):
    before = {name: x.numpy() for name, x in net.named_weights.items()}
    action(net)
    return {name for name, x in net.named_weights.items() if (x.numpy() != before[name]).any()}


def test_reset_classes_skips_12_variables_and_says_so(tmp_path, caplog):
    write_checkpoint(tmp_path / "a", shapes_of(THIN))
    net = SSDNet(THIN._replace(num_classes=4))
    changed = changed_by(lambda net: net.restore(tmp_path / "a", reset_classes=True), net)
    assert len(changed) == 59 and not any("conv_cls" in name for name in changed)
    assert "12 class-head variables" in caplog.text


def test_slims_vgg_16_restores_the_backbone(tmp_path):
    shapes = {k: x for k, x in shapes_of(THIN, "vgg_16").items() if k.count("/conv") == 2}
    shapes |= {"vgg_16/fc6/weights": (7, 7, 15, 124), "vgg_16/fc7/weights": (1, 1, 124, 124)}
    shapes |= {"vgg_16/fc6/biases": (124,), "vgg_16/fc7/biases": (124,)}
    values, net = write_checkpoint(tmp_path / "vgg_16.ckpt", shapes), SSDNet(THIN)
    assert len(changed_by(lambda net: net.restore(tmp_path), net)) == 30
    assert (
        net.named_weights["conv6/weights"][1, 2, 5, 3] == values["vgg_16/fc6/weights"][3, 6, 5, 12]
    )


def test_imagenet_weights_are_turned_from_torchs_layout(tmp_path):
    changes = {"feat_layers": ["block4", "block7"], "anchor_levels": tiny_net().levels}
    net = SSDNet(SSD300._replace(normalizations=[20, -1], preprocessing="imagenet", **changes))
    kernels = [x.shape for x in net.named_weights.values() if x.ndim == 4][:13]
    layers = [f"features.{k}" for k in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)]
    shapes = [(o, i, h, w) for h, w, i, o in kernels] + [(4096, 512, 7, 7), (4096, 4096, 1, 1)]
    arrays = {}
    for layer, shape in zip([*layers, "pre_logits.fc1", "pre_logits.fc2"], shapes, strict=True):
        arrays[f"{layer}.weight"] = np.zeros(shape, np.float16)
        arrays[f"{layer}.bias"] = np.zeros(shape[0], np.float16)
    arrays["features.28.weight"][7, 5, 0, 2], arrays["pre_logits.fc1.weight"][8, 5, 3, 6] = 2, 3
    save_file(arrays, tmp_path / "vgg.safetensors")
    load_imagenet(net, tmp_path / "vgg.safetensors")
    assert np.argwhere(net.named_weights["conv5/conv5_3/weights"]).tolist() == [[0, 2, 5, 7]]
    assert np.argwhere(net.named_weights["conv6/weights"]).tolist() == [[1, 2, 5, 2]]
    assert np.max(net.named_weights["conv6/weights"]) == pytest.approx(3 * 49 / 9, rel=1e-3)


def test_a_model_for_other_classes_keeps_all_but_its_class_heads(trained):
    old = trained[0].named_weights
    new = transferred(trained[0], ["x", "y", "z"], (64, 80)).named_weights
    same = {name for name in old if np.array_equal(old[name], new[name])}
    assert same == {name for name in old if "conv_cls" not in name}


def test_convert_needs_a_preset_and_explains_why(cli, capsys):
    with pytest.raises(SystemExit):
        cli("convert", "a.ckpt", "--out", "a.keras")
    assert "does not record its anchor sizes" in capsys.readouterr().err


def test_convert_reads_the_number_of_classes(cli, tmp_path):
    write_checkpoint(tmp_path / "a", shapes_of(SSD300._replace(num_classes=3)))
    (tmp_path / "names.txt").write_text("\ufeffcat\r\ndog\r\n\r\n")
    names, out = ("--class-names", tmp_path / "names.txt"), tmp_path / "a.keras"
    cli("convert", tmp_path / "a", "--preset", "ssd300_voc", "--out", out, *names)
    net = load_model(out)
    assert net.class_names == ["cat", "dog"] and net.levels[0].sizes[0] == (30, 30)


@pytest.mark.parametrize("name", ["ssd300", "ssd512"])
def test_the_net_equals_the_original_after_restore_convert_and_export(shared, cli, tmp_path, name):
    folder = shared / "ssd_tensorflow_outputs"
    write_checkpoint(
        tmp_path / "a", json.loads((folder / "checkpoint_variables.json").read_text())[name]
    )
    restored = SSDNet(getattr(ssd_vgg_300, name.upper()))
    restored.restore(tmp_path / "a")
    cli("convert", tmp_path / "a", "--preset", name, "--out", tmp_path / "a.keras")
    converted, stored = load_model(tmp_path / "a.keras"), np.load(folder / "net.npz")
    cases = {name: restored.params.img_shape} | (
        {"ssd300_at_320x640": (320, 640)} if name == "ssd300" else {}
    )
    for case, size in cases.items():
        for net in (restored, converted):
            _, deltas, logits, _ = net.net(np.random.RandomState(0).standard_normal((1, *size, 3)))
            for key, levels in (("logits", logits), ("localisations", deltas)):
                found = join_levels(levels).numpy()[0, stored[f"{case}/rows"]]
                np.testing.assert_allclose(found, stored[f"{case}/{key}"], atol=1e-3)

    if name == "ssd300":  # SSD512 exports in the same way, at three times the cost
        cli("export", tmp_path / "a.keras", "--out", tmp_path / "served")
        image = np.uint8(np.random.RandomState(0).normal((123, 117, 104), 1, (200, 350, 3)))
        found = load_detector(tmp_path / "served")(image)
        np.testing.assert_allclose(found.scores, restored.detect(image).scores, atol=1e-4)
