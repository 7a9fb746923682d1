"""Moves the graph to the oldest opset that has the operators of its precision."""

from __future__ import annotations

import onnx_ir as ir

from enginesmith_shared.graph.opset import raise_opset
from enginesmith_shared.precisions import PRECISIONS
from enginesmith_shared.rewrites.base import Context, Rewrite


def run(model: ir.Model, context: Context) -> bool:
    return raise_opset(model, PRECISIONS[context.precision].oldest_opset)


rewrite = Rewrite(run)
