import dataclasses
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from scenes import BAD_VALUE, CHAIN, MAPS, RATIOS, STRIDES, random_levels, ssd300_grid

import ssd_vgg_300 as ssd
import tf_anchors as ta
from tf_anchors import AnchorGrid, AnchorLevel, reference
from tf_anchors.models.ssd.geometry import Geometry

SIZES = list(zip(CHAIN, CHAIN[1:], strict=False))


def test_anchors_flatten_as_level_row_column_anchor():
    levels = [AnchorLevel([(2, 4), (6, 2)], (10, 20)), AnchorLevel([(8, 8)], None, offset=0)]
    grid = AnchorGrid(levels, [(2, 2), (1, 2)], (20, 40))
    assert grid.pixel_boxes.numpy().tolist() == [
        *([4, 8, 6, 12], [2, 9, 8, 11], [4, 28, 6, 32], [2, 29, 8, 31]),
        *([14, 8, 16, 12], [12, 9, 18, 11], [14, 28, 16, 32], [12, 29, 18, 31]),
        *([-4, -4, 4, 4], [-4, 16, 4, 24]),
    ]
    assert grid.inside.numpy().tolist() == [True] * 8 + [False] * 2


@pytest.mark.slow
def test_a_grid_with_run_time_shapes_equals_the_oracle(in_mode):
    raw = [([(20, 30), (9, 4)], (8, 6), 0.5), ([(7, 5), (3, 8)], 16, 0), ([(50, 70)], None, 0.5)]

    def build(image):
        size = tf.shape(image)
        grid = AnchorGrid([AnchorLevel(*x) for x in raw], [size // k for k in (8, 16, 30)], size)
        return grid.boxes, grid.pixel_boxes, grid.inside

    build = in_mode(build)
    for size in np.array([(64, 100), (131, 47)]):
        expected = reference.AnchorGrid(raw, [size // k for k in (8, 16, 30)], size)
        boxes, pixel_boxes, inside = build(np.zeros(size))
        np.testing.assert_allclose(boxes, expected.boxes, atol=1e-6)
        np.testing.assert_allclose(pixel_boxes, expected.pixel_boxes, atol=1e-4)
        np.testing.assert_array_equal(inside, expected.inside)


@pytest.mark.parametrize("seed", range(12))
def test_random_grids_equal_the_oracle(seed):
    raw, maps, image = random_levels(np.random.default_rng(seed))
    found = AnchorGrid([AnchorLevel(*level) for level in raw], maps, image)
    expected = reference.AnchorGrid(raw, maps, image)
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-6)
    np.testing.assert_array_equal(found.inside, expected.inside)


def test_static_shapes_fold_to_one_constant():
    graph = tf.function(lambda: ssd300_grid().boxes).get_concrete_function().graph
    assert [op.type for op in graph.get_operations()] == ["Const", "Identity"]
    assert graph.outputs[0].shape == (8732, 4)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ssd_level", ((30, 60), (2, 0.25, 3), 8, 0.3)),
        ("ssd_level", ((30,), (), None)),
        ("faster_rcnn_level", (32, (0.3, 1.5), (2, 5, 7), 8)),
        ("fpn_levels", ((4, 32), 3, 2, (0.3, 2))),
    ],
)
def test_recipes_equal_the_oracle(name, arguments):
    found, expected = getattr(ta, name)(*arguments), getattr(reference, name)(*arguments)
    pairs = zip(found, expected, strict=True) if name == "fpn_levels" else [(found, expected)]
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours.sizes, theirs.sizes)
        assert (ours.stride, ours.offset) == theirs[1:]


