"""Our whole nets as contenders, and the runtimes in which all exports run."""

import itertools
import tempfile
from functools import partial

import numpy as np
import onnxruntime
import tensorflow as tf
import tf2onnx
from ai_edge_litert.interpreter import Interpreter

import tf_anchors as ta
from benchmarks.cases import photo, threshold_for
from benchmarks.contenders import Contender, as_detections
from benchmarks.inputs import write_photos
from benchmarks.worker import attempt
from tf_anchors.serving.runners import cores
from tf_anchors.training.learner import Learner
from tf_anchors.training.settings import planned

CLASSES = [f"class {k}" for k in range(20)]
FORMATS = {
    "ONNX Runtime": ".onnx",
    "SavedModel": "",
    "LiteRT": ".tflite",
    "LiteRT int8": ".int8.tflite",
}
_STEPS = 16  # in one call, so that the batches which wait in the pipeline count for little


def _spread_heads(net, pixels):
    """Scales the new predictors, so that their outputs vary as a trained net's do."""
    ends = np.cumsum(net.anchor_grid().level_counts)[:-1]
    predictors = net.head.class_predictors, net.head.box_predictors
    for outputs, layers, spread in zip(net(pixels), predictors, (1.5, 0.5), strict=True):
        for level, layer in zip(np.split(outputs[0], ends), layers, strict=True):
            layer.kernel.assign(layer.kernel * spread / level.std())


def export(preset, folder):
    """Writes each format. A format that fails is reported as a contender that cannot run."""
    net, image = ta.Detector.from_preset(preset, CLASSES), photo()
    pixels = net.preprocessing.resize(tf.cast(image[None], tf.float32), net.img_shape)
    _spread_heads(net, pixels)
    _, scores = ta.decode_heads(*net(pixels), net.anchor_grid(), activation=net.activation)
    options = {"images": [image], "score_threshold": threshold_for(scores)}
    outcomes = {
        f"{preset}, {name}": attempt(
            ta.export, net, folder / f"{preset}{suffix}", int8="int8" in name, **options
        )
        for name, suffix in FORMATS.items()
    }
    return {name: x for name, x in outcomes.items() if isinstance(x, str)}


def _session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _run_export(path, image):
    size = sum(x.stat().st_size for x in [path, *path.rglob("*")] if x.is_file()) / 1e6
    if path.stem in ("lite", "ssd300") or path.suffix != ".onnx":
        call = partial(ta.load_detector(path), image)
        return Contender(call, lambda found: {"count": found.count, "megabytes": size})
    call = partial(_session(path).run, None, {"images": image[None]})
    return Contender(call, lambda outputs: {"count": len(outputs[0]), "megabytes": size})


def run_exports(folder):
    files = {f"{x}, ONNX Runtime": f"{x}.onnx" for x in ("lite", "YOLO11n", "SSDLite320")}
    for preset, (name, suffix) in itertools.product(("lite", "ssd300"), FORMATS.items()):
        files[f"{preset}, {name}"] = f"{preset}{suffix}"
    return {name: attempt(_run_export, folder / file, photo()) for name, file in files.items()}


def detect(anchors, logits, deltas, **_):
    heads = {"logits": logits, "deltas": deltas}
    specs = [tf.TensorSpec(x.shape, name=name) for name, x in heads.items()]

    def graph(portable):
        def run(logits, deltas):
            return ta.detect(logits, deltas, anchors, portable=portable)._asdict()

        return tf.function(run, specs)

    def read(found):
        return as_detections(found["boxes"], found["scores"], found["labels"])

    def litert():
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(tf.Module(), folder, graph(portable=True))
            model = tf.lite.TFLiteConverter.from_saved_model(folder).convert()
        interpreter = Interpreter(model_content=model, num_threads=cores())
        return Contender(partial(interpreter.get_signature_runner(), **heads), read)

    def onnx():
        model, _ = tf2onnx.convert.from_function(graph(portable=True), specs, opset=18)
        session = _session(model.SerializeToString())
        names = [output.name for output in session.get_outputs()]
        return Contender(
            partial(session.run, names, heads), lambda x: read(dict(zip(names, x, strict=True)))
        )

    plain = partial(graph(portable=False), tf.constant(logits), tf.constant(deltas))
    runtimes = {"LiteRT": attempt(litert), "ONNX Runtime": attempt(onnx)}
    return {"TensorFlow": Contender(plain, read), **runtimes}


def _learner(net, **settings):
    plan = planned(settings, net.recipe, 1000, 3000, pretrained=True, precision="float32")
    return Learner(net, plan, 10_000, tf.distribute.get_strategy()), plan


def _repeated(batch):
    return tf.data.Dataset.from_tensors(batch).repeat()


def train_step(grid, boxes, labels):
    """Normalising, the net, matching, encoding, the loss, the gradients and the update."""
    net = ta.Detector.from_preset("ssd300", CLASSES, weights=None)
    learner, _ = _learner(net, optimizer="adamw", learning_rate=1e-6, freeze=2)
    images = tf.random.uniform([len(boxes), *grid[2], 3], 0, 255)
    steps = learner.steps(_repeated((images, (boxes, labels), [True] * len(boxes))))
    return {"ours": Contender(partial(next, steps))}


def lite_steps(folder):
    data = ta.read_dataset(write_photos(folder / "photos", 100))
    net = ta.Detector.from_preset("lite", data.class_names)
    learner, plan = _learner(net)
    pipeline = ta.Pipeline(data, net.img_shape, plan.batch_size, augmentation=plan.augmentation)
    batches = pipeline.batches(epochs=1000)
    (ready,) = batches.take(1)
    net.freeze(plan.freeze)

    @tf.function
    def passes(images):
        with tf.GradientTape() as tape:
            total = sum(tf.reduce_sum(x * x) for x in net(images, training=True))
        return tape.gradient(total, net.trainable_weights)

    streams = {
        "The whole step, from JPEGs of 480x640": learner.steps(batches),
        "The step on a ready batch, with no input pipeline": learner.steps(_repeated(ready)),
        "The net's forward and backward passes alone": map(passes, itertools.repeat(ready[0])),
    }

    def run(stream):
        for _ in range(_STEPS):
            next(stream)

    return {k: Contender(partial(run, x), lambda _: {"steps": _STEPS}) for k, x in streams.items()}
