"""A `Detector` on a backbone of the user's own."""

import json
import zipfile
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from scenes import own_backbone, own_net

import tf_anchors as ta
from tf_anchors import Detector, reference
from tf_anchors.models.pyramid import PyramidHead
from tf_anchors.models.stages import all_layers
from tf_anchors.models.transfer import transferred

NAMES = ["box", "disc", "triangle"]
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 64, 80, 3), np.uint8)
OBJECTS = np.float32([[[0.1, 0.2, 0.6, 0.5]], [[0.3, 0.1, 0.9, 0.8]]]), np.int32([[1], [3]])


@pytest.fixture(scope="module")
def net():
    return own_net()


@pytest.mark.parametrize("size", [(64, 80), (37, 101)])
def test_anchors_follow_the_prediction_layers(net, size):
    maps = [np.ceil(np.divide(size, stride)).astype(int) for stride in (4, 8)]
    levels = [([(5 * stride, 5 * stride)], stride, 0.5) for stride in (4, 8)]
    expected = reference.AnchorGrid(levels, maps, size).boxes
    at_run_time = tf.function(lambda x: net.anchor_grid(x).boxes, [tf.TensorSpec([2], tf.int32)])
    np.testing.assert_allclose(net.anchor_grid(size).boxes, expected, atol=1e-6)
    np.testing.assert_allclose(at_run_time(size), expected, atol=1e-6)
    assert net(np.zeros((1, *size, 3)))[0].shape == (1, len(expected), 3)


def test_detect_equals_the_oracle_on_the_nets_heads(net):
    options = {"score_threshold": 0.005, "max_detections": 20}
    heads = *net(IMAGES), net.anchor_grid()
    expected = reference.detect(*heads, activation="sigmoid", iou_threshold=0.6, **options)
    found = net.detect(IMAGES, **options)
    assert found.count.numpy().tolist() == [20, 20]
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-6)


def test_levels_past_the_maps_halve_the_last_and_an_unpadded_net_spreads_its_cells():
    pyramid = Detector(own_backbone(), NAMES, (64, 80), levels=ta.fpn_levels((4, 8, 16, 32)))
    assert pyramid.anchor_grid().feat_shapes == [(16, 20), (8, 10), (4, 5), (2, 3)]
    assert pyramid(IMAGES)[1].shape == (2, 9 * (320 + 80 + 20 + 6), 4)
    unpadded = Detector(own_backbone(padding="valid"), NAMES, (64, 80))
    assert [level.stride for level in unpadded.levels] == [None, None]
    assert unpadded(IMAGES, training=True)[0].shape == (2, 15 * 19 + 7 * 9, 3)


def test_the_pyramid_enlarges_alike_in_training_and_in_use():
    net = own_net()
    net.trainable = False
    images = IMAGES[:, :53, :70]
    np.testing.assert_allclose(net(images, training=True)[1], net(images)[1], atol=1e-6)


def test_the_loss_is_that_of_its_parts_and_the_regularisers():
    backbone = own_backbone(kernel_regularizer=keras.regularizers.L2(0.5))
    matcher = partial(ta.match_iou, positive_iou=0.3)
    net = Detector(backbone, NAMES, (64, 80), matcher=matcher, loss=ta.multibox_loss)
    outputs = net(IMAGES)
    targets = reference.assign_targets(net.anchor_grid(), *OBJECTS, positive_iou=0.3)
    penalty = sum(0.5 * np.sum(x**2) for x in backbone.get_weights() if x.ndim == 4)
    expected = sum(reference.multibox_loss(*outputs, targets)) + penalty
    assert net.activation == "softmax" and penalty > 1
    assert float(net.compute_loss(IMAGES, OBJECTS, outputs)) == pytest.approx(expected, rel=1e-4)


