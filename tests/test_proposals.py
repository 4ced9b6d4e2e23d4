import numpy as np
import pytest
from test_detection import assert_same

from tf_anchors import AnchorGrid, AnchorLevel, faster_rcnn_level, propose, reference

SHAPES = [(9, 14)], (140, 220)
GRID = AnchorGrid([faster_rcnn_level(scales=(1, 3, 6))], *SHAPES)
ORACLE_GRID = reference.AnchorGrid([reference.faster_rcnn_level(scales=(1, 3, 6))], *SHAPES)


def heads(seed, columns=1, spread=1.0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, spread, (2, 9 * 14 * 9, columns))
    return np.float32(logits), np.float32(rng.normal(0, 0.3, (2, 9 * 14 * 9, 4)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "columns"),
    [("eager", 1), ("eager", 2), ("function", 2), ("xla", 1), ("dataset", 1), ("saved_model", 2)],
)
def test_equals_the_oracle_in_every_mode(in_mode, columns):
    # With one column the cut before suppression leaves fewer than K. With two it does not.
    options = {"pre_nms": 250 * columns, "post_nms": 80 // columns, "iou_threshold": 0.2}
    run = in_mode(lambda *x: propose(*x, GRID, **options))
    broken = heads(2, columns)
    broken[0][:, ::7], broken[1][:, ::5] = np.nan, np.nan
    for arrays in (heads(0, columns), heads(1, columns, spread=0), broken):
        expected = reference.propose(*arrays, ORACLE_GRID, **options)
        assert_same(run(*arrays), expected)
        assert columns == 2 or expected.count.max() < 80


@pytest.mark.slow
@pytest.mark.parametrize("portable", [False, True])
def test_equals_torchvision(shared, portable):
    expected = np.load(shared / "peer_outputs" / "proposals.npz")
    rng = np.random.RandomState(3)
    logits, deltas = rng.standard_normal((17100, 1)), rng.standard_normal((17100, 4)) * 0.5
    grid = AnchorGrid([faster_rcnn_level()], [(38, 50)], (600, 800))
    found = propose(np.float32(logits), np.float32(deltas), grid, portable=portable)
    np.testing.assert_allclose(found.scores, expected["scores"], atol=1e-6)
    np.testing.assert_allclose(found.boxes, expected["boxes"], atol=1e-5)


@pytest.mark.slow
def test_clipping_comes_first_and_sides_are_measured_in_pixels():
    sizes = [(30, 70), (300, 700), (16, 70), (15, 70), (30, 15)]
    grid = AnchorGrid([AnchorLevel(sizes, None)], [(1, 1)], (30, 70))
    found = propose([[5], [4], [3], [2], [1]], np.zeros((5, 4)), grid, iou_threshold=0.99)
    # Once clipped, the second box is the first. The last two are too thin.
    expected = [[0, 0, 30, 70], [7, 0, 23, 70]]
    np.testing.assert_allclose(found.boxes[: found.count] * [30, 70, 30, 70], expected, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"pre_nms": 0}, {"post_nms": 10**9}, {"iou_threshold": 70}, {"min_size": -1}],
    ids=str,
)
def test_bad_options_are_named(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        propose(*heads(0), GRID, **options)


def test_bad_inputs_are_named():
    logits, deltas = heads(0)
    with pytest.raises(ValueError, match="1 column, or 2.*not 3"):
        propose(*heads(0, columns=3), GRID)
    with pytest.raises(ValueError, match="do not fit"):
        propose(logits[:, 1:], deltas[:, 1:], GRID)
    with pytest.raises(ValueError, match="must be an AnchorGrid"):
        propose(logits, deltas, GRID.boxes)
