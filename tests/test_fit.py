"""Keras's `fit`, compiled and not."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scenes import own_net, tiny_net

from tf_anchors import Detector, Pipeline

pytestmark = pytest.mark.slow
IMAGES = np.zeros((4, 64, 80, 3), np.uint8)


def batch(count, box=(0.1, 0.2, 0.6, 0.5), label=1):
    return IMAGES, (np.tile(np.float32(box), (4, count, 1)), np.full((4, count), label, np.int32))


@pytest.fixture(scope="module", params=[False, True], ids=["graph", "xla"])
def compiled(request):
    net = own_net()
    net.compile(keras.optimizers.Adam(5e-3), jit_compile=request.param)
    return net


def test_ragged_batches_lower_the_loss(compiled, shapes, tmp_path):
    records = shapes.records[:8]
    boxes = tf.ragged.constant([x.boxes for x in records], ragged_rank=1)
    labels = tf.ragged.constant([x.labels for x in records])
    images = np.stack([x.load() for x in records])
    data = tf.data.Dataset.from_tensor_slices((images, (boxes, labels))).batch(4)
    losses = compiled.fit(data, epochs=20, verbose=0, shuffle=False).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    compiled.save(tmp_path / "fitted.keras")
    loaded = keras.models.load_model(tmp_path / "fitted.keras")
    np.testing.assert_array_equal(loaded(images)[0], compiled(images)[0])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (batch(2, box=(10, 20, 60, 50)), r"10 20 60 50.*pixels"),
        (batch(2, box=(0.6, 0.2, 0.1, 0.5)), r"0.6 0.2 0.1 0.5.*inverted"),
        (batch(2, label=4), r"labelled.*4.*last class is 3"),
    ],
)
def test_a_bad_value_is_named_and_changes_no_weight(compiled, bad, message):
    before = compiled.get_weights()
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        compiled.train_on_batch(*bad)
    assert all(map(np.array_equal, before, compiled.get_weights()))


def test_the_compiled_step_sees_few_object_counts():
    class Counting(Detector):
        def train_step(self, data):
            return {"room": tf.shape(data[1][1])[1]}

    net = Counting(own_net().backbone, ["a"], (64, 80))
    net.compile("sgd", jit_compile=True)
    counts = 0, 1, 7, 16, 17, 40, 64, 65, 200
    rooms = {int(net.train_on_batch(*batch(n), return_dict=True)["room"]) for n in counts}
    assert rooms == {16, 64, 256} and net.jit_compile


def test_ssd_fits_under_xla_on_the_pipelines_batches_and_stops_at_nan(shapes):
    net = tiny_net()
    net.compile(keras.optimizers.Adam(2e-3), jit_compile=True)
    batches = Pipeline(shapes, net.img_shape, 8, augmentation="jitter").batches()
    losses = net.fit(batches, epochs=3, verbose=0, shuffle=False).history["loss"]
    assert losses[-1] < 0.8 * losses[0]
    with pytest.raises(tf.errors.InvalidArgumentError, match="loss is.*nan"):
        net.fit(batches.map(lambda x, *rest: (x * np.nan, *rest)), verbose=0, shuffle=False)
