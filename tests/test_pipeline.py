import numpy as np
import pytest
import tensorflow as tf
from scenes import tiny_net

from tf_anchors import Dataset, Pipeline, augment, decode_boxes

GRID = tiny_net().anchor_grid()


def test_boxes_follow_their_pixels():
    image = np.zeros((120, 160, 3), np.uint8)
    image[30:78, 16:96] = 255
    sizes, dropped = [], 0
    for seed in range(60):
        picture, boxes, _ = augment(image, [[0.25, 0.1, 0.65, 0.6]], [1], (0, seed), (90, 100))
        assert np.min(picture) >= 0 and np.max(picture) <= 255
        grey = np.mean(picture, axis=-1)
        rows, columns = np.nonzero(grey > grey.max() - 3)
        seen = np.array([rows.min(), columns.min(), rows.max() + 1, columns.max() + 1])
        dropped += not len(boxes)
        np.testing.assert_allclose(boxes[0] * [90, 100, 90, 100], seen, atol=1.6)
        sizes.append(float(boxes[0, 2] - boxes[0, 0]))
    assert min(sizes) < 0.2 and max(sizes) > 0.6 and not dropped


@pytest.mark.parametrize("half_pixel_centres", [True, False])
@pytest.mark.parametrize("shape", [(20, 25), (50, 70)])
def test_without_reframing_it_resizes_as_the_net_does(half_pixel_centres, shape):
    image = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    net = tiny_net(
        img_shape=shape, preprocessing="imagenet" if half_pixel_centres else "ssd_tensorflow"
    )
    expected = net.preprocessing.resize(image[None], shape)[0]
    options = {"reframe": False, "half_pixel_centres": half_pixel_centres}
    pictures = [augment(image, [], [], (0, seed), shape, **options)[0] for seed in range(150)]
    # One seed in 32 changes no colour and does not flip.
    errors = [np.abs(x - expected).max() for x in pictures]
    assert min(errors) < 0.1 and np.median(errors) > 10


def batches(data, *arguments, seed=0, **options):
    return list(Pipeline(data, GRID, 4, seed).batches(*arguments, **options).as_numpy_iterator())


def test_a_run_is_seeded_and_can_start_at_any_step(shapes):
    data = Dataset(shapes.records[:10], shapes.class_names)
    whole, rest, other = batches(data, 2), batches(data, 2, start=4), batches(data, 1, seed=1)
    assert len(whole) == 6 and not np.array_equal(whole[0][0], other[0][0])
    assert not np.array_equal(whole[0][0], whole[3][0])
    for a, b in zip(*map(tf.nest.flatten, (whole[4:], rest)), strict=True):
        np.testing.assert_array_equal(a, b)


def test_each_image_comes_once_and_filler_and_crowds_are_ignored(shapes):
    records = [
        x._replace(labels=np.full_like(x.labels, k)) for k, x in enumerate(shapes.records, 1)
    ]
    crowd = records[5]._replace(boxes=np.float32([[0.1, 0.2, 0.5, 0.5]]), labels=np.int32([6]))
    data = Dataset([*records[:5], crowd._replace(crowd=np.array([True]))], list("abcdef"))
    targets = [batch[1] for batch in batches(data, reframe_until=0)]
    labels, deltas = (np.concatenate(field) for field in zip(*targets, strict=True))
    assert sorted(labels.max(axis=1)) == [-1, -1, 0, 1, 2, 3, 4, 5]
    assert labels[labels.max(axis=1) == 0].min() == -1
    first = labels.max(axis=1).tolist().index(1)
    heights = np.diff(decode_boxes(deltas[first], GRID).numpy()[labels[first] > 0][:, ::2]).ravel()
    assert set(heights.round(3)) == set(np.diff(records[0].boxes[:, ::2]).ravel().round(3))
