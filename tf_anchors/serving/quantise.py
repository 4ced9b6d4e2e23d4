"""Rewrites a float32 LiteRT model so that its convolutions run in eight bits.

It works on the converter's output, where any net has become a flat list of a few kinds of op, with
BatchNorm and activations folded into the convolutions. The converter's own quantiser is all or
nothing, which would ruin scores and boxes, and it crashes on a graph with a loop.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tf_anchors.serving.calibration import Statistics, measure
from tf_anchors.serving.equalise import equalise
from tf_anchors.serving.flatbuffer import Graph

_Op, _Type = schema.BuiltinOperator, schema.TensorType

# Each op with the first version of it that takes int8.
_CONVOLUTIONS = {_Op.CONV_2D: 3, _Op.DEPTHWISE_CONV_2D: 3, _Op.TRANSPOSE_CONV: 3}
_NEW_RANGE = {_Op.ADD: 2, _Op.RELU: 2, _Op.RELU6: 2, _Op.HARD_SWISH: 1}
_SAME_RANGE = {
    _Op.AVERAGE_POOL_2D: 2,
    _Op.BATCH_TO_SPACE_ND: 2,
    _Op.CONCATENATION: 2,
    _Op.MAX_POOL_2D: 2,
    _Op.PAD: 2,
    _Op.RESIZE_BILINEAR: 2,
    _Op.RESIZE_NEAREST_NEIGHBOR: 2,
    _Op.SPACE_TO_BATCH_ND: 2,
    _Op.STRIDED_SLICE: 2,
}
_VERSIONS = _CONVOLUTIONS | _NEW_RANGE | _SAME_RANGE | {_Op.QUANTIZE: 1, _Op.DEQUANTIZE: 2}


def quantise(model: Any, images: Iterable[np.ndarray]) -> None:
    """Changes the model in place.

    The ops between convolutions follow them into eight bits where that is harmless. Everything
    else stays in float32, with a conversion on each side.

    Args:
        model: The float32 model, unpacked.
        images: Typical uint8 `[H, W, 3]` images, to measure each tensor's range on.
    """
    graph = _Rewriter(model)
    inner = graph.leading_to_convolutions()
    watched = {x for op in inner for x in (*graph.activations(op), *op.outputs)}
    graph.statistics = measure(graph, [x for x in watched if graph.is_float(x)], images)
    equalise(graph, graph.statistics)
    for op in model.subgraphs[0].operators:
        graph.rewrite(op, op in inner)
    graph.finish()


class _Rewriter(Graph):
    """The main graph, as its ops are rewritten in order. Tensors go by their indices."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.statistics: dict[int, Statistics] = {}
        self.ops: list[Any] = []
        self.twins: dict[int, int] = {}  # the int8 form of each float32 tensor that has one
        self.only_int8: set[int] = set()  # float32 tensors that no op writes any more

    def activations(self, op: Any) -> list[int]:
        """The op's float32 inputs, but for a convolution's weights."""
        floats = [int(x) for x in op.inputs if x >= 0 and self.is_float(x)]
        is_convolution = self.kind(op) in _CONVOLUTIONS
        return [x for x in floats if not (is_convolution and self.is_constant(x))]

    def leading_to_convolutions(self) -> set[Any]:
        """The convolutions, and the ops that could be in eight bits on the way to one."""
        ops, needed = set(), set[int]()
        for op in reversed(self.graph.operators):
            kind = self.kind(op)
            convolution = kind in _CONVOLUTIONS and self.is_constant(op.inputs[1])
            if convolution or (kind in _NEW_RANGE | _SAME_RANGE and op.outputs[0] in needed):
                ops.add(op)
                needed.update(self.activations(op))
        return ops

    def rewrite(self, op: Any, inner: bool) -> None:
        kind, inputs = self.kind(op), self.activations(op)
        ready = inner and all(x in self.twins for x in inputs)
        ranges = {self._range_of(self.twins[x]) for x in inputs} if ready else set()
        if inner and kind in _CONVOLUTIONS:
            self._quantise_weights(op)
            self._in_int8(op, self.statistics[op.outputs[0]].scale_and_zero())
        elif ready and kind in _NEW_RANGE:
            self._in_int8(op, self.statistics[op.outputs[0]].scale_and_zero())
        elif len(ranges) == 1:
            self._in_int8(op, *ranges)
        else:
            for index in inputs:
                self._restore(index)
            self.ops.append(op)

    def finish(self) -> None:
        """Puts the new ops in place, and drops the weights that none of them reads."""
        for index in self.graph.outputs:
            self._restore(index)
        self.graph.operators = self.ops
        used = {x for op in self.ops for x in (*op.inputs, *op.outputs)}
        used |= {*self.graph.inputs, *self.graph.outputs}
        kept = sorted(used - {-1})
        number = {old: new for new, old in enumerate(kept)} | {-1: -1}
        self.graph.tensors = [self.graph.tensors[x] for x in kept]
        for owner in (self.graph, *self.ops):
            owner.inputs = [number[x] for x in owner.inputs]
            owner.outputs = [number[x] for x in owner.outputs]
        for signature in self.model.signatureDefs:
            for entry in (*signature.inputs, *signature.outputs):
                entry.tensorIndex = number[entry.tensorIndex]
        read = {x.buffer for graph in self.model.subgraphs for x in graph.tensors}
        read |= {entry.buffer for entry in self.model.metadata or []}
        for index in set(range(len(self.model.buffers))) - read:
            self.model.buffers[index].data = None

    def _in_int8(self, op: Any, output_range: tuple[float, int]) -> None:
        floats, output = self.activations(op), int(op.outputs[0])
        inputs = [self._twin(x) if x in floats else x for x in op.inputs]
        self.twins[output] = self._new_tensor(output, _Type.INT8, *output_range)
        self.only_int8.add(output)
        self._add(op, self.kind(op), inputs, self.twins[output])

    def _twin(self, index: int) -> int:
        """The int8 form of a tensor, which is made if it is not there."""
        if index not in self.twins:
            rounding = self.statistics[index].scale_and_zero()
            self.twins[index] = self._new_tensor(index, _Type.INT8, *rounding)
            self._add(schema.OperatorT(), _Op.QUANTIZE, [index], self.twins[index])
        return self.twins[index]

    def _restore(self, index: int) -> None:
        """Sees to it that some op writes this float32 tensor."""
        if index in self.only_int8:
            self.only_int8.remove(index)
            self._add(schema.OperatorT(), _Op.DEQUANTIZE, [self.twins[index]], index)

    def _quantise_weights(self, op: Any) -> None:
        """Gives a convolution an int8 kernel with a scale per filter, and an int32 bias."""
        transposed = self.kind(op) == _Op.TRANSPOSE_CONV
        place = 3 if transposed else 2  # of the bias, which may be missing
        (source,), kernel = self.activations(op), self.constant(op.inputs[1])
        axis = 3 if self.kind(op) == _Op.DEPTHWISE_CONV_2D else 0  # of the filters
        others = tuple({0, 1, 2, 3} - {axis})
        given = [self.constant(x) for x in op.inputs[place:] if x >= 0]
        bias = sum(given, np.zeros(kernel.shape[axis]))
        input_scale, _ = self._range_of(self._twin(source))
        # A filter of almost nothing must still leave its bias within 32 bits.
        scales = np.maximum(abs(kernel).max(others) / 127, abs(bias) / input_scale / 2**30)
        scales = np.maximum(scales, 1e-12)
        steps = np.expand_dims(scales, others)
        rounded = (kernel / steps).round()
        # Rounding shifts a filter's mean output by its error times the mean input.
        means = self.statistics[source].means
        if len(means) == kernel.shape[3] and not transposed:
            bias = bias - ((rounded * steps - kernel) * means).sum(others)
        bias_scales = scales * np.float32(input_scale)
        bias = (bias / bias_scales).round().astype(np.int32)
        like = op.inputs[1]
        op.inputs = [*op.inputs[:place], self._new_tensor(like, _Type.INT32, bias_scales, 0, bias)]
        op.inputs[1] = self._new_tensor(like, _Type.INT8, scales, 0, rounded.astype(np.int8), axis)

    def _new_tensor(
        self,
        like: int,
        dtype: int,
        scale: float | np.ndarray,
        zero: int,
        values: np.ndarray | None = None,
        axis: int = 0,
    ) -> int:
        index = self.copy(like)
        tensor = self.graph.tensors[index]
        tensor.type, tensor.buffer = dtype, 0
        tensor.quantization = schema.QuantizationParametersT()
        tensor.quantization.scale = np.atleast_1d(scale).astype(np.float32)
        tensor.quantization.zeroPoint = np.full(np.size(scale), zero, np.int64)
        tensor.quantization.quantizedDimension = axis
        if values is not None:
            self.fill(index, values)
        return index

    def _range_of(self, index: int) -> tuple[float, int]:
        rounding = self.graph.tensors[index].quantization
        return float(rounding.scale[0]), int(rounding.zeroPoint[0])

    def _add(self, op: Any, kind: int, inputs: list[int], output: int) -> None:
        codes = self.model.operatorCodes
        if kind not in [code.builtinCode for code in codes]:
            codes.append(schema.OperatorCodeT())
            codes[-1].builtinCode = codes[-1].deprecatedBuiltinCode = kind
        op.opcodeIndex = [code.builtinCode for code in codes].index(kind)
        codes[op.opcodeIndex].version = max(codes[op.opcodeIndex].version, _VERSIONS[kind])
        op.inputs, op.outputs = inputs, [output]
        self.ops.append(op)
