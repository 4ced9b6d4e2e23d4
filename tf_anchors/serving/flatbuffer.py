"""Opens a LiteRT model for editing, and packs it again."""

import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

_ALIGNMENT = 16


class _AlignedBuffer(schema.BufferT):
    """Runtimes use weights where they lie in the file, but Python's packer does not align them."""

    def Pack(self, builder: Any) -> int:
        if self.data is not None:
            builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


class Graph:
    """The main graph of an unpacked model. Tensors go by their indices."""

    def __init__(self, model: Any) -> None:
        self.model, self.graph = model, model.subgraphs[0]

    def kind(self, op: Any) -> int:
        return self.model.operatorCodes[op.opcodeIndex].builtinCode

    def is_float(self, index: int) -> bool:
        return self.graph.tensors[index].type == schema.TensorType.FLOAT32

    def is_constant(self, index: int) -> bool:
        return self.model.buffers[self.graph.tensors[index].buffer].data is not None

    def constant(self, index: int) -> np.ndarray:
        tensor = self.graph.tensors[index]
        return np.frombuffer(self.model.buffers[tensor.buffer].data, np.float32).reshape(
            tensor.shape
        )

    def copy(self, index: int) -> int:
        """Adds a tensor like this one, which other ops may share."""
        tensor = copy.copy(self.graph.tensors[index])
        tensor.name = f"tensor_{len(self.graph.tensors)}"
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def fill(self, index: int, values: np.ndarray) -> None:
        """Makes a tensor a constant, in a buffer of its own."""
        tensor = self.graph.tensors[index]
        tensor.shape, tensor.buffer = values.shape, len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(np.frombuffer(values.tobytes(), np.uint8)))


def unpack(content: bytes) -> schema.ModelT:
    """The model as Python objects."""
    return flatbuffer_utils.convert_bytearray_to_object(content)


def pack(model: Any) -> bytes:
    """The inverse of `unpack`."""
    model.buffers = [_AlignedBuffer(buffer.data) for buffer in model.buffers]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def state_input_size(model: Any, img_shape: tuple[int, int]) -> None:
    """The converter states 1 for a free size, and apps resize to what is stated. It stays free."""
    for tensor in model.subgraphs[0].tensors:
        if tensor.shapeSignature is not None and list(tensor.shapeSignature) == [1, -1, -1, 3]:
            tensor.shape = [1, *img_shape, 3]
