"""Arithmetic on sizes that `onnx-shape-inference` does not carry through symbols.

Exporters turn `h // 2` or `x[:, -n:]` into small integer tensors. The library follows those through sums and products;
these run after its own function and add the rest.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import onnx_ir as ir
import sympy
from onnx_shape_inference import ShapeInferenceContext

from enginesmith_shared.analysis.dims import Expr, to_dim, to_expr
from enginesmith_shared.analysis.graphs import standard_op

_TO_THE_END = 2**31 - 1
_SIZE_TYPES = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)


def _divide(dividend: Expr, divisor: Expr) -> Expr:
    """Integer `Div` rounds towards zero."""
    quotient = dividend / divisor
    return -sympy.floor(-quotient) if quotient.is_nonpositive else sympy.floor(quotient)


def _truth(relation: Expr) -> int:
    """Raises `TypeError` where the answer depends on the sizes."""
    return int(bool(relation))


_ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    "Abs": lambda x: -x if x.is_nonpositive else sympy.Max(x, -x),
    "Div": _divide,
    "Equal": lambda x, y: _truth(sympy.Eq(x, y)),
    "Greater": lambda x, y: _truth(x > y),
    "Less": lambda x, y: _truth(x < y),
    "Max": sympy.Max,
    "Min": sympy.Min,
    "Mod": sympy.Mod,
    "Neg": lambda x: -x,
    "Where": lambda condition, x, y: x if _truth(sympy.Ne(condition, 0)) else y,
}


def follow_sizes(ctx: ShapeInferenceContext, node: ir.Node) -> None:
    """Add what can be known of a node's output beyond what the library found."""
    op_type = standard_op(node)
    if op_type == "Slice":
        _clamp_slice(ctx, node)
    elif op_type in ("ConstantOfShape", "Pad", "TopK"):
        _size_from_symbols(ctx, node)
    elif op_type in _ELEMENTWISE or op_type == "ReduceProd":
        output = node.outputs[0]
        if output.dtype not in _SIZE_TYPES or output.const_value is not None or node.attributes.get_int("fmod"):
            return
        operands = [_sizes(ctx, value) for value in (node.inputs[:1] if op_type == "ReduceProd" else node.inputs)]
        known = [sizes for sizes in operands if sizes]
        if len(known) < len(operands):
            return
        try:
            results = [math.prod(known[0])] if op_type == "ReduceProd" else _apply(_ELEMENTWISE[op_type], known)
        except (TypeError, ZeroDivisionError):
            return
        ctx.set_symbolic_value(output, [to_dim(result) for result in results])


def _apply(function: Callable[..., Expr], operands: Sequence[Sequence[Expr]]) -> list[Expr]:
    length = max(map(len, operands))
    return [function(*(sizes[index % len(sizes)] for sizes in operands)) for index in range(length)]


def _sizes(ctx: ShapeInferenceContext, value: ir.Value | None) -> list[Expr] | None:
    dims = None if value is None else ctx.get_symbolic_value(value)
    return None if dims is None else [sympy.sympify(to_expr(dim)) for dim in dims]


def _size_from_symbols(ctx: ShapeInferenceContext, node: ir.Node) -> None:
    """For these operators the library reads only an argument that is a constant."""
    first, *others = node.inputs
    argument = first if node.op_type == "ConstantOfShape" else next(iter(others), None)
    if first is None or first.shape is None or argument is None or argument.const_value is not None:
        return
    if (sizes := _sizes(ctx, argument)) is None:
        return
    dims = [to_expr(dim) for dim in first.shape]
    if node.op_type == "ConstantOfShape":
        dims = sizes
    elif node.op_type == "TopK":
        dims[node.attributes.get_int("axis", -1)] = sizes[0]
    else:
        axes = _sizes(ctx, others[2]) if len(others) > 2 and others[2] is not None else range(len(dims))
        if axes is None:
            return
        for axis, before, after in zip(axes, sizes, sizes[len(axes) :], strict=False):
            dims[int(axis)] += before + after
    for output in node.outputs:
        output.shape = ir.Shape(map(to_dim, dims))


def _clamp_slice(ctx: ShapeInferenceContext, node: ir.Node) -> None:
    """The library takes `x[:8]` to have 8 rows even where x may have fewer, and gives up on `x[-8:]` and `x[n:]`."""
    data, *bounds = node.inputs
    if data is None or data.shape is None or len(bounds) < 2:
        return
    given = [value for value in bounds if value is not None]
    if data.shape.is_static() and all(value.const_value is not None for value in given):
        return
    starts, ends, axes, steps = (_sizes(ctx, value) for value in [*bounds, None, None][:4])
    dims = list(data.shape)
    if starts is None or ends is None or sum(sizes is not None for sizes in (starts, ends, axes, steps)) < len(given):
        unknown = axes or range(len(dims))
        for axis in unknown:
            dims[int(axis)] = ctx.new_symbolic_dim()
    else:
        for start, end, axis, step in zip(
            starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
        ):
            length = _slice_length(to_expr(dims[int(axis)]), start, end, step)
            dims[int(axis)] = ctx.new_symbolic_dim() if length is None else to_dim(length)
    node.outputs[0].shape = ir.Shape(dims)


@functools.lru_cache(maxsize=1024)
def _slice_length(size: Expr, start: Expr, end: Expr, step: Expr) -> Expr | None:
    if not isinstance(step, int | sympy.Integer):
        return None
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def position(index: Expr) -> Expr:
        if index.is_Integer and abs(index) >= _TO_THE_END:
            return high if index > 0 else low
        if index.is_negative or (index.is_nonpositive and not index.is_zero):
            return sympy.Max(index + size, low)
        return sympy.Min(index, high)

    span = position(end) - position(start) if step > 0 else sympy.Max(position(start), 0) - position(end)
    return sympy.floor((sympy.Max(span, 0) + abs(step) - 1) / abs(step))
