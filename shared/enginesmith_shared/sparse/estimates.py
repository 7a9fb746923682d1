"""Shape and memory functions of the sparse operators, registered as a user's would be.

Rows are counted at their capacity. Scratch is what the bodies in `padded` hold at their worst moment; on a CPU, whose
bodies in `exact` have sizes that depend on the data, it is the most that they can hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext

from enginesmith_shared.analysis.dispatch import (
    Device,
    MemoryFn,
    Operands,
    register_memory_fn,
    register_shape_fn,
    shape_fn,
)
from enginesmith_shared.analysis.shapes.dims import Expr
from enginesmith_shared.graph.writer import INT32, INT64
from enginesmith_shared.sparse.lookup import Bordered, Levels, key_type
from enginesmith_shared.sparse.operators import DOMAIN, kind_of, node_settings, settings_of

_Dim = int | ir.SymbolicDim
_Results = list[tuple[Sequence[_Dim], ir.DataType | None]]
"""The shape and type of each output."""
_ID_BYTES = 4
_COUNT: tuple[Sequence[_Dim], ir.DataType] = ((1,), INT64)


def register_operators(model: ir.Model) -> None:
    """Register the model's sparse operators, whose names are numbered as its layers need."""
    for node in model.graph:
        kind = kind_of(node)
        if kind in _ESTIMATES and shape_fn(DOMAIN, node.op_type) is None:
            register_memory_fn(DOMAIN, node.op_type, _ESTIMATES[kind][1], "cpu")
            register_memory_fn(DOMAIN, node.op_type, _ESTIMATES[kind][1], "gpu")
            register_shape_fn(DOMAIN, node.op_type, _set_shapes)


def _set_shapes(ctx: ShapeInferenceContext, node: ir.Node) -> None:
    results = _ESTIMATES[str(kind_of(node))][0](ctx, node)
    for value, (dims, dtype) in zip(node.outputs, results, strict=True):
        ctx.set_shape_and_dtype(value, ir.Shape(dims), dtype)


def _input(node: ir.Node, index: int) -> tuple[Sequence[_Dim], ir.DataType | None]:
    value = node.inputs[index]
    if value is None or value.shape is None:
        raise ValueError(f"input {index} has no shape")
    return value.shape.dims, value.dtype


def _size(ctx: ShapeInferenceContext, node: ir.Node, index: int) -> _Dim:
    """The value of a one-element input."""
    value = node.inputs[index]
    sizes = None if value is None else ctx.get_symbolic_value(value)
    return sizes[0] if sizes else ctx.new_symbolic_dim()


def _voxels_shapes(ctx: ShapeInferenceContext, node: ir.Node) -> _Results:
    return [_input(node, 0), _COUNT, _COUNT]


def _neighbours_shapes(ctx: ShapeInferenceContext, node: ir.Node) -> _Results:
    (rows, _), _ = _input(node, 0)
    return [((rows, node_settings(node)["window"].taps), INT32)]


def _resample_shapes(ctx: ShapeInferenceContext, node: ir.Node) -> _Results:
    (_, columns), dtype = _input(node, 0)
    capacity = _size(ctx, node, 1)
    return [((capacity, columns), dtype), ((capacity, node_settings(node)["window"].taps), INT32), _COUNT]


def _invert_shapes(ctx: ShapeInferenceContext, node: ir.Node) -> _Results:
    ((_, taps), _), ((rows, _), _) = _input(node, 0), _input(node, 1)
    return [((rows, taps), INT32)]


def _layer_shapes(ctx: ShapeInferenceContext, node: ir.Node) -> _Results:
    """A row for each of the map's; a convolution has its weight's channels, and pooling keeps its input's."""
    (features, dtype), (links, _) = _input(node, 0), _input(node, 1)
    channels = _input(node, 2)[0] if len(node.inputs) > 2 else features
    return [((links[0], channels[1]), dtype)]


def _dense_shapes(ctx: ShapeInferenceContext, node: ir.Node) -> _Results:
    (_, channels), dtype = _input(node, 0)
    settings = node_settings(node)
    cells = settings["grid"].shape
    return [((_size(ctx, node, 2), *((channels, *cells) if settings["channels_first"] else (*cells, channels))), dtype)]


def _table_bytes(rows: Expr, size: int) -> Expr:
    """A `Table` of `rows` keys below `size`, with the keys and their owners."""
    levels = Levels.for_keys(size)
    entries = levels.root + levels.depth * (rows + 1) * levels.radix
    return _ID_BYTES * (entries + rows) + key_type(size).itemsize * rows


def _voxels_scratch(device: Device, inputs: Operands) -> Expr:
    return _table_bytes(inputs[0][0], settings_of(inputs.attributes)["grid"].cells + 1)


def _neighbours_scratch(device: Device, inputs: Operands) -> Expr:
    """The table, and the key that each tap of each row looks up in it."""
    settings = settings_of(inputs.attributes)
    rows, size = inputs[0][0], Bordered(settings["grid"], settings["window"]).size
    return _table_bytes(rows, size) + rows * settings["window"].taps * key_type(size).itemsize


def _resample_scratch(device: Device, inputs: Operands) -> Expr:
    """The table of proposals, the row that each wins, and the map while it still has its spare row."""
    settings = settings_of(inputs.attributes)
    proposals = inputs[0][0] * settings["window"].fan_out
    return _table_bytes(proposals, settings["grid"].cells + 1) + _ID_BYTES * (proposals + math.prod(inputs.outputs[1]))


def _invert_scratch(device: Device, inputs: Operands) -> Expr:
    return _ID_BYTES * math.prod(inputs.outputs[0])


def _layer_scratch(device: Device, inputs: Operands) -> Expr:
    """A GPU gathers every tap's features at once, from a copy with a zero row. A CPU sums one tap at a time."""
    (sources, channels), (rows, taps) = inputs[:2]
    if device == "gpu":
        return (sources + 1 + rows * taps) * channels * inputs.item_bytes
    return rows * (channels + 2 * inputs.outputs[0][1]) * inputs.item_bytes


def _dense_scratch(device: Device, inputs: Operands) -> Expr:
    """A GPU gathers by a table of every cell's id. A CPU scatters into a copy of a grid of zeros."""
    (rows, channels), elements = inputs[0], math.prod(inputs.outputs[0])
    if device == "gpu":
        return elements // channels * _ID_BYTES + (rows + 1) * channels * inputs.item_bytes
    return elements * inputs.item_bytes


_ESTIMATES: dict[str | None, tuple[Callable[[ShapeInferenceContext, ir.Node], _Results], MemoryFn]] = {
    "Voxels": (_voxels_shapes, _voxels_scratch),
    "Neighbours": (_neighbours_shapes, _neighbours_scratch),
    "Resample": (_resample_shapes, _resample_scratch),
    "Invert": (_invert_shapes, _invert_scratch),
    "Conv": (_layer_shapes, _layer_scratch),
    "MaxPool": (_layer_shapes, _layer_scratch),
    "Dense": (_dense_shapes, _dense_scratch),
}
