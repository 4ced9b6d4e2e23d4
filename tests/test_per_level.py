import numpy as np
import pytest
import tensorflow as tf
from scenes import random_boxes

from ssd_vgg_300 import SSD300, SSDNet, SSDParams
from tf_anchors import assign_targets, reference

NET = SSDNet(SSD300._replace(width=0.02))
ANCHORS, GRID = NET.anchors((300, 300)), NET.anchor_grid()
SHAPES = [(*y.shape[:2], len(h)) for y, _, h, _ in ANCHORS]


def by_level(flat):
    """`[B, N, ...]` as a list of `[B, H, W, A, ...]`."""
    parts = np.split(flat, np.cumsum(GRID.level_counts)[:-1], axis=1)
    return [x.reshape(len(x), *s, *x.shape[2:]) for x, s in zip(parts, SHAPES, strict=True)]


def flat(levels):
    """A list of `[H, W, A, ...]` as `[N, ...]`."""
    return np.concatenate([np.reshape(x, (-1, *x.shape[3:])) for x in levels])


def test_parameters_start_with_the_original_fields():
    assert " ".join(SSDParams._fields[:12]) == (
        "img_shape num_classes no_annotation_label feat_layers feat_shapes anchor_size_bounds "
        "anchor_sizes anchor_ratios anchor_steps anchor_offset normalizations prior_scaling"
    )


@pytest.mark.slow
def test_net_returns_per_level_lists_and_end_points():
    images = tf.random.stateless_normal([2, 300, 300, 3], (0, 0)) * 50
    predictions, localisations, logits, ends = NET.net(images)
    assert [x.shape for x in predictions] == [(2, *shape, 21) for shape in SHAPES]
    assert [x.shape for x in localisations] == [(2, *shape, 4) for shape in SHAPES]
    assert list(ends) == [f"block{k}" for k in range(1, 12)]
    np.testing.assert_allclose(
        predictions[1], np.exp(reference.losses.log_softmax(logits[1])), 1e-5
    )
    np.testing.assert_array_equal(NET.net(images, False, dropout_keep_prob=0.5)[2][1], logits[1])
    assert (NET.net(images, True, dropout_keep_prob=0.5)[2][1].numpy() != logits[1].numpy()).any()


@pytest.mark.slow
def test_encoding_agrees_with_the_core_op(in_mode, mode):
    encode = in_mode(lambda *x: tuple(map(tuple, NET.bboxes_encode(*x, ANCHORS))))
    for count in (9,) if mode in ("xla", "dataset") else (9, 0):  # those two compile for each
        boxes, labels = random_boxes(np.random.default_rng(0), count), np.arange(1, count + 1)
        classes, deltas, scores = map(flat, encode(labels, boxes))
        expected = reference.assign_targets(GRID, boxes, labels)
        positive = scores > 0.5
        assert classes.dtype == np.int64 and (scores == 1).sum() == count
        np.testing.assert_array_equal(classes * positive, expected.labels)
        np.testing.assert_allclose(deltas * positive[:, None], expected.deltas, atol=1e-3)
        best = reference.pairwise_iou(boxes, GRID).max(axis=0, initial=0)
        np.testing.assert_allclose(scores[scores < 1], best[scores < 1], atol=1e-5)


@pytest.mark.slow
def test_detected_bboxes_is_nms_for_each_class(in_mode):
    rng = np.random.default_rng(1)
    scores, boxes = np.float32(rng.random((2, 1, 40, 1, 21))), random_boxes(rng, 2, 1, 40, 1)
    options = {"nms_threshold": 0.2, "top_k": 40, "keep_top_k": 25, "select_threshold": 0.3}

    def first_and_last(scores, boxes):
        found = NET.detected_bboxes([scores], [boxes], clipping_bbox=[0, 0, 1, 1], **options)
        assert list(found[0]) == list(range(1, 21))
        return tuple((found[0][label][1], found[1][label][1]) for label in (1, 20))

    results = in_mode(first_and_last)(scores, boxes)
    for label, (found_scores, found_boxes) in zip((1, 20), results, strict=True):
        odds = scores[1, 0, :, :, label] / (1 - scores[1, 0, :, :, label])
        rule = {"score_threshold": 0.3, "iou_threshold": 0.2, "max_detections": 25}
        heads = np.log(odds), np.zeros((40, 4)), boxes[1, 0, :, 0]
        expected = reference.detect(*heads, activation="sigmoid", **rule)
        np.testing.assert_allclose(found_scores, expected.scores, atol=1e-6)
        np.testing.assert_allclose(found_boxes, expected.boxes, atol=1e-6)


