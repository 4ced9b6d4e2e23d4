import numpy as np
import pytest
from scenes import BAD_VALUE, random_boxes, ssd300_grid

from tf_anchors import decode_boxes, detect, encode_boxes, reference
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


def test_equals_greedy_nms_in_every_mode(in_mode):
    run = in_mode(lambda *x: detect(*x, max_detections=60))
    for kind in KINDS:
        arrays = *heads(kind), ANCHORS
        assert_same(run(*arrays), reference.detect(*arrays, max_detections=60))


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"score_threshold": 0.5, "iou_threshold": 0.1},
        {"score_threshold": 0.0, "iou_threshold": 0.0, "max_detections": 30},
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


def test_an_image_gives_the_same_in_any_batch():
    logits, deltas = heads("piled", batch=3)
    together = detect(logits, deltas, ANCHORS)
    for i in range(3):
        alone = detect(logits[i], deltas[i], ANCHORS)
        assert_same(alone, type(together)(*(field[i] for field in together)))


def test_thresholds_are_strict_with_fewer_anchors_than_detections(in_mode):
    anchors = np.float32([[0, 0, 1, 1], [0, 0, 1, 0.5], [0, 0, 1, 0.75], [2, 2, 3, 3]])
    logits = np.float32([[[3], [2], [1], [0]]])
    options = {"score_threshold": 0.5, "iou_threshold": 0.5, "activation": "sigmoid"}
    found = in_mode(lambda *x: detect(*x, **options))(logits, np.zeros((1, 4, 4)), anchors)
    assert found.count.tolist() == [2] and found.boxes.shape == (1, 200, 4)
    assert found.boxes[0, :3].tolist() == [[0, 0, 1, 1], [0, 0, 1, 0.5], [0, 0, 0, 0]]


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


def test_heads_that_do_not_fit_are_named(in_mode):
    with pytest.raises(BAD_VALUE, match="do not fit.*8732.*8731"):
        in_mode(detect)(*heads("random"), ANCHORS[1:])


@pytest.mark.parametrize(
    "options",
    [{"score_threshold": 50}, {"iou_threshold": -1}, {"max_detections": 0}, {"activation": "relu"}],
    ids=str,
)
def test_bad_options_are_named(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        detect(*heads("random"), ANCHORS, **options)


def test_an_empty_batch_gives_no_rows():
    found = detect(*heads("random", batch=0), ANCHORS, max_detections=7)
    assert found.boxes.shape == (0, 7, 4) and found.count.shape == (0,)


def test_no_anchors_give_no_detections():
    found = detect(np.zeros((2, 0, 3)), np.zeros((2, 0, 4)), np.zeros((0, 4)))
    assert found.count.numpy().tolist() == [0, 0] and not found.boxes.numpy().any()


@pytest.mark.parametrize("sampled", [-6, 6], ids=["the worst", "the best"])
def test_the_result_is_exact_when_the_sampled_anchors_mislead(sampled):
    logits, deltas = heads("random")
    logits[0, :: candidates._EVERY, 1:] += sampled
    assert_same(detect(logits, deltas, ANCHORS), reference.detect(logits, deltas, ANCHORS))
