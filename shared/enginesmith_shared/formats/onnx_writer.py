"""Writing an ONNX file with its weights inside, straight from their own memory.

Protobuf would hold two more copies of them all. The bytes are those that it would write.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir

_STREAMED_BYTES = 1 << 16
_Parts = list[bytes | ir.TensorProtocol]


def write_onnx(model: ir.Model, path: Path) -> None:
    weights = {
        value: tensor
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and tensor.nbytes >= _STREAMED_BYTES
    }
    with _emptied(weights):
        proto = ir.serde.serialize_model(model)
    by_name = {value.name: tensor for value, tensor in weights.items()}
    initializers: _Parts = []
    for each in proto.graph.initializer:
        parts: _Parts = [each.SerializeToString()]
        if each.name in by_name:
            parts = _replaced(each, "raw_data", _field(each, "raw_data", [by_name[each.name]]))
        initializers += _field(proto.graph, "initializer", parts)
    graph = _replaced(proto.graph, "initializer", initializers)
    with path.open("wb") as file:
        for part in _replaced(proto, "graph", _field(proto, "graph", graph)):
            if isinstance(part, bytes):
                file.write(part)
            elif hasattr(part, "tofile"):
                part.tofile(file)
            else:
                file.write(part.tobytes())


class _Empty(ir.LazyTensor):
    def tobytes(self) -> bytes:
        return b""


@contextmanager
def _emptied(weights: Mapping[ir.Value, ir.TensorProtocol]) -> Iterator[None]:
    try:
        for value, tensor in weights.items():
            notes = {"doc_string": tensor.doc_string, "metadata_props": dict(tensor.metadata_props)}
            value.const_value = _Empty(lambda: None, tensor.dtype, ir.Shape(tensor.shape), **notes)  # type: ignore[arg-type,return-value]
        yield
    finally:
        for value, tensor in weights.items():
            value.const_value = tensor


def _field(message: Any, name: str, content: _Parts) -> _Parts:
    """One length-delimited field."""
    length = sum(len(part) if isinstance(part, bytes) else part.nbytes for part in content)
    return [_varint(message.DESCRIPTOR.fields_by_name[name].number << 3 | 2) + _varint(length), *content]


def _replaced(message: Any, name: str, field: _Parts) -> _Parts:
    """The message with `field` in place of its own of that name."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    fields = message.ListFields()
    before = type(message)(**{each.name: value for each, value in fields if each.number < number})
    after = type(message)(**{each.name: value for each, value in fields if each.number > number})
    return [before.SerializeToString(), *field, after.SerializeToString()]


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
