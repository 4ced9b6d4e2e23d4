import functools

import numpy as np
import pytest
import tensorflow as tf
from scenes import BAD_VALUE, MAPS, random_boxes, ssd300_grid

from tf_anchors import (
    AnchorGrid,
    AnchorLevel,
    decode_boxes,
    decode_heads,
    detect,
    encode_boxes,
    reference,
)
from tf_anchors.ops import candidates

ANCHORS = ssd300_grid().boxes.numpy()


def assert_same(found, expected):
    np.testing.assert_array_equal(found.count, expected.count)
    np.testing.assert_array_equal(found.labels, expected.labels)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-6)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-5)


def heads(kind, batch=2, classes=4, seed=0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 1.5, (batch, len(ANCHORS), classes))
    deltas = rng.normal(0, 0.7, (batch, len(ANCHORS), 4))
    if kind == "untrained":
        logits *= 0.1
    elif kind == "tied":
        logits, deltas = logits * 0, deltas * 0
    elif kind == "nothing":
        logits[..., 0] += 40
    else:
        logits[..., 0] += 9 if kind == "sparse" else 5
    if kind in ("crowded", "piled"):
        rows = rng.choice(len(ANCHORS), 3000, replace=False)
        objects = random_boxes(rng, 12 if kind == "crowded" else 1, smallest=0.2)
        boxes = objects[rows % len(objects)] + rng.normal(0, 0.01, (3000, 4))
        deltas[0, rows] = encode_boxes(boxes, ANCHORS[rows])
        logits[0, rows, 1] += 6
    if kind == "broken":
        logits[rng.random(logits.shape) < 0.02] = np.nan
        for value in (np.nan, np.inf, 1e30):
            deltas[rng.random(deltas.shape) < 0.02] = value
    return np.float32(logits), np.float32(deltas)


KINDS = ["random", "sparse", "untrained", "tied", "crowded", "piled", "nothing", "broken"]


@functools.cache
def expected_of(kind):
    return reference.detect(*heads(kind), ANCHORS, max_detections=60)


@pytest.fixture(params=[False, True], ids=["kernel", "tiles"])
def portable(request):
    return request.param


@pytest.mark.slow
def test_equals_greedy_nms_in_every_mode(in_mode, mode):
    run = in_mode(lambda *x: detect(*x, max_detections=60))
    for kind in ["piled"] if mode == "dataset" else KINDS:  # a dataset traces at each call
        assert_same(run(*heads(kind), ANCHORS), expected_of(kind))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"score_threshold": 0.5, "iou_threshold": 0.1},
        {"score_threshold": 0.0, "iou_threshold": 0.0, "max_detections": 60},
        {"activation": "sigmoid", "iou_threshold": 0.7, "max_detections": 50},
        {"class_agnostic": True, "max_detections": 50},
    ],
    ids=str,
)
def test_options_equal_greedy_nms(options, portable):
    for kind in ["random", "sparse", "piled", "broken"]:
        logits, deltas = heads(kind, batch=1, seed=1)
        if "activation" in options:
            logits = logits[..., 1:] - 9
        expected = reference.detect(logits, deltas, ANCHORS, **options)
        assert_same(detect(logits, deltas, ANCHORS, portable=portable, **options), expected)


@pytest.mark.slow
def test_ties_go_by_anchor_and_then_class_across_many_tiles(portable):
    rng = np.random.default_rng(0)
    options = {"activation": "sigmoid", "iou_threshold": 0.21, "max_detections": 12}
    for count, classes in rng.integers(1, [150, 60], (30, 2)):
        # Few distinct scores and boxes, so that most candidates tie and most are suppressed.
        logits = np.float32(
            rng.choice([-9, -1, 0, 30], (2, count, classes), p=[0.5, 0.3, 0.19, 0.01])
        )
        logits[..., rng.integers(1, 8) :] -= rng.choice([0, 40])
        anchors = random_boxes(rng, 5, smallest=0.3)[rng.integers(0, 5, count)]
        arrays = logits, np.zeros((2, count, 4), np.float32), anchors
        expected = reference.detect(*arrays, **options)
        assert_same(detect(*arrays, portable=portable, **options), expected)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_equal_logits_tie_wherever_they_lie(activation):
    rng = np.random.default_rng(0)
    for count in range(1001, 1017):
        left = np.arange(count, dtype=np.float32)[:, None] / count
        anchors = left * [0, 1, 0, 1] + [0, 0, 1, 1 / count]  # side by side
        logits, deltas = np.tile(rng.normal(size=3), (count, 1)), np.zeros((count, 4))
        found = detect(logits, deltas, anchors, activation=activation, max_detections=5)
        np.testing.assert_allclose(found.boxes, anchors[:5], atol=1e-6)