@pytest.mark.slow
def test_per_level_anchors_equal_the_oracle(in_mode):
    def build(image):
        size = tf.shape(image)
        maps = [size // 8, size // 50]
        return ssd.ssd_anchors_all_layers(size, maps, SIZES[:2], RATIOS[:2], [8, None])

    found = in_mode(build)(np.zeros((100, 160)))
    maps = [(12, 20), (2, 3)]
    expected = reference.ssd_anchors_all_layers((100, 160), maps, SIZES[:2], RATIOS[:2], [8, None])
    for ours, theirs in zip(*map(tf.nest.flatten, (found, expected)), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("module", [ssd, reference])
def test_size_bounds_go_by_whole_percents(module):
    found = module.ssd_size_bounds_to_values((0.15, 0.9), 6, (300, 300))
    assert np.array(found).tolist() == [[22.5, 45], *map(list, SIZES[1:])]
    found = module.ssd_size_bounds_to_values((0.29, 0.58), 3, (100, 100))
    assert np.array(found).tolist() == [[14.5, 29], [29, 58], [58, 87]]


def test_faster_rcnn_has_its_published_anchors():
    anchors = ta.generate_anchors().numpy()
    assert anchors[[0, -1]].tolist() == [[-84, -40, 99, 55], [-168, -344, 183, 359]]
    np.testing.assert_array_equal(anchors, reference.generate_anchors())
    grid = AnchorGrid([ta.faster_rcnn_level()], [(38, 63)], (600, 1000))
    assert (len(grid.boxes), grid.inside.numpy().sum()) == (21546, 8151)
    assert grid.pixel_boxes[0].numpy().tolist() == [-40, -84, 56, 100]


def test_801_px_at_stride_8_gives_101_cells_8_px_apart():
    boxes = Geometry(ssd.SSD300).grid((801, 300)).pixel_boxes.numpy()[: 101 * 38 * 4 : 38 * 4]
    assert ((boxes[:, 0] + boxes[:, 2]) / 2).tolist() == list(range(4, 808, 8))


@pytest.mark.parametrize(("preset", "size"), [(ssd.SSD300, (320, 640)), (ssd.SSD512, (512, 1024))])
def test_presets_cover_other_sizes_evenly(preset, size):
    grid = Geometry(preset).grid(size)
    assert preset.topology == "ssd512" or len(grid.boxes) == 19220
    for y, x in grid.centres:
        assert (np.mean(y), np.mean(x)) == pytest.approx((0.5, 0.5), abs=1e-5)


def test_the_default_preset_has_the_published_strides():
    levels = map(reference.ssd_level, SIZES, RATIOS, STRIDES)
    expected = reference.AnchorGrid(list(levels), MAPS, (300, 300)).boxes
    np.testing.assert_allclose(Geometry(ssd.SSD300).grid().boxes, expected, atol=1e-6)


def test_feature_shapes_are_static_where_they_can_be():
    @tf.function(input_signature=[tf.TensorSpec([None, 5, None, 4, 2])])
    def width(layer):
        assert ssd.ssd_feat_shapes_from_net([layer], "defaults") == "defaults"
        ((rows, columns, anchors),) = ssd.ssd_feat_shapes_from_net([layer])
        assert (rows, anchors) == (5, 4)
        return columns

    assert width(tf.zeros([1, 5, 7, 4, 2])) == 7
    layer = keras.Input((5, None, 4, 2))
    ((rows, columns, _),) = ssd.ssd_feat_shapes_from_net([layer])
    assert rows == 5 and keras.Model(layer, columns)(tf.zeros([1, 5, 9, 4, 2])) == 9


@pytest.mark.parametrize("depth", [(12,), (2, 6)], ids=["BHWD", "BHWAC"])
def test_a_grid_takes_layer_outputs_and_their_shapes(depth):
    level, array = AnchorLevel([(20, 30), (50, 25)], stride=None), np.zeros((3, 5, 7, *depth))
    expected = reference.AnchorGrid([(level.sizes, None, 0.5)], [array], (80, 120)).boxes
    assert len(expected) == 5 * 7 * 2

    def boxes(layer):
        return AnchorGrid([level], [layer], (80, 120)).boxes

    tensor, symbolic = tf.constant(array), keras.Input(array.shape[1:])
    for layer in (array, tensor, symbolic):
        np.testing.assert_allclose(boxes(layer), expected, atol=1e-6)
        np.testing.assert_allclose(boxes(layer.shape), expected, atol=1e-6)

    @tf.function(input_signature=[tf.TensorSpec([None] * array.ndim, tf.float64)])
    def at_run_time(layer):
        return boxes(layer), boxes(tf.shape(layer))

    np.testing.assert_allclose(at_run_time(tensor), [expected] * 2, atol=1e-6)
    unknown_batch = tf.TensorSpec([None, *array.shape[1:]])
    assert tf.function(boxes).get_concrete_function(unknown_batch).output_shapes == (70, 4)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([np.zeros((1, 5, 7, 3, 4))], "predicts 3 anchors per cell"),
        ([np.zeros((5, 7, 8))], r"not \(5, 7, 8\)"),
        (np.zeros((1, 5, 7, 8)), "a list"),
        ({"P3": np.zeros((1, 5, 7, 8))}, "a list"),
        ([keras.Input((None, 7, 8))], "inside a layer's call"),
        ([(None, None, 7, 8)], "tf.shape"),
    ],
)
def test_a_layer_that_gives_no_grid_is_named(layers, message):
    with pytest.raises(ValueError, match=message):
        AnchorGrid([AnchorLevel([(20, 30), (50, 25)], stride=8)], layers, (40, 56))


