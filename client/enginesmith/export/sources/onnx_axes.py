"""Giving the axes of an existing ONNX graph the user's ranges and symbols."""

from __future__ import annotations

from contextlib import suppress

import onnx_ir as ir

from enginesmith.export.ranges.axes import STATIC_WAY_OUT, AxisNames
from enginesmith.export.ranges.grammar import FreeAxes
from enginesmith_shared.errors import ExportError
from enginesmith_shared.formats.graph_signature import declared_shape
from enginesmith_shared.formats.signature import Shapes, Signature, axis_label
from enginesmith_shared.graph.inference import infer
from enginesmith_shared.graph.walk import constant_of, node_ref


def tie_declared_axes(model: ir.Model, axes: FreeAxes, example: Shapes) -> list[str]:
    """An axis with no flag follows a freed one that has its name in the graph. Edits `axes`, and returns notices."""
    declared = [
        (index, str(value.name), dim, axis)
        for index, value in enumerate(model.graph.inputs)
        for dim, axis in enumerate(declared_shape(value) or ())
        if isinstance(axis, str) and dim < len(example[str(value.name)])
    ]
    freed = {
        (axis, example[name][dim]): symbol
        for _, name, dim, axis in declared
        if isinstance(symbol := axes.shapes[name][dim], str)
    }
    notices = []
    for index, name, dim, axis in declared:
        shape = axes.shapes[name]
        if isinstance(shape[dim], int) and (tied := freed.get((axis, example[name][dim]))):
            axes.shapes[name] = (*shape[:dim], tied, *shape[dim + 1 :])
            notices.append(f"{axis_label(index, name, dim)} is named {axis} like a freed axis, so it is tied to it")
    return notices


def free_axes(model: ir.Model, signature: Signature) -> dict[str, int]:
    """Declare the signature's shapes in the graph. Returns the symbols whose axes were fixed, with their old sizes."""
    inputs = list(zip(model.graph.inputs, signature.inputs, strict=True))
    if all(declared_shape(value) == spec.shape for value, spec in inputs):
        return {}
    frozen = {}
    for value, spec in inputs:
        for was, axis in zip(declared_shape(value) or (), spec.shape, strict=False):
            if isinstance(was, int) and isinstance(axis, str):
                frozen[axis] = was
        value.shape = ir.Shape(spec.shape)
    ranks = {value: len(value.shape) for value in model.graph.outputs if value.shape is not None}
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None  # ONNX Runtime would trust what the old sizes gave
    with suppress(ValueError):  # the probes name the node that a new size breaks
        infer(model, symbolic=True)
    for value, rank in ranks.items():
        if value.shape is None:
            value.shape = ir.Shape([None] * rank)
    return frozen


def refuse_baked_sizes(model: ir.Model, names: AxisNames, frozen: dict[str, int]) -> None:
    """Refuse a Reshape that has a freed axis's old size as a constant.

    A reshape to `[1, -1]` runs at any batch and merges its items, and no reference could show that.
    """
    for node in model.graph:
        data, target = (*node.inputs, None, None)[:2]
        if node.op_type != "Reshape" or data is None or target is None:
            continue
        constant = constant_of(target)
        sizes = constant.tolist() if constant is not None else []
        for axis, size in zip(declared_shape(data) or (), sizes, strict=False):
            if isinstance(axis, str) and frozen.get(axis) == size:
                raise ExportError(
                    f"{names.label([axis])}: the graph was exported at size {size}, and node {node_ref(node)} "
                    f"reshapes to {sizes}, which has that size baked in",
                    f"export it again with that axis free, or prepare its PyTorch file, {STATIC_WAY_OUT}",
                )
