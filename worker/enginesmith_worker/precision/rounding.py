"""Real 16-bit rounding on a CPU.

ONNX Runtime computes a run of fp16 nodes in fp32 and rounds only at its end, which hides overflow, and it has no bf16
arithmetic at all. It does carry out casts that are written in the graph.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from enginesmith_worker.precision.floats import cast_before, retype_output


def round_each_node(graph: ir.Graph, names: Collection[str], dtype: ir.DataType) -> None:
    """Needs a graph in which `narrow` has put those nodes in `dtype`.

    Leaves each computing in fp32 from rounded inputs to rounded outputs. That is what a GPU does that accumulates in
    fp32 and fuses nothing.
    """
    widened: dict[ir.Value, ir.Value] = {}
    for node in [node for node in graph if node.name in names]:
        for position, value in enumerate(node.inputs):
            if value is not None and value.dtype == dtype:
                if value not in widened:
                    widened[value] = cast_before(node, value, ir.DataType.FLOAT)
                    widened[value].name = f"{value.name}__rounded"
                node.replace_input_with(position, widened[value])
        for value in [value for value in node.outputs if value.dtype == dtype]:
            retype_output(value, ir.DataType.FLOAT)
