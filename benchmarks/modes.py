"""Turns a TensorFlow function into one timed call per way of running it."""

import tempfile

import tensorflow as tf

ALL = ("function", "eager", "XLA", "tf.data", "SavedModel")


def _on_demand(dataset):
    """Stops tf.data from working ahead while another contender has its turn."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    return dataset.with_options(options)


def in_modes(function, *arrays, modes=ALL, prefix=""):
    tensors = [tf.constant(x) for x in arrays]

    def call(mode):
        if mode == "tf.data":
            mapped = tf.data.Dataset.from_tensors(tuple(tensors)).repeat().map(function)
            stream = iter(_on_demand(mapped))
            return lambda: next(stream)
        run = function if mode == "eager" else tf.function(function, jit_compile=mode == "XLA")
        if mode != "SavedModel":
            return lambda: run(*tensors)
        module = tf.Module()
        module.run = run
        run.get_concrete_function(*tensors)
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(module, folder)
            loaded = tf.saved_model.load(folder)
        return lambda: loaded.run(*tensors)

    return {prefix + mode: call(mode) for mode in modes}


def with_gradients(loss):
    def run(logits, deltas, labels, wanted):
        with tf.GradientTape() as tape:
            tape.watch([logits, deltas])
            total = loss(logits, deltas, labels, wanted)
        return total, *tape.gradient(total, [logits, deltas])

    return run


def per_image(function, boxes, labels, padded=False):
    """A call that maps `function` over a dataset of single images, and fetches a batch of all."""
    images = tf.data.Dataset.from_tensor_slices((boxes, labels, (labels > 0).sum(axis=1)))
    mapped = images.repeat().map(lambda b, c, n: function(*((b, c) if padded else (b[:n], c[:n]))))
    stream = iter(_on_demand(mapped.batch(len(boxes))))
    return lambda: next(stream)
