"""Passes over a graph's structure and types, and the queries that other passes share."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith_shared.errors import InputError


def flatten(model: ir.Model, keep: str | None = None) -> None:
    """Needs nothing. Leaves no unused nodes, no functions outside the domain `keep`, and an order that can run."""
    if model.functions:
        common.InlinePass(lambda function: function.domain != keep)(model)
    try:
        model.graph.sort()
    except ValueError as error:
        raise InputError("the ONNX graph has a cycle", "export the model again") from error
    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedOpsetsPass()(model)


def infer_types(model: ir.Model) -> None:
    """Needs a flat graph. Leaves a type, and what can be known of its shape, on each value that ONNX can infer."""
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)


def is_standard(node: ir.Node, *op_types: str) -> bool:
    """Whether the node is one of ONNX's own operators, and one of `op_types` if any are given."""
    return node.domain in ("", "ai.onnx") and (not op_types or node.op_type in op_types)


def inputs_of(node: ir.Node) -> list[ir.Value]:
    """Without the optional ones that are left out."""
    return [value for value in node.inputs if value is not None]


def subgraphs_of(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    """Inputs, initializers and node outputs, each once, without those of subgraphs."""
    yield from (value for value in graph.inputs if not value.is_initializer())
    yield from graph.initializers.values()
    for node in graph:
        yield from (value for value in node.outputs if value.name)