def test_the_quality_loss_equals_the_oracle(net):
    rng, grid = np.random.default_rng(0), net.anchor_grid()
    logits, deltas = (rng.normal(size=(2, 400, depth)).astype(np.float32) for depth in (3, 4))
    targets = ta.assign_targets(grid, *OBJECTS, positive_iou=0.3)
    expected = reference.quality_loss(logits, deltas, targets, anchors=grid)
    np.testing.assert_allclose(ta.quality_loss(logits, deltas, targets), expected, rtol=1e-4)


def test_a_head_of_the_users_own_may_be_a_functional_model():
    maps = [keras.Input((None, None, 8)) for _ in range(2)]
    outputs = [[keras.layers.Conv2D(depth, 1)(x) for x in maps] for depth in (2 * 4, 2 * 4)]
    levels = [ta.ssd_level((20, 30), (), stride) for stride in (4, 8)]
    net = Detector(own_backbone(), NAMES, (64, 80), head=keras.Model(maps, outputs), levels=levels)
    assert net.activation == "softmax" and net.loss_function is ta.multibox_loss
    assert net(IMAGES)[0].shape == (2, 800, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"class_names": "cat"}, "list of distinct names"),
        ({"preprocessing": "torch"}, "one of.*'torch'"),
        ({"levels": ta.fpn_levels((4,))}, "2 feature maps, but there are 1 anchor levels"),
        ({"levels": ta.fpn_levels((8, 16))}, "Level 1 has a stride of 8.*16 x 20 cells"),
        ({"levels": ta.fpn_levels((1, 2))}, "Level 1 has a stride of 1"),
        ({"head": PyramidHead(7, [1, 1])}, r"\[7\] logits an anchor for 3 classes"),
        ({"head": PyramidHead(3, [1, 1]), "loss": ta.multibox_loss}, "with a background column"),
        ({"backbone": keras.layers.GlobalMaxPooling2D()}, "before its pooling"),
        ({"loss": ta.focal_loss}, r"must take \(logits, deltas, targets\)"),
        ({"backbone": lambda x: [x]}, "must be a Keras model"),
    ],
)
def test_parts_that_do_not_fit_are_named(changes, message):
    arguments = {"backbone": own_backbone(), "class_names": NAMES, "img_shape": (64, 80)}
    with pytest.raises((ValueError, TypeError), match=message):
        Detector(**arguments | changes)


def test_another_keras_backend_is_named(monkeypatch, cli):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    assert "KERAS_BACKEND=tensorflow" in cli("train", "data", "--out", "run", status=1).err
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(ImportError, match="torch backend"):
        own_net()


def test_freeze_stops_the_first_stages_of_a_nested_backbone():
    inner, pixels = own_backbone(), keras.Input((None, None, 3))
    net = Detector(keras.Model(pixels, inner(pixels)), NAMES, (64, 80))
    net.freeze(2)
    learning = [layer.name for layer in inner.layers if layer.trainable_weights]
    assert learning == ["conv_8", "norm_8"]


@pytest.mark.slow
@pytest.mark.parametrize("load", [ta.load_model, keras.saving.load_model])
def test_a_saved_net_keeps_all_its_parts(tmp_path, load):
    net = own_net(matcher=partial(ta.match_atss, top_k=5), preprocessing="caffe")
    net = net.copy("mixed_bfloat16")
    net.freeze(1)
    net.best_threshold = 0.37
    net.save(tmp_path / "net.keras")
    loaded = load(tmp_path / "net.keras")
    assert loaded.identity == net.identity and loaded.matcher.keywords == {"top_k": 5}
    assert loaded.best_threshold == 0.37
    layers = [x for x in all_layers(loaded) if x.weights and x is not loaded.backbone]
    assert {layer.compute_dtype for layer in layers} == {"bfloat16"}
    np.testing.assert_array_equal(loaded(IMAGES)[0], net(IMAGES)[0])