def test_a_level_is_immutable_and_survives_json():
    level = AnchorLevel(np.array([[3, 4.5]]), (8, 4), offset=0)
    assert AnchorLevel.from_json(level.to_json()) == level
    with pytest.raises(dataclasses.FrozenInstanceError):
        level.stride = 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AnchorLevel([(3, -4)], 8), "sizes must be positive.*-4"),
        (lambda: AnchorLevel([(3, float("nan"))], 8), "nan"),
        (lambda: AnchorLevel([3, 4], 8), "pairs"),
        (lambda: AnchorLevel([(3, 4)], 0), "stride must be positive.*0"),
        (lambda: ta.ssd_level((30, 60), (2, 0), 8), "ratios must be positive.*0"),
        (lambda: ta.fpn_levels(ratios=(-1,)), "ratios.*-1"),
        (lambda: ta.generate_anchors(scales=(0,)), "scales.*0"),
        (lambda: AnchorGrid(ta.fpn_levels(), [(2, 2)], (9, 9)), "5 levels but 1 feature"),
        (lambda: AnchorGrid(ta.fpn_levels([8]), [(2, 2, 6)], (9, 9)), "6 anchors per cell.*9"),
        (lambda: AnchorGrid(ta.fpn_levels([8]), [(2, 2)], (0, 9)), "img_shape.*0"),
        (lambda: AnchorGrid(ta.fpn_levels([8]), [(2, None)], (9, 9)), "None"),
        (lambda: AnchorGrid(ta.fpn_levels([8]), [(10**5, 10**5)], (9, 9)), "limit is 20,000,000"),
        (lambda: ssd.ssd_anchors_all_layers((9, 9), MAPS, SIZES, RATIOS[1:], STRIDES), "ratios 5"),
        (lambda: ssd.ssd_size_bounds_to_values((0.1, 0.9), 6, (300, 400)), "square.*400"),
    ],
)
def test_bad_values_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_anchor_limit_holds_at_run_time():
    build = tf.function(lambda size: AnchorGrid(ta.fpn_levels([8]), [size], size).boxes)
    with pytest.raises(BAD_VALUE, match="at most 20,000,000"):
        build(tf.constant([100_000, 100_000]))


@pytest.mark.parametrize("name", ["ssd300", "ssd512"])
def test_equals_ssd_tensorflow(shared, name):
    stored, preset = (
        np.load(shared / "ssd_tensorflow_outputs/anchors.npz"),
        getattr(ssd, name.upper()),
    )
    for k, layer in enumerate(ssd.SSDNet(preset._replace(width=0.01)).anchors(preset.img_shape)):
        for part, found in zip("yxhw", layer, strict=True):
            np.testing.assert_allclose(found, stored[f"{name}/{k}/{part}"], atol=1e-6, strict=True)


def test_equals_py_faster_rcnn(shared):
    for case in json.loads((shared / "faster_rcnn_outputs/generate_anchors.json").read_text()):
        found = ta.generate_anchors(case["base_size"], case["ratios"], case["scales"])
        assert found.numpy().tolist() == case["anchors_xyxy"]


def test_equals_caffe(shared):
    checked = 0
    for case in json.loads((shared / "anchors_caffe_priorbox/expected.json").read_text()).values():
        given = {name: np.atleast_1d(value).tolist() for name, value in case["params"].items()}
        ratios = given.get("aspect_ratio", [])
        ratios = [x for r in ratios for x in (r, 1 / r)] if given.get("flip", [1])[0] else ratios
        chains = zip(*(given[key] for key in ("min_size", "max_size") if key in given), strict=True)
        sizes = [size for chain in chains for size in ta.ssd_level(chain, ratios, None).sizes]
        level = AnchorLevel(sizes, given.get("step", [None])[0])
        image = given["img_size"] * 2 if "img_size" in given else case["image_hw"]
        flat = ta.convert_boxes(AnchorGrid([level], [case["feature_hw"]], image), target="xyxy")
        flat = np.clip(flat, 0, 1).ravel() if given.get("clip", [0])[0] else np.ravel(flat)
        for index, value in case["expected_flat"].items():
            assert flat[int(index)] == pytest.approx(value, abs=1e-6)
            checked += 1
    assert checked == 164
