"""Writing scatters in the forms that the runtimes take, and do right."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir


def drop_default_reductions(nodes: Iterable[ir.Node]) -> None:
    """Leaves no scatter with `reduction="none"`, which early TensorRT 10 parsers refuse."""
    for node in nodes:
        if _is_one_of(node, "ScatterElements", "ScatterND") and node.attributes.get_string("reduction") == "none":
            del node.attributes["reduction"]


def replace_accumulating_scatter_nd(model: ir.Model) -> None:
    """Leaves a ScatterElements for each ScatterND with a reduction, outside functions.

    Where indices repeat, ONNX Runtime's threads race in ScatterND and lose terms, and TensorRT does not parse it.
    """
    for node in list(model.graph.all_nodes()):
        if _is_one_of(node, "ScatterND") and node.attributes.get_string("reduction", "none") != "none":
            _replace(node)


def _is_one_of(node: ir.Node, *op_types: str) -> bool:
    return node.domain in ("", "ai.onnx") and node.op_type in op_types


def _replace(node: ir.Node) -> None:
    """Gathering from a table of flat positions gives each update its place, whatever the ranks and sizes."""
    assert node.graph is not None
    data, indices, updates = node.inputs
    result, tape = node.outputs[0], ir.tape.Tape()

    def constant(value: int | list[int]) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array(value, np.int64))})

    shape, flat = tape.op("Shape", [data]), constant([-1])
    positions = tape.op("Range", [constant(0), tape.op("ReduceProd", [shape], {"keepdims": 0}), constant(1)])
    places = tape.op("GatherND", [tape.op("Reshape", [positions, shape], {"allowzero": 1}), indices])
    operands = [tape.op("Reshape", [value, flat]) for value in (data, places, updates)]
    scattered = tape.op("ScatterElements", operands, {"reduction": node.attributes["reduction"]}, name=node.name)
    shaped = tape.op("Reshape", [scattered, shape], {"allowzero": 1})
    for number, each in enumerate(tape.nodes):
        each.metadata_props.update(node.metadata_props)
        each.name = each.name or f"{node.name or result.name}/{each.op_type}_{number}"
        each.outputs[0].name = f"{result.name}/{number}"
    shaped.name, shaped.type, shaped.shape = result.name, result.type, result.shape
    node.graph.insert_before(node, tape.nodes)
    result.replace_all_uses_with(shaped, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)
