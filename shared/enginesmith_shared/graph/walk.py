"""Walking and naming the parts of a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from enginesmith_shared.analysis.records import NodeRef

MODULE_KEY = "enginesmith.module"
SHAPE_READERS = ("Shape", "Size")
RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def flat_copy(model: ir.Model, keep: Callable[[str, str], bool]) -> ir.Model:
    """A sorted copy that shares the weights, with its functions inlined but for the (domain, name) to `keep`.

    Raises `ValueError` for a graph that has a cycle, or reads a tensor that nothing makes.
    """
    try:
        copy = model.clone()
    except RuntimeError:  # cloning needs sorted nodes; a trip through protobuf does not
        copy = ir.serde.deserialize_model(ir.serde.serialize_model(model))
        _require_producers(copy)
    copy.graph.sort()
    if copy.functions:
        # A function that cannot be inlined stays a call.
        with contextlib.suppress(ValueError, ir.passes.PassError, ir.passes.PreconditionError):
            InlinePass(lambda function: not keep(function.domain, function.name))(copy)
    return copy


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and attribute.value is not None:
            found.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS and attribute.value is not None:
            found.extend(attribute.value)
    return found


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node, each after those of its subgraphs."""
    for node in graph:
        for body in subgraphs(node):
            yield from all_nodes(body)
        yield node


def operands(node: ir.Node) -> list[ir.Value]:
    """What a node reads: its inputs, and whatever its subgraphs take from the graphs around them."""
    values = [value for value in node.inputs if value is not None]
    for body in subgraphs(node):
        used = [*(value for inner in body for value in operands(inner)), *body.outputs]
        values.extend(value for value in used if value.graph is not body)
    return values


def live_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The graph's own nodes that an output depends on, in order."""
    needed = set(graph.outputs)
    live = []
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            needed.update(operands(node))
            live.append(node)
    return live[::-1]


def data_tensors(graph: ir.Graph, *, through_shapes: bool = False) -> set[ir.Value]:
    """The tensors whose values depend on those of the inputs, or with `through_shapes` on their sizes too."""
    found = {value for each in (graph, *graph.subgraphs()) for value in each.inputs if not value.is_initializer()}
    for node in all_nodes(graph):
        op_type = standard_op(node)
        reads_values = through_shapes or op_type not in SHAPE_READERS
        if op_type in RANDOM or (reads_values and not found.isdisjoint(operands(node))):
            found.update(node.outputs)
    return found


def standard_op(node: ir.Node) -> str | None:
    """The op type, for an operator of the standard domain."""
    return node.op_type if node.domain in ("", "ai.onnx") else None


def opset_of(model: ir.Model, domain: str = "") -> int:
    names = ("", "ai.onnx") if domain in ("", "ai.onnx") else (domain,)
    return next((model.opset_imports[name] for name in names if name in model.opset_imports), 1)


def node_ref(node: ir.Node) -> NodeRef:
    return NodeRef(
        name=node.name or next((f"the node that makes {value.name}" for value in node.outputs if value.name), "?"),
        op_type=standard_op(node) or f"{node.domain}::{node.op_type}",
        module=node.metadata_props.get(MODULE_KEY) or None,
    )


def _require_producers(model: ir.Model) -> None:
    for node in all_nodes(model.graph):
        for value in node.inputs:
            if value is not None and value.graph is None:
                raise ValueError(f"{node_ref(node)} reads {value.name}, which nothing in the graph makes")
    for value in model.graph.outputs:
        if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
            raise ValueError(f"nothing in the graph makes the output {value.name}")
