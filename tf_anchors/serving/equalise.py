"""Evens out the ranges of a map's channels, which must share one scale in eight bits.

A few channels of a pretrained MobileNet are forty times the size of the rest, which would be left
with a handful of levels. Sums, pools and ReLU commute with a positive factor per channel. So where
only those lie between convolutions, the ones that write a channel can be divided by a factor and
the ones that read it multiplied, and the net computes what it did.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tf_anchors.serving.calibration import Statistics
from tf_anchors.serving.flatbuffer import Graph

_Op, _Activation = schema.BuiltinOperator, schema.ActivationFunctionType
_COMMUTING = {
    _Op.ADD,
    _Op.AVERAGE_POOL_2D,
    _Op.MAX_POOL_2D,
    _Op.PAD,
    _Op.RELU,
    _Op.RESIZE_BILINEAR,
    _Op.RESIZE_NEAREST_NEIGHBOR,
}
_MOST_GAIN = 64  # a channel that was silent in calibration may not always be


def equalise(graph: Graph, statistics: dict[int, Statistics]) -> None:
    """Rescales a float32 graph's weights, and its measured tensors' `statistics`, in place."""
    writer = {x: op for op in graph.graph.operators for x in op.outputs}
    readers = defaultdict(list)
    for op in graph.graph.operators:
        for index in op.inputs:
            readers[index].append(op)

    for group in _groups(graph, statistics):
        depths = {len(statistics[x].means) if x in statistics else 0 for x in group}
        if len(depths) > 1 or not group <= writer.keys() or group & {*graph.graph.outputs}:
            continue
        (depth,) = depths
        sources = [writer[x] for x in group if not _commutes(graph, writer[x])]
        sinks = [op for x in group for op in readers[x] if not _commutes(graph, op)]
        if not (
            all(_is_convolution(graph, op) and _is_linear_or_relu(op) for op in sources)
            and all(_is_convolution(graph, op) and _reads(graph, op) == depth for op in sinks)
        ):
            continue
        reach = np.max([np.maximum(statistics[x].highs, -statistics[x].lows) for x in group], 0)
        factors = np.maximum(reach / max(reach.max(), 1e-9), 1 / _MOST_GAIN)
        # A depthwise kernel has a scale per channel. A dense one must hold the factors in its own
        # eight bits, so it takes half of the burden.
        if any(graph.kind(op) == _Op.CONV_2D for op in sinks):
            factors = np.sqrt(factors)
        for op in sources:
            dense = graph.kind(op) == _Op.CONV_2D
            _scale(graph, op, 1, 1 / (factors[:, None, None, None] if dense else factors))
            _scale(graph, op, 2, 1 / factors)
        for op in sinks:
            _scale(graph, op, 1, factors)
        for index in group:
            statistics[index] = Statistics(*(values / factors for values in statistics[index]))


def _groups(graph: Graph, statistics: dict[int, Statistics]) -> list[set[int]]:
    """The measured tensors, each with all that commuting ops join it to."""
    group_of = {index: {index} for index in statistics}
    for op in graph.graph.operators:
        if _commutes(graph, op):
            ends = [x for x in (*op.inputs, *op.outputs) if graph.is_float(x)]
            joined = set().union(*(group_of.get(x, {x}) for x in ends))
            group_of.update(dict.fromkeys(joined, joined))
    return list({min(group_of[x]): group_of[x] for x in statistics}.values())


def _commutes(graph: Graph, op: Any) -> bool:
    return graph.kind(op) in _COMMUTING and _is_linear_or_relu(op)


def _is_linear_or_relu(op: Any) -> bool:
    activation = getattr(op.builtinOptions, "fusedActivationFunction", _Activation.NONE)
    return activation in (_Activation.NONE, _Activation.RELU)


def _is_convolution(graph: Graph, op: Any) -> bool:
    plain = graph.kind(op) in (_Op.CONV_2D, _Op.DEPTHWISE_CONV_2D)
    return plain and all(graph.is_constant(x) for x in op.inputs[1:] if x >= 0)


def _reads(graph: Graph, op: Any) -> int:
    """The kernel's last axis: the input's channels, unless it has groups or a depth multiplier."""
    return graph.constant(op.inputs[1]).shape[3]


def _scale(graph: Graph, op: Any, place: int, factors: np.ndarray) -> None:
    """Multiplies the kernel (1) or the bias (2) of this op alone."""
    op.inputs = list(op.inputs)
    if place < len(op.inputs) and op.inputs[place] >= 0:
        values = graph.constant(op.inputs[place]) * factors
        op.inputs[place] = graph.copy(op.inputs[place])
        graph.fill(op.inputs[place], values.astype(np.float32))
