import json
import resource
import signal
import subprocess
import sys

import cv2
import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools.flatbuffer_utils import opcode_to_name, read_model
from layouts import encoded, put
from test_limits import png_that_claims

from tf_anchors import evaluate, export, load_detector, load_image
from tf_anchors.data.encoded import decode_upright
from tf_anchors.models.detector import Detector
from tf_anchors.serving.graphs import run_candidates
from tf_anchors.serving.onnx import write_onnx

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def own_net():
    """A user's backbone: a nested model, BatchNorm, depthwise layers, a residual sum and a gate."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    stem = [layers.Conv2D(8, 5, 4, "same"), layers.BatchNormalization(), layers.ReLU(6)]
    pixels = keras.Input((None, None, 3))
    x = keras.Sequential([keras.Input((None, None, 3)), layers.Rescaling(1 / 60), *stem])(pixels)
    y = layers.BatchNormalization()(layers.DepthwiseConv2D(3, padding="same")(x))
    fine = layers.Add()([x, layers.Conv2D(8, 1)(layers.Activation("hard_swish")(y))])
    pooled = layers.GlobalAveragePooling2D(keepdims=True)(fine)
    gated = fine * layers.Conv2D(8, 1, activation="sigmoid")(pooled)
    both = layers.Concatenate()([layers.MaxPooling2D()(gated), layers.AveragePooling2D(2)(fine)])
    coarse = layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2)(both)
    fine = fine + layers.Conv2DTranspose(8, 2, 2, use_bias=False)(coarse)
    net = Detector(keras.Model(pixels, [fine, coarse]), ["a", "b"], (48, 64), preprocessing="caffe")
    rng = np.random.default_rng(0)
    for weight in net.weights:  # so that BatchNorm does something, and scores differ
        if weight.name in ("gamma", "moving_variance"):
            weight.assign(rng.uniform(0.5, 2, weight.shape))
        elif weight.name == "kernel":
            weight.assign(rng.normal(0, np.prod(weight.shape[:3]) ** -0.5, weight.shape))
        elif weight.name != "bias":
            weight.assign(rng.normal(0, 0.1, weight.shape))
    return net


def litert_ops(path):
    """Each op of the main graph, with the types of its inputs."""
    model = read_model(str(path))
    graph = model.subgraphs[0]
    return [
        (opcode_to_name(model, op.opcodeIndex), [graph.tensors[x].type for x in op.inputs])
        for op in graph.operators
    ]


def assert_every_convolution_is_int8(path):
    types = [inputs for name, inputs in litert_ops(path) if "CONV" in name]
    assert {inputs.count(schema.TensorType.INT8) for inputs in types} == {2}  # input and kernel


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


@pytest.mark.parametrize(("name", "batch"), [("model.TFLITE", 1), ("model.onnx", 3)])
def test_other_runtimes_give_the_same_detections(trained, images, tmp_path, name, batch):
    export(trained[0], tmp_path / name)
    detector = load_detector(tmp_path / name)
    assert detector.class_names == trained[0].class_names
    assert b"Flex" not in (tmp_path / name).read_bytes()
    for some in (images[:batch], images[1:2, :70, :50], images[:1] * 0):
        outputs, expected = detector.run(some), trained[0].detect(some)
        np.testing.assert_allclose(outputs["scores"], expected.scores, atol=1e-4)
    assert_same(detector.run(images[:batch]), trained[0].detect(images[:batch]))
    if batch == 1:  # an app that goes by the stated size
        app = Interpreter(str(tmp_path / name))
        (stated,) = app.get_input_details()
        assert stated["shape"].tolist() == [1, 64, 80, 3]
        assert stated["shape_signature"].tolist() == [1, -1, -1, 3]
        app.allocate_tensors()
        app.set_tensor(stated["index"], images[:1, ::2])
        app.invoke()
        scores = app.get_tensor(app.get_signature_runner().get_output_details()["scores"]["index"])
        np.testing.assert_allclose(scores, trained[0].detect(images[:1, ::2]).scores, atol=1e-4)


def test_int8_has_8_bit_convolutions_but_fine_scores_and_is_nearly_as_good(
    trained, shapes, tmp_path
):
    path, net = tmp_path / "int8.tflite", trained[0]
    export(net, path, int8=True, images=[x.load() for x in shapes.records[:30]])
    assert_every_convolution_is_int8(path)
    steps = load_detector(path)(shapes.records[0].load()).scores * 256
    assert abs(steps - steps.round()).mean() > 0.1
    assert evaluate(path, shapes).ap50 > evaluate(net, shapes).ap50 - 0.03


def test_without_nms_opencv_runs_a_users_own_net(own_net, images, tmp_path):
    path, image = tmp_path / "plain.onnx", images[0, :48, :64].copy()
    export(own_net, path, nms=False)
    kinds = {node.op_type for node in onnx.load(path).graph.node}
    assert not kinds & {"Loop", "If", "Shape", "NonMaxSuppression", "BatchNormalization"}
    model = cv2.dnn.readNetFromONNX(str(path))
    model.setInput(image[None])
    expected = run_candidates(own_net, resize=False)(image)
    for found, wanted in zip(model.forward(["boxes", "scores"]), expected, strict=True):
        np.testing.assert_allclose(found[0], wanted, atol=1e-4)
    found, expected = load_detector(path)(image), own_net.detect(image)
    assert found.count == expected.count > 20
    np.testing.assert_allclose(found.boxes, expected.boxes[: found.count], atol=1e-4)
    larger = load_detector(path)(images[0])  # which is rounded to uint8 as it is resized
    np.testing.assert_allclose(larger.scores[:9], own_net.detect(images[0]).scores[:9], atol=0.01)


def test_onnx_resizes_for_a_users_own_net_and_may_find_nothing(own_net, images, tmp_path):
    best = own_net.detect(images).scores.numpy()[:, 0]
    options = {"score_threshold": float(np.sort(best)[:2].mean()), "max_detections": 1000}
    export(own_net, tmp_path / "a.onnx", **options)
    run, emptiest = load_detector(tmp_path / "a.onnx").run, images[[best.argmin()]]
    assert_same(run(images), own_net.detect(images, **options))
    assert not any(output.any() for output in run(emptiest).values())


def test_without_nms_int8_has_fixed_shapes_and_follows_a_users_own_net(own_net, shapes, tmp_path):
    path, photos = tmp_path / "plain.tflite", [x.load()[:48, :64] for x in shapes.records[:8]]
    export(own_net, path, nms=False, int8=True, images=photos)
    assert_every_convolution_is_int8(path)
    (graph,) = read_model(str(path)).subgraphs  # a loop would be another
    assert all(x.shapeSignature is None and len(x.shape) <= 4 for x in graph.tensors)
    outputs = Interpreter(str(path)).get_signature_runner()(images=photos[0][None])
    for name, expected in zip(
        ("boxes", "scores"), run_candidates(own_net, resize=False)(photos[0]), strict=True
    ):
        assert abs(outputs[name][0] - expected).mean() < 0.05 * expected.std()


def test_int8_keeps_small_channels_beside_huge_ones(shapes, tmp_path):
    keras.utils.set_random_seed(0)
    layers, gains = keras.layers, np.float32([100] + [1] * 7)
    pixels = keras.Input((48, 64, 3))
    steps = layers.Conv2D(8, 8, 8), layers.Conv2D(8, 1), layers.DepthwiseConv2D(1)
    x = steps[0](pixels)
    backbone = keras.Model(pixels, steps[2](layers.Add()([x, steps[1](x)])))
    steps[0].kernel.assign(steps[0].kernel * gains)
    steps[1].kernel.assign(steps[1].kernel * gains / gains[:, None])
    steps[2].kernel.assign(1 / gains[None, None, :, None])
    net, photos = Detector(backbone, ["a"], (48, 64)), [x.load()[:48, :64] for x in shapes.records]
    export(net, tmp_path / "a.tflite", nms=False, int8=True, images=photos[:4])
    found = Interpreter(str(tmp_path / "a.tflite")).get_signature_runner()(images=photos[0][None])
    expected = run_candidates(net, resize=False)(photos[0])[0]
    moves = expected - net.anchor_grid().boxes.numpy()
    assert abs(found["boxes"][0] - expected).mean() < 0.25 * abs(moves).mean()


def test_onnx_with_a_loop_pads_an_image_that_has_nothing(trained, images, tmp_path):
    options = {"class_agnostic": True, "score_threshold": 0.3}
    export(trained[0], tmp_path / "a.onnx", **options)
    batch = np.stack([images[0], images[0] * 0 + 128])
    assert_same(load_detector(tmp_path / "a.onnx").run(batch), trained[0].detect(batch, **options))


def test_a_broken_export_is_not_kept_and_leaves_the_old_file(trained, tmp_path, monkeypatch):
    def without_a_class(net, metadata, path):
        broken = net.copy("float32")
        for weight in broken.weights:
            if weight.name == "bias" and "cls" in weight.path:
                weight.assign_sub(9.0 * (np.arange(weight.shape[0]) % 4 == 2))
        write_onnx(broken, metadata, path)

    old = put(tmp_path / "model.onnx", "old")
    with pytest.raises(FileExistsError, match="--overwrite"):
        export(trained[0], old)
    monkeypatch.setattr("tf_anchors.serving.export.write_onnx", without_a_class)
    with pytest.raises(ValueError, match="does not agree"):
        export(trained[0], old, nms=False, overwrite=True)
    assert old.read_text() == "old" and list(tmp_path.iterdir()) == [old]


@pytest.mark.parametrize("name", ["saved/saved_model.pb", "model.tflite", "model.onnx"])
def test_a_write_that_fails_is_named_and_loses_nothing(trained, tmp_path, name):
    old, out = put(tmp_path / name, "old"), tmp_path / name.split("/")[0]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"Cannot write {out}"):
            export(trained[0], out, nms=False, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert old.read_text() == "old" and list(tmp_path.iterdir()) == [out]


def test_overwrite_replaces_a_saved_model_but_no_folder_with_more_in_it(trained, tmp_path):
    put(tmp_path / "saved_model.pb", "old")
    notes = put(tmp_path / "variables/notes.txt", "mine")
    with pytest.raises(FileExistsError, match="other files.*notes.txt"):
        export(trained[0], tmp_path, overwrite=True)
    notes.unlink()
    with pytest.raises(FileExistsError, match="--overwrite"):
        export(trained[0], tmp_path)
    export(trained[0], tmp_path, nms=False, overwrite=True)
    assert load_detector(tmp_path).class_names == trained[0].class_names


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


@pytest.mark.parametrize("gain", [1, 16, 257])
def test_deep_grey_bytes_are_scaled_as_files_are(images, tmp_path, gain):
    data = encoded(images[0, ..., 0] * np.uint16(gain))
    expected = load_image(put(tmp_path / "image", data))
    np.testing.assert_array_equal(decode_upright(tf.constant(data)), expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [(png_that_claims(20_000, 30_000), "20000 30000.*pixels"), (b"", "neither JPEG nor PNG")],
    ids=["huge", "empty"],
)
def test_bad_bytes_are_refused_before_decoding(saved, data, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tf.saved_model.load(saved).signatures["serving_bytes"](image_bytes=tf.constant([data]))