@pytest.mark.slow
def test_a_large_graph_of_fixed_shape_gives_the_same():
    run = tf.function(lambda *x: detect(*x, max_detections=20))
    for kind in ("broken", "piled", "tied", "nothing"):  # a pile takes a second attempt
        arrays = *heads(kind, batch=3, classes=40), ANCHORS
        assert_same(run(*map(tf.constant, arrays)), reference.detect(*arrays, max_detections=20))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "class_agnostic"),
    [("eager", False), ("eager", True), ("function", False), ("xla", False), ("xla", True)],
)
def test_a_second_stage_has_its_own_anchors_and_a_box_per_class(in_mode, class_agnostic):
    rng = np.random.default_rng(0)
    proposals = random_boxes(rng, 2, 90, smallest=0.2)
    proposals[1, 50:] = 0
    logits = np.float32(rng.normal(0, 2, (2, 90, 5)))
    deltas = np.float32(rng.normal(size=(2, 90, 5, 4)))
    options = {"max_detections": 40, "iou_threshold": 0.2, "class_agnostic": class_agnostic}
    expected = reference.detect(logits, deltas, proposals, **options)
    run = in_mode(lambda *x: detect(*x, **options))
    assert_same(run(logits, deltas, proposals), expected)
    assert_same(run(logits, deltas[:, :, 1:], proposals), expected)
    with pytest.raises(BAD_VALUE, match="3.*boxes per anchor.*4.*classes"):
        run(logits, deltas[:, :, 2:], proposals)


@pytest.mark.slow
def test_each_class_moves_its_own_box():
    deltas = [[[9, 9, 9, 9], [-5, 0, 0, 0], [5, 0, 0, 0]]]
    found = detect([[0, 2, 1]], deltas, [[0, 0.25, 1, 0.75]], max_detections=2)
    np.testing.assert_allclose(found.boxes, [[0, 0, 1, 0.5], [0, 0.5, 1, 1]], atol=1e-6)


@pytest.mark.slow
def test_lists_of_levels_give_the_same_as_flat_heads():
    grid, flat = ssd300_grid(), heads("random")
    ends = np.cumsum(grid.level_counts)[:-1]
    levels = [
        [
            x.reshape(2, *shape, -1, 4)
            for x, shape in zip(np.split(head, ends, 1), MAPS, strict=True)
        ]
        for head in flat
    ]
    layers = [
        (y[..., None], x[..., None], *np.divide(level.sizes, 300).T)
        for (y, x), level in zip(grid.centres, grid.levels, strict=True)
    ]
    for anchors in (grid, layers):
        assert_same(detect(*levels, anchors, max_detections=60), expected_of("random"))
    with pytest.raises(ValueError, match=r"A level is \(2, 38, 38, 16\)"):
        detect([levels[0][0].reshape(2, 38, 38, 16)], levels[1], grid)


