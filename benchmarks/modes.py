"""Turns a TensorFlow function into a contender for each way of running it."""

import functools

import tensorflow as tf

from benchmarks.contenders import Contender, as_arrays

GRAPHS = ("plain graph", "XLA")
ALL = (*GRAPHS, "eager")


def in_mode(function, mode):
    return function if mode == "eager" else tf.function(function, jit_compile=mode == "XLA")


def label(library, mode):
    return f"{library}, {mode}" if library else mode


def in_modes(function, *arrays, library="", modes=ALL, read=as_arrays, differs=""):
    tensors = [tf.constant(x) for x in arrays]
    calls = {mode: functools.partial(in_mode(function, mode), *tensors) for mode in modes}
    return {label(library, mode): Contender(call, read, differs) for mode, call in calls.items()}


def with_gradients(loss, watched):
    """`loss`, and its gradients with respect to its first `watched` arguments."""

    def run(*tensors):
        sources = list(tensors[:watched])
        with tf.GradientTape() as tape:
            tape.watch(sources)
            total = loss(*tensors)
        return total, *map(tf.convert_to_tensor, tape.gradient(total, sources))

    return run


def per_image(function, boxes, labels, padded):
    """A call that maps `function` over a dataset of single images, and fetches a batch of all."""

    def one(boxes, labels, count):
        return function(boxes, labels) if padded else function(boxes[:count], labels[:count])

    @functools.cache
    def stream():
        images = tf.data.Dataset.from_tensor_slices((boxes, labels, (labels > 0).sum(axis=1)))
        options = tf.data.Options()  # so that it does not work ahead during another's turn
        options.autotune.enabled = False
        options.experimental_optimization.inject_prefetch = False
        options.experimental_optimization.map_parallelization = False
        return iter(images.repeat().map(one).batch(len(boxes)).with_options(options))

    return lambda: next(stream())


def in_map(function, boxes, labels, *, read, library="", differs="", needs_padding=False):
    """`function` of one image in `Dataset.map`. XLA gets padded boxes, and so compiles once."""
    calls = {
        "plain graph": per_image(function, boxes, labels, needs_padding),
        "XLA": per_image(in_mode(function, "XLA"), boxes, labels, padded=True),
    }
    return {label(library, mode): Contender(call, read, differs) for mode, call in calls.items()}
