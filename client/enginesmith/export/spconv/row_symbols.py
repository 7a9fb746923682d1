"""Giving each strided layer's rows one symbol throughout the traced graph.

The exporter leaves some axes unnamed, and names others afresh whenever it passes over a node a second time.
"""

from __future__ import annotations

import re
from contextlib import suppress

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext

from enginesmith_shared.analysis.dispatch import shape_fn
from enginesmith_shared.padding.rows import shape_of
from enginesmith_shared.sparse.nodes import kind_of
from enginesmith_shared.sparse.operators.table import OPERATORS

Dim = int | ir.SymbolicDim


def unify_row_symbols(model: ir.Model) -> None:
    context = ShapeInferenceContext(model.opset_imports, policy="override")
    symbols: set[str] = set()
    for node in model.graph:
        kind = kind_of(node)
        if kind == "Count":
            for user in node.outputs[0].consumers():
                if kind_of(user) == "Resample":
                    rows = shape_of(user.outputs[0])[0]
                    symbols.add(str(rows))
                    context.set_symbolic_value(node.outputs[0], [rows])
        elif kind and (source := OPERATORS[kind].rows_from) is not None:
            rows = shape_of(node.inputs[source])[0]
            node.outputs[0].shape = ir.Shape([rows, *shape_of(node.outputs[0])[1:]])
        elif symbols and (infer := shape_fn(node.domain, node.op_type, model.opset_imports[""])):
            declared = [(value.shape, value.type) for value in node.outputs]
            with suppress(Exception):  # the declared shapes stand, and a node that loses its rows is refused
                infer(context, node)
            for value, (shape, value_type) in zip(node.outputs, declared, strict=True):
                value.type = value_type or value.type
                if shape is not None:
                    inferred = value.shape if value.shape is not None and len(value.shape) == len(shape) else shape
                    value.shape = ir.Shape([_better(*dims, symbols) for dims in zip(shape, inferred, strict=True)])


def _better(declared: Dim, inferred: Dim, symbols: set[str]) -> Dim:
    if isinstance(declared, int):
        return declared
    if declared.value is None:
        return inferred
    names_rows = not symbols.isdisjoint(re.findall(r"\w+", str(inferred)))
    return inferred if names_rows and declared.value not in symbols else declared