@pytest.mark.slow
def test_losses_equal_the_oracle():
    rng = np.random.default_rng(2)
    boxes, labels = random_boxes(rng, 2, 4), rng.integers(1, 21, (2, 4))
    encoded = [NET.bboxes_encode(*image, ANCHORS) for image in zip(labels, boxes, strict=True)]
    batched = tf.nest.map_structure(lambda *x: tf.stack(x), *encoded)
    logits, deltas = rng.normal(size=(2, 8732, 21)), rng.normal(size=(2, 8732, 4))
    found = NET.losses(by_level(logits), by_level(deltas), *batched, 0.4, 2.0, 3.0, 0.1)
    targets = reference.assign_targets(GRID, boxes, labels, positive_iou=0.4)
    options = {"negative_ratio": 2, "localization_weight": 3, "label_smoothing": 0.1}
    expected = reference.multibox_loss(logits, deltas, targets, **options)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.slow
def test_box_methods_run_in_a_tf1_graph():
    box = np.float32([[0.2, 0.1, 0.7, 0.5]])
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        net = SSDNet()
        anchors, given = net.anchors((300, 300)), tf.compat.v1.placeholder(tf.float32, [None, 4])
        classes, deltas, scores = net.bboxes_encode([5], given, anchors)
        pairs = zip(classes, scores, strict=True)
        predictions = [(tf.one_hot(c, 21) * s[..., None])[None] for c, s in pairs]
        decoded = net.bboxes_decode([x[None] for x in deltas], anchors)
        fetches = classes, scores, net.detected_bboxes(predictions, decoded, 0.5)
        classes, scores, (best, boxes) = session.run(fetches, {given: box})
        with pytest.raises(tf.errors.InvalidArgumentError, match="pixels"):
            session.run(fetches, {given: box * 300})
    assert best[5][0, :2].tolist() == [1, 0]
    np.testing.assert_allclose(boxes[5][0, :1], box, atol=1e-6)
    expected = assign_targets(GRID, box, [5]).labels
    np.testing.assert_array_equal(flat(classes) * (flat(scores) > 0.5), expected)


@pytest.fixture
def stored(shared):
    return np.load(shared / "ssd_tensorflow_outputs/boxes.npz")


@pytest.mark.slow
def test_encoding_equals_the_original_and_keeps_its_lost_box(stored):
    labels = stored["encode/labels_in"]
    classes, deltas, scores = map(
        flat, NET.bboxes_encode(labels, stored["encode/boxes_in"], ANCHORS)
    )
    positive = stored["encode/scores"] > 0.5
    np.testing.assert_array_equal(classes[positive], stored["encode/labels"][positive])
    np.testing.assert_allclose(
        deltas[positive], stored["encode/localisations"][positive], atol=1e-4
    )
    np.testing.assert_allclose(scores[scores < 1], stored["encode/scores"][scores < 1], atol=1e-5)
    assert classes[(scores > 0.5) & ~positive].tolist() == [labels[-1]]


@pytest.mark.slow
def test_decoding_and_detection_equal_the_original(stored):
    deltas = np.random.RandomState(2).standard_normal((1, 8732, 4)) * 0.7
    boxes = NET.bboxes_decode(by_level(deltas), ANCHORS)
    np.testing.assert_allclose(flat([x[0] for x in boxes]), stored["decode/boxes"], atol=1e-5)
    logits = np.random.RandomState(3).standard_normal((1, 8732, 21)) * 1.5 + 5 * np.eye(21)[0]
    found = NET.detected_bboxes(by_level(tf.nn.softmax(logits).numpy()), boxes, 0.01, 0.45)
    for name, by_class in zip(("scores", "boxes"), found, strict=True):
        table = np.concatenate(list(by_class.values()))
        np.testing.assert_allclose(table, stored[f"detected/{name}"], atol=1e-5)


def test_preprocessing_equals_the_original(stored):
    image = np.random.RandomState(4).randint(0, 256, (375, 500, 3)).astype(np.uint8)
    np.testing.assert_allclose(
        NET.preprocess(image)[::7, ::7], stored["preprocess/image"], atol=1e-5
    )
