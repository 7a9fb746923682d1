"""Giving each number of rows that depends on data a symbol, and following it through a graph's shapes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress

import onnx_ir as ir
import sympy

from enginesmith_shared.analysis.dispatch import shape_fn
from enginesmith_shared.analysis.shapes.dims import Expr, to_expr
from enginesmith_shared.analysis.shapes.inference import ShortVectorContext
from enginesmith_shared.graph.walk import SHAPE_READERS, inputs_of, op_of, operands, opset_of
from enginesmith_shared.padding.resizing import RESIZINGS, resized_axis
from enginesmith_shared.padding.rows import PaddingShows, shape_of
from enginesmith_shared.padding.selections import SELECTIONS, selected_axes


class RowSymbols:
    """Rewrites the shapes in a typed graph. Raises `PaddingShows` where a size follows the data in another way."""

    def __init__(self, model: ir.Model) -> None:
        self.sources: dict[ir.Node, dict[int, int]] = {}
        """The nodes that give a number of rows, each with the axis that holds them in its outputs."""
        self._context = ShortVectorContext({**model.opset_imports, "": opset_of(model)}, policy="override")
        self._rows: set[str] = set()
        self._sums: dict[Expr, ir.SymbolicDim] = {}
        """The symbols of concatenations, by their length. An exporter computes that as a sum, and not by its name."""
        self._known: set[str] = set()
        self._unnamed = 0
        self._counts: set[ir.Value] = set()
        """The values that depend on the data, and not on the inputs' sizes alone."""
        for value in (*model.graph.inputs, *model.graph.initializers.values()):
            if value.const_value is not None:
                value.shape, value.dtype = ir.Shape(value.const_value.shape.numpy()), value.const_value.dtype
            self._name_axes(value)
        self._counts.update(value for value in model.graph.inputs if not value.is_initializer())
        for node in model.graph:
            self._visit(node, opset_of(model, node.domain))

    def _visit(self, node: ir.Node, opset: int) -> None:
        read = operands(node)
        meets_rows = any(map(self._has_rows, read)) or any(self._counts_rows(value) for value in read)
        axes = self._new_rows(node, meets_rows)
        declared = [(value.shape, value.type) for value in node.outputs]
        for value in node.outputs:
            value.shape = None
        with suppress(Exception):  # a shape that stays unknown is refused where it matters
            if infer := shape_fn(node.domain, node.op_type, opset):
                infer(self._context, node)
        for value, (shape, value_type) in zip(node.outputs, declared, strict=True):
            value.type = value_type or value.type
            if not meets_rows and not axes:
                value.shape = self._better(shape, value.shape)
            elif self._sums and value.shape is not None:
                value.shape = ir.Shape([self._sums.get(self._as_sum([dim]), dim) for dim in value.shape])
        if axes:
            self._add_rows(node, axes)
        elif meets_rows and any(not self._is_known(value) for value in node.outputs if value.name):
            raise PaddingShows(node)
        for value in node.outputs:
            self._name_axes(value)
            sizes = self._context.get_symbolic_value(value)
            from_data = op_of(node) not in SHAPE_READERS and not self._counts.isdisjoint(read)
            is_followed = sizes is not None and _words(sizes) <= self._known
            if self._counts_rows(value) or (not is_followed and (from_data or meets_rows)):
                self._counts.add(value)

    def _new_rows(self, node: ir.Node, meets_rows: bool) -> dict[int, int]:
        op_type = op_of(node)
        by_count = op_type != "Concat" and not self._counts.isdisjoint(node.inputs[1:])
        if op_type not in SELECTIONS and not (op_type in RESIZINGS and (meets_rows or by_count)):
            return {}
        if any(value.shape is None or value.dtype is None for value in inputs_of(node)):
            raise PaddingShows(node)
        if op_type in SELECTIONS:
            return selected_axes(node)
        axis = resized_axis(node, lambda value, axis: str(shape_of(value)[axis]) in self._rows, self._counts)
        return {} if axis is None else dict.fromkeys(range(len(node.outputs)), axis)

    def _add_rows(self, node: ir.Node, axes: dict[int, int]) -> None:
        data, symbol = inputs_of(node)[0], ir.SymbolicDim(f"rows_{len(self._rows)}_")
        if node.op_type == "TopK":  # a sort has as many rows as it is given
            size = shape_of(data)[axes[0]]
            if str(size) in self._rows and list(
                map(str, self._context.get_symbolic_value(inputs_of(node)[1]) or ())
            ) == [str(size)]:
                symbol = ir.SymbolicDim(str(size))
        elif node.op_type == "Concat":
            symbol = self._sums.setdefault(self._as_sum(shape_of(each)[axes[0]] for each in inputs_of(node)), symbol)
        self._rows.add(str(symbol))
        self.sources[node] = axes
        is_flat = node.op_type in ("Compress", "Unique") and "axis" not in node.attributes
        for index, axis in axes.items():
            dims = {"NonZero": [len(shape_of(data)), 0], "NonMaxSuppression": [0, 3]}.get(node.op_type, shape_of(data))
            dims = [0] if is_flat or (index and node.op_type == "Unique") else dims
            node.outputs[index].shape = ir.Shape([*dims[:axis], symbol, *dims[axis + 1 :]])
        if node.op_type == "Unique" and len(node.outputs) > 2:  # the inverse has a value for each that was given
            given = shape_of(data)
            length = given[node.attributes.get_int("axis", 0)] if len(given) == 1 or not is_flat else None
            if length is None and self._has_rows(data):
                raise PaddingShows(node)
            node.outputs[2].shape = ir.Shape([length])

    def _as_sum(self, dims: Iterable[int | ir.SymbolicDim]) -> Expr:
        """In terms of sizes that are not themselves concatenations."""
        try:
            total = sympy.Add(*map(to_expr, dims))
        except ValueError:
            return sympy.Dummy()
        return total.xreplace({to_expr(symbol): length for length, symbol in self._sums.items()})

    def _better(self, declared: ir.Shape | None, inferred: ir.Shape | None) -> ir.Shape | None:
        if declared is None or inferred is None or len(declared) != len(inferred):
            return inferred if declared is None else declared
        is_known = [isinstance(dim, int) or _words([dim]) <= self._known for dim in inferred]
        return ir.Shape(
            [
                new if known and not isinstance(old, int) else old
                for old, new, known in zip(declared, inferred, is_known, strict=True)
            ]
        )

    def _name_axes(self, value: ir.Value) -> None:
        if value.shape is not None:
            self._unnamed += len(value.shape)
            value.shape = ir.Shape(
                [
                    dim if isinstance(dim, int) or dim.value else f"size_{self._unnamed + axis}_{len(value.shape)}"
                    for axis, dim in enumerate(value.shape)
                ]
            )
            self._known |= _words(value.shape)

    def _is_known(self, value: ir.Value) -> bool:
        return value.shape is not None and _words(value.shape) <= self._known

    def _has_rows(self, value: ir.Value) -> bool:
        return not self._rows.isdisjoint(_words(value.shape or ()))

    def _counts_rows(self, value: ir.Value) -> bool:
        return bool(self._rows) and not self._rows.isdisjoint(_words(self._context.get_symbolic_value(value) or ()))


def _words(dims: Iterable[int | ir.SymbolicDim]) -> set[str]:
    """The symbols in sizes, without the names of functions. An unnamed size has the word None."""
    return {word for dim in dims for word in re.findall(r"\b[A-Za-z_]\w*\b(?!\()", str(dim))}
