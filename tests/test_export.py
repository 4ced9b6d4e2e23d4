import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from layouts import encoded, put
from scenes import tiny_net
from test_limits import png_that_claims

from tf_anchors import evaluate, export, load_detector, load_image
from tf_anchors.data.encoded import decode_upright
from tf_anchors.serving.export import check
from tf_anchors.serving.runners import as_runner


@pytest.fixture(scope="module")
def saved(trained, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "saved"
    assert export(trained[0], path) > 0
    return path


@pytest.fixture(scope="module")
def images(shapes):
    return np.stack([x.load() for x in shapes.records[:3]]).repeat(2, axis=1)


def assert_same(outputs, expected):
    np.testing.assert_array_equal(outputs["count"], expected.count)
    np.testing.assert_allclose(outputs["scores"], expected.scores, atol=1e-4)
    np.testing.assert_allclose(outputs["boxes"][:, :8], expected.boxes[:, :8], atol=1e-4)
    np.testing.assert_array_equal(outputs["labels"][:, :8], expected.labels[:, :8])


def test_a_saved_model_serves_pixels_and_bytes(trained, saved, images):
    signatures, expected = tf.saved_model.load(saved).signatures, trained[0].detect(images)
    outputs = signatures["serving_default"](images=images)
    assert_same(outputs, expected)
    assert outputs["class_names"][1, 0] == trained[0].class_names[expected.labels[1, 0] - 1]
    files = [encoded(images[0]), encoded(np.rot90(images[1]), orientation=6), encoded(images[2])]
    assert_same(signatures["serving_bytes"](image_bytes=tf.constant(files)), expected)


def test_a_saved_model_needs_none_of_this_project(trained, saved, images, tmp_path):
    np.save(tmp_path / "images.npy", images)
    script = (
        "import sys; sys.modules.update(tf_anchors=None, ssd_vgg_300=None)\n"
        "import numpy as np, tensorflow as tf\n"
        f"model = tf.saved_model.load({str(saved)!r})\n"
        "outputs = model.signatures['serving_default'](images=np.load('images.npy'))\n"
        "print(outputs['scores'].numpy().tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    np.testing.assert_allclose(json.loads(printed), trained[0].detect(images).scores, atol=1e-4)
    assert b"PyFunc" not in (saved / "saved_model.pb").read_bytes()


def test_a_saved_model_can_run_at_each_images_own_size(trained, images, tmp_path):
    export(trained[0], tmp_path / "own", resize=False)
    serve = load_detector(tmp_path / "own").run
    for batch in (images, images[:1, :50]):
        assert_same(serve(batch), trained[0].detect(batch, resize=False))


@pytest.mark.parametrize(("name", "batch"), [("model.tflite", 1), ("model.onnx", 3)])
def test_other_runtimes_give_the_same_detections(trained, images, tmp_path, name, batch):
    export(trained[0], tmp_path / name)
    detector = load_detector(tmp_path / name)
    assert detector.class_names == trained[0].class_names
    assert b"Flex" not in (tmp_path / name).read_bytes()
    for some in (images[:batch], images[1:2, :70, :50], images[:1] * 0):
        outputs, expected = detector.run(some), trained[0].detect(some)
        np.testing.assert_allclose(outputs["scores"], expected.scores, atol=1e-4)
    assert_same(detector.run(images[:batch]), trained[0].detect(images[:batch]))


def test_int8_has_8_bit_convolutions_but_fine_scores_and_is_nearly_as_good(
    trained, shapes, tmp_path
):
    path, net = tmp_path / "int8.tflite", trained[0]
    export(net, path, int8=True, images=[x.load() for x in shapes.records[:30]])
    tensors = Interpreter(str(path)).get_tensor_details()
    assert sum(x["dtype"] == np.int8 and x["shape"][1:3].tolist() == [3, 3] for x in tensors) == 17
    steps = load_detector(path)(shapes.records[0].load()).scores * 256
    assert abs(steps - steps.round()).mean() > 0.1
    assert evaluate(path, shapes).ap50 > evaluate(net, shapes).ap50 - 0.03


@pytest.mark.parametrize("fault", ["weights", "boxes", "labels"])
def test_the_check_notices_a_model_that_differs(trained, images, fault):
    source = as_runner(trained[0])
    spoil = {"boxes": lambda x: x[..., ::-1], "labels": lambda x: x % 3 + 1}

    def spoiled(batch):
        outputs = source.run(batch)
        return outputs | {fault: spoil[fault](outputs[fault])}

    other = as_runner(tiny_net()) if fault == "weights" else type(source)(spoiled, [])
    with pytest.raises(ValueError, match="agrees with the source on only"):
        check(source, other, images, 0.01, 1e-3)


def test_nothing_is_overwritten_unasked_or_by_a_failed_export(trained, tmp_path, monkeypatch):
    notes, old = (
        put(tmp_path / "mine/notes.txt", "mine"),
        put(tmp_path / "old/saved_model.pb", "old"),
    )
    with pytest.raises(FileExistsError, match="--overwrite"):
        export(trained[0], old.parent)
    with pytest.raises(FileExistsError, match="other files"):
        export(trained[0], notes.parent, overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="agrees"):
        patch.setattr("tf_anchors.serving.export.load_detector", lambda _: as_runner(tiny_net()))
        export(trained[0], old.parent, overwrite=True)
    assert old.read_text() == "old" and sorted(tmp_path.iterdir()) == [notes.parent, old.parent]
    export(trained[0], old.parent, overwrite=True)
    assert load_detector(old.parent).class_names == trained[0].class_names


def test_a_saved_model_that_could_touch_files_is_not_loaded(tmp_path):
    module = tf.Module()
    read = tf.function(lambda: tf.io.read_file(str(tmp_path / "private")))
    module.run = tf.function(lambda: read(), input_signature=[])
    tf.saved_model.save(module, tmp_path / "model")
    with pytest.raises(ValueError, match="reach outside the model: ReadFile"):
        load_detector(tmp_path / "model")


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_bytes_decode_as_files_do_at_every_orientation(images, tmp_path, format):
    decode = tf.function(decode_upright)
    for orientation in range(9):
        data = encoded(images[0], format, orientation)
        expected = load_image(put(tmp_path / "image", data))
        np.testing.assert_allclose(decode(tf.constant(data)), expected.astype(int), atol=2)


@pytest.mark.parametrize(
    ("data", "message"),
    [(png_that_claims(20_000, 30_000), "20000 30000.*pixels"), (b"", "neither JPEG nor PNG")],
    ids=["huge", "empty"],
)
def test_bad_bytes_are_refused_before_decoding(saved, data, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tf.saved_model.load(saved).signatures["serving_bytes"](image_bytes=tf.constant([data]))
