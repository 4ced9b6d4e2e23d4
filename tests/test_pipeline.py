import numpy as np
import pytest
import tensorflow as tf
from scenes import tiny_net

from tf_anchors import Dataset, Pipeline, Record, augment


@pytest.mark.parametrize(("style", "smallest"), [("ssd", 0.2), ("jitter", 0.3)])
def test_boxes_follow_their_pixels(style, smallest):
    image = np.zeros((120, 160, 3), np.uint8)
    image[30:78, 16:96] = 255
    sizes, dropped = [], 0
    for seed in range(60):
        objects = [[0.25, 0.1, 0.65, 0.6]], [1]
        picture, boxes, _ = augment(image, *objects, (0, seed), (90, 100), style=style)
        assert np.min(picture) >= 0 and np.max(picture) <= 255
        grey = np.mean(picture, axis=-1)
        rows, columns = np.nonzero(grey > grey.max() - 3)
        seen = np.array([rows.min(), columns.min(), rows.max() + 1, columns.max() + 1])
        dropped += not len(boxes)
        np.testing.assert_allclose(boxes[0] * [90, 100, 90, 100], seen, atol=1.6)
        sizes.append(float(boxes[0, 2] - boxes[0, 0]))
    assert min(sizes) < smallest and max(sizes) > 0.55 and not dropped


@pytest.mark.parametrize("half_pixel_centres", [True, False])
@pytest.mark.parametrize("shape", [(20, 25), (50, 70)])
def test_without_zoom_and_crop_it_resizes_as_the_net_does(half_pixel_centres, shape):
    image = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    net = tiny_net(
        img_shape=shape, preprocessing="imagenet" if half_pixel_centres else "ssd_tensorflow"
    )
    expected = net.preprocessing.resize(image[None], shape)[0]
    options = {"zoom_and_crop": False, "half_pixel_centres": half_pixel_centres}
    pictures = [augment(image, [], [], (0, seed), shape, **options)[0] for seed in range(150)]
    # One seed in 32 changes no colour and does not flip.
    errors = [np.abs(x - expected).max() for x in pictures]
    assert min(errors) < 0.1 and np.median(errors) > 10


def batches(data, *arguments, seed=0, augmentation="jitter", **options):
    pipeline = Pipeline(data, (64, 80), 4, seed, augmentation)
    return list(pipeline.batches(*arguments, **options).as_numpy_iterator())


@pytest.mark.slow
def test_a_run_is_seeded_and_can_start_at_any_step(shapes):
    data, mosaic = Dataset(shapes.records[:10], shapes.class_names), {"augmentation": "mosaic"}
    whole, rest = batches(data, 2, **mosaic), batches(data, 2, start=4, **mosaic)
    assert len(whole) == 6 and not np.array_equal(whole[0][0], batches(data, 1, seed=1)[0][0])
    assert not np.array_equal(whole[0][0], whole[3][0])
    for a, b in zip(*map(tf.nest.flatten, (whole[4:], rest)), strict=True):
        np.testing.assert_array_equal(a, b)


def test_each_image_comes_once_and_filler_and_crowds_are_marked(shapes):
    records = [
        x._replace(labels=np.full_like(x.labels, k)) for k, x in enumerate(shapes.records, 1)
    ]
    crowd = records[5]._replace(crowd=np.ones_like(records[5].crowd))
    found = batches(Dataset([*records[:5], crowd], list("abcdef")), plain_epochs=1)
    labels = [label for _, (_, labels), present in found for label in labels[present, 0]]
    assert sorted(labels) == [-1, 1, 2, 3, 4, 5]
    assert [present.sum() for *_, present in found] == [4, 2]


@pytest.mark.slow
def test_a_mosaics_boxes_cover_its_objects_in_photos_of_any_size():
    box, flags = np.float32([[0.25, 0.1, 0.65, 0.6]]), np.array([False])
    records = []
    for k, (height, width) in enumerate([(40, 50), (120, 160), (1000, 700)]):
        image = np.zeros((height, width, 3), np.uint8)
        image[height // 4 : height * 13 // 20, width // 10 : width * 6 // 10] = 255
        records.append(Record(str(k), image, None, box, np.int32([1]), flags, flags))
    speck = Record(
        "speck", np.zeros((1, 1, 3), np.uint8), None, box[:0], np.int32([]), flags[:0], flags[:0]
    )
    most = 0
    for images, (boxes, _), _ in batches(
        Dataset([*records, speck], ["a"]), 8, augmentation="mosaic"
    ):
        for image, own in zip(images, boxes, strict=True):
            own = own[own[:, 2] > 0] * [64, 80, 64, 80]
            most = max(most, len(own))
            for top, left, bottom, right in own.round().astype(int):
                assert image[top + 1 : bottom - 1, left + 1 : right - 1].min(
                    initial=255
                ) == pytest.approx(image.max(), abs=8)
    assert most >= 3
