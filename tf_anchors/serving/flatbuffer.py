"""Opens a LiteRT model for editing, and packs it again."""

from typing import Any

from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

_ALIGNMENT = 16


class _AlignedBuffer(schema.BufferT):
    """Runtimes use weights where they lie in the file, but Python's packer does not align them."""

    def Pack(self, builder: Any) -> int:
        if self.data is not None:
            builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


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
