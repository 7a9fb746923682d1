"""Replaces each ScatterND that has a reduction with a ScatterElements.

Where indices repeat, ONNX Runtime's threads race in ScatterND and lose terms, and TensorRT does not parse it.
"""

from __future__ import annotations

import onnx_ir as ir

from enginesmith_shared.graph.edit import replace_node
from enginesmith_shared.graph.walk import op_of
from enginesmith_shared.graph.writer import INT64, operands_of
from enginesmith_shared.rewrites.base import Context, Rewrite


def run(model: ir.Model, context: Context) -> bool:
    scatters = [node for node in model.graph.all_nodes() if op_of(node) == "ScatterND"]
    accumulating = [node for node in scatters if node.attributes.get_string("reduction", "none") != "none"]
    for node in accumulating:
        _replace(node)
    return bool(accumulating)


def _replace(node: ir.Node) -> None:
    """Gather each update's place from a table of flat positions, which works for any ranks and sizes."""
    data, indices, updates = operands_of(node)
    shape = data.op("Shape", dtype=INT64)
    positions = shape.like(0).op("Range", shape.op("ReduceProd", keepdims=0), shape.like(1))
    places = positions.op("Reshape", shape, allowzero=1).op("GatherND", indices)
    reduction = node.attributes.get_string("reduction")
    scattered = data.reshape(-1).op("ScatterElements", places.reshape(-1), updates.reshape(-1), reduction=reduction)
    scattered.node.name = node.name or scattered.node.name  # patterns and messages go on naming it
    replace_node(node, scattered.op("Reshape", shape, allowzero=1))


rewrite = Rewrite(run, applies=lambda context: True)