@pytest.mark.slow
def test_a_box_with_no_area_in_the_image_is_dropped_and_suppresses_nothing(portable):
    outside, across, line = [0, 1, 1, 2], [0, 0.9, 1, 2], [0.5, 0, 0.5, 1]
    arrays = [[[0, 3], [0, 2], [0, 1]]], np.zeros((1, 3, 4)), [outside, line, across]
    found = detect(*arrays, portable=portable)
    assert found.count == 1
    np.testing.assert_allclose(found.boxes[0, 0], [0, 0.9, 1, 1], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
def test_anchors_in_pixels_are_named_or_under_xla_give_nan(in_mode, mode):
    arrays = *heads("sparse"), ANCHORS * 300
    if mode == "xla":
        assert np.isnan(in_mode(detect)(*arrays).scores).all()
    else:
        with pytest.raises(BAD_VALUE, match="anchors.*pixels"):
            in_mode(detect)(*arrays)


@pytest.mark.parametrize("as_given", [np.asarray, tf.constant])
def test_constant_anchors_in_pixels_are_named_even_under_xla(as_given):
    anchors = as_given(ANCHORS * 300)
    with pytest.raises(ValueError, match="anchors.*pixels"):
        tf.function(lambda *x: detect(*x, anchors), jit_compile=True)(*heads("sparse"))


@pytest.mark.slow
def test_a_plain_trace_that_is_reused_under_xla_says_what_to_do():
    plain, arrays = tf.function(detect), [*map(tf.constant, heads("sparse")), tf.constant(ANCHORS)]
    plain(*arrays)
    with pytest.raises(tf.errors.InvalidArgumentError, match="first_traced_outside_XLA"):
        tf.function(lambda *x: plain(*x), jit_compile=True)(*arrays)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_decoded_heads_hold_every_box_and_score(activation):
    grid = AnchorGrid([AnchorLevel([(8, 16)], stride=8)], [(1, 2)], (8, 16))
    logits = np.log([[[1, 3], [4, 4]]])
    boxes, scores = decode_heads(
        logits, [[[0, 0, 0, 0], [5, 0, 0, 0]]], grid, activation=activation
    )
    np.testing.assert_allclose(boxes, [[[0, -0.25, 1, 0.75], [0, 0.75, 1, 1.75]]], atol=1e-6)
    expected = [[0.75], [0.5]] if activation == "softmax" else [[0.5, 0.75], [0.8, 0.8]]
    np.testing.assert_allclose(scores[0], expected, atol=1e-6)
    twin = reference.decode_heads(logits, np.zeros((2, 4)), grid, activation=activation)
    np.testing.assert_allclose(twin[1], scores, atol=1e-6)


@pytest.mark.slow
def test_an_image_gives_the_same_in_any_batch():
    logits, deltas = heads("piled", batch=3)
    together = detect(logits, deltas, ANCHORS)
    for i in range(3):
        alone = detect(logits[i], deltas[i], ANCHORS)
        assert_same(alone, type(together)(*(field[i] for field in together)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_thresholds_are_strict_with_fewer_anchors_than_detections(in_mode):
    anchors = np.float32([[0, 0, 1, 1], [0, 0, 1, 0.5], [0, 0, 1, 0.75], [2, 2, 3, 3]])
    logits = np.float32([[[3], [2], [1], [0]]])
    options = {"score_threshold": 0.5, "iou_threshold": 0.5, "activation": "sigmoid"}
    found = in_mode(lambda *x: detect(*x, **options))(logits, np.zeros((1, 4, 4)), anchors)
    assert found.count.tolist() == [2] and found.boxes.shape == (1, 200, 4)
    assert found.boxes[0, :3].tolist() == [[0, 0, 1, 1], [0, 0, 1, 0.5], [0, 0, 0, 0]]


@pytest.mark.slow
def test_reproduces_a_trained_model(shared):
    model = np.load(shared / "ssdlite_raw_heads" / "heads.npz")
    deltas = model["raw_box_encodings"][..., [1, 0, 3, 2]]
    decoded = decode_boxes(deltas, model["anchors"])
    np.testing.assert_allclose(decoded, model["decoded_boxes"].reshape(decoded.shape), atol=1e-5)
    options = {"score_threshold": 1e-8, "iou_threshold": 0.6, "max_detections": 100}
    logits = model["class_logits"][..., 1:]
    found = detect(logits, deltas, model["anchors"], activation="sigmoid", **options)
    np.testing.assert_allclose(found.scores, model["detection_scores"], atol=1e-6)
    np.testing.assert_allclose(found.boxes, model["detection_boxes"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
def test_heads_that_do_not_fit_are_named(in_mode):
    with pytest.raises(BAD_VALUE, match="do not fit.*8732.*8731"):
        in_mode(detect)(*heads("random"), ANCHORS[1:])


@pytest.mark.parametrize(
    "options",
    [
        {"score_threshold": 50},
        {"iou_threshold": -1},
        {"max_detections": 0},
        {"max_detections": 10**9},
        {"activation": "relu"},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        detect(*heads("random"), ANCHORS, **options)


@pytest.mark.slow
def test_an_empty_batch_gives_no_rows():
    found = detect(*heads("random", batch=0), ANCHORS, max_detections=7)
    assert found.boxes.shape == (0, 7, 4) and found.count.shape == (0,)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_no_anchors_give_no_detections(in_mode):
    found = in_mode(detect)(np.zeros((2, 0, 3)), np.zeros((2, 0, 4)), np.zeros((0, 4)))
    assert found.count.tolist() == [0, 0] and not found.boxes.any()


@pytest.mark.slow
@pytest.mark.parametrize("sampled", [-6, 6], ids=["the worst", "the best"])
def test_the_result_is_exact_when_the_sampled_anchors_mislead(sampled):
    logits, deltas = heads("random")
    logits[0, :: candidates._EVERY, 1:] += sampled
    assert_same(detect(logits, deltas, ANCHORS), reference.detect(logits, deltas, ANCHORS))