def test_a_matcher_of_the_users_own_is_not_stored_and_not_replaced_in_silence(tmp_path):
    def mine(grid, boxes, labels):
        return ta.match_atss(grid, boxes, labels)

    net = own_net(matcher=mine)
    assert net.copy().matcher is mine
    net.save(tmp_path / "net.keras")
    loaded = ta.load_model(tmp_path / "net.keras")
    with pytest.raises(ValueError, match="trained with mine.*set net.matcher"):
        loaded.compute_loss(IMAGES, OBJECTS, loaded(IMAGES))


def test_a_backbone_that_adds_by_layer_and_by_operator_can_be_copied_and_loaded(tmp_path):
    pixels = keras.Input((None, None, 3))
    x = keras.layers.Conv2D(4, 8, 8)(pixels)
    net = Detector(keras.Model(pixels, keras.layers.Add()([x, x]) + x), NAMES, (64, 80))
    net.copy().save(tmp_path / "net.keras")
    np.testing.assert_array_equal(ta.load_model(tmp_path / "net.keras")(IMAGES)[0], net(IMAGES)[0])


def test_a_file_with_a_lambda_is_refused_and_its_net_can_still_be_copied(tmp_path):
    backbone = keras.Sequential(
        [keras.layers.Lambda(lambda x: 2 * x), keras.layers.Conv2D(4, 8, 8)]
    )
    net = Detector(backbone, NAMES, (64, 80))
    np.testing.assert_array_equal(net.copy("float32")(IMAGES)[0], net(IMAGES)[0])
    net.save(tmp_path / "net.keras")
    with pytest.raises(ValueError, match="Lambda, which could run code"):
        ta.load_model(tmp_path / "net.keras")


@pytest.mark.parametrize(
    "entry",
    [
        {"class_name": "function", "module": "keras.utils", "config": "clear_session"},
        {"class_name": "Counter", "module": "collections", "config": {}},
        {"class_name": "TFSMLayer", "module": "keras.layers", "config": {"filepath": "x"}},
    ],
)
def test_a_file_that_names_other_code_is_refused(net, tmp_path, entry):
    config = net.get_config()
    config["backbone"]["config"]["layers"][1]["config"]["activation"] = entry
    with zipfile.ZipFile(tmp_path / "net.keras", "w") as archive:
        archive.writestr("config.json", json.dumps({"class_name": "Detector", "config": config}))
    with pytest.raises(ValueError, match="could run code"):
        ta.load_model(tmp_path / "net.keras")


def test_a_net_for_other_classes_keeps_all_but_its_class_predictors(net):
    other = transferred(net, ["x", "y"], (96, 96))
    assert other(IMAGES)[0].shape == (2, 400, 2) and other.img_shape == (96, 96)
    np.testing.assert_array_equal(other(IMAGES)[1], net(IMAGES)[1])


@pytest.mark.slow
def test_a_keras_application_is_a_backbone(tmp_path):
    base = keras.applications.MobileNetV3Small(include_top=False, weights=None, alpha=0.25)
    ends = ["expanded_conv_2_add", "expanded_conv_7_add", "expanded_conv_10_add"]
    backbone = keras.Model(base.input, [base.get_layer(name).output for name in ends])
    net = Detector(backbone, NAMES, (64, 96), preprocessing="none")
    assert [level.stride for level in net.levels] == [8, 16, 32] and len(net.stages()) == 5
    net.save(tmp_path / "net.keras")
    np.testing.assert_array_equal(ta.load_model(tmp_path / "net.keras")(IMAGES)[0], net(IMAGES)[0])


@pytest.mark.parametrize(("name", "module"), [("tf", "mobilenet_v2"), ("caffe", "resnet50")])
def test_preprocessing_equals_that_of_keras_applications(name, module):
    expected = getattr(keras.applications, module).preprocess_input(np.float32(IMAGES))
    np.testing.assert_allclose(own_net(preprocessing=name).preprocess(IMAGES), expected, atol=1e-4)
