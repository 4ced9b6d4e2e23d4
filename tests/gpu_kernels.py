"""Looks a graph's ops up in TensorFlow's kernel registry, which needs no GPU."""

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels


def lacking_gpu_kernels(function):
    """The (op, type) pairs of a concrete function that no GPU kernel takes."""
    if not tf.test.is_built_with_cuda():
        pytest.skip("needs the kernel registry of a CUDA build")
    graph = function.graph.as_graph_def()

    def runs(kernel, node):
        types = [(node.attr[x.name], x.allowed_values.list.type) for x in kernel.constraint]
        fits = all(given.type in allowed for given, allowed in types if given.type)
        return kernel.device_type in ("GPU", "DEFAULT") and fits

    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return {
        (node.op, tf.as_dtype(node.attr["T"].type or 1).name)
        for node in nodes
        if node.op != "Const"  # the texts of errors stay on the host
        and not any(runs(k, node) for k in kernels.get_registered_kernels_for_op(node.op).kernel)
    }
