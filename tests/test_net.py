import keras
import numpy as np
import pytest
import tensorflow as tf
from scenes import BAD_VALUE, tiny_net

from ssd_vgg_300 import SSD300, SSD300_VOC, SSD512, SSDNet, ssd_feat_shapes_from_net
from tf_anchors import assign_targets, multibox_loss, reference

THIN = SSD300._replace(width=0.03, num_classes=3)


@pytest.fixture(scope="module")
def thin():
    return SSDNet(THIN)


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def test_ssd300_has_the_published_number_of_weights():
    net = SSDNet()
    assert net.count_params() == 26_285_486 and len(net.named_weights) == 71
    assert set(net.named_weights["block4_box/L2Normalization/gamma"].numpy()) == {20}


@pytest.mark.parametrize(
    ("preset", "count", "smallest"),
    [(SSD300, 8732, 21), (SSD300_VOC, 8732, 30), (SSD512, 24564, 20.48)],
)
def test_presets_have_their_maps_and_anchors(preset, count, smallest):
    net = SSDNet(preset._replace(width=0.02))
    logits = net.net(tf.zeros([1, *preset.img_shape, 3]))[2]
    assert [tuple(x.shape[1:3]) for x in logits] == preset.feat_shapes
    assert len(net.anchor_grid().boxes) == count and net.levels[0].sizes[0][0] == smallest


@pytest.mark.parametrize("size", [(257, 258), (321, 449), (513, 300)])
def test_anchors_follow_the_prediction_layers(thin, size):
    shapes = ssd_feat_shapes_from_net(thin.net(tf.zeros([1, *size, 3]))[0])
    assert [[*y.shape[:2], len(h)] for y, _, h, _ in thin.anchors(size)] == shapes
    assert thin.params.feat_shapes == shapes


def test_one_trace_goes_from_pixels_to_targets_at_any_size(thin):
    @tf.function(input_signature=[tf.TensorSpec([1, None, None, 3])])
    def loss(images):
        targets = assign_targets(
            thin.anchor_grid(tf.shape(images)[1:3]), [[[0, 0, 0.5, 0.7]]], [[2]]
        )
        return tf.size(targets.labels), multibox_loss(*thin(images), targets).classification

    for size, anchors in [((300, 300), 8732), ((320, 640), 19220)]:
        count, value = loss(tf.zeros([1, *size, 3]))
        assert count == anchors and np.isfinite(value)
    with pytest.raises(BAD_VALUE, match="256.*at least 257"):
        loss(tf.zeros([1, 256, 400, 3]))


def test_a_small_image_is_refused_with_the_minimum(thin):
    for call in (lambda: thin.anchors((256, 300)), lambda: thin.net(tf.zeros([1, 256, 300, 3]))):
        with pytest.raises(ValueError, match="256 x 300.*at least 257"):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("resize", [True, False])
def test_detect_equals_the_oracle_on_the_nets_heads(trained, shapes, resize):
    net, _ = trained
    images = np.stack([x.load() for x in shapes.records[:3]]).repeat(2, axis=2)
    seen = tf.image.resize(images, (64, 80)) if resize else images
    expected = reference.detect(*net(seen), net.anchor_grid(seen.shape[1:3]))
    found = net.detect(images, resize=resize)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)
    np.testing.assert_allclose(found.boxes[:, :5], expected.boxes[:, :5], atol=1e-5)
    alone = net.detect(images[1], resize=resize)
    np.testing.assert_allclose(alone.scores, found.scores[1], atol=1e-5)


def test_detect_refuses_what_is_not_uint8_rgb(thin):
    with pytest.raises(ValueError, match="uint8.*float32"):
        thin.detect(tf.zeros([1, 300, 300, 3]))
    with pytest.raises(ValueError, match=r"RGB.*\(1, 30, 30, 4\)"):
        thin.detect(tf.zeros([1, 30, 30, 4], tf.uint8))


def test_a_saved_net_keeps_its_weights_anchors_and_names(tmp_path):
    for net in (tiny_net(class_names=["猫", "$x_1", "a b"]), SSDNet(THIN)):
        net.save(tmp_path / "net.keras")
        loaded = keras.models.load_model(tmp_path / "net.keras")
        assert loaded.params == net.params
        np.testing.assert_array_equal(loaded(pixels(1, 260, 270))[0], net(pixels(1, 260, 270))[0])


def test_losses_is_both_kerass_list_and_ssd_tensorflows_method():
    net = tiny_net()
    gamma = net.named_weights["block3_box/L2Normalization/gamma"]
    gamma.regularizer = keras.regularizers.L1(0.5)
    assert net.losses == [0.5 * 5 * gamma.shape[0]] and callable(net.losses)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_keeps_geometry_and_heads_in_float32(policy):
    full = tiny_net()
    mixed = full.copy(policy)
    assert mixed.net(tf.zeros([1, 64, 80, 3]))[3]["block3"].dtype.name == policy[6:]
    for ours, theirs in zip(mixed(pixels(1, 64, 80)), full(pixels(1, 64, 80)), strict=True):
        assert ours.dtype == tf.float32
        np.testing.assert_allclose(ours, theirs, atol=0.05)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"anchor_steps": [8, 16]}, "anchor_steps has 2 entries and feat_layers has 6"),
        ({"anchor_sizes": 21}, "anchor_sizes must be a list, not 21"),
        ({"num_classes": "21"}, "num_classes must be an int"),
        ({"num_classes": 1}, "counts the background"),
        ({"class_names": ["cat"]}, "needs 20 distinct"),
        ({"feat_layers": [*SSD300.feat_layers[:5], "block12"]}, "block12"),
        ({"preprocessing": "caffe"}, "'caffe'"),
        ({"img_shape": (200, 300)}, "at least 257"),
        ({"img_shape": (320, 640), "anchor_steps": [8, 16, 32, 64, 100, 300]}, "step of 100"),
    ],
)
def test_bad_parameters_are_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SSDNet(SSD300._replace(**changes))


def test_parameters_of_another_type_are_refused():
    with pytest.raises(TypeError, match="SSDParams, not dict"):
        SSDNet(SSD300._asdict())
