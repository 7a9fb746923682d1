"""The sparse operators as ONNX nodes: their attributes, their functions, and their replacement by standard nodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import onnx_ir as ir

from enginesmith_shared.errors import FormatVersionError, InputError
from enginesmith_shared.graph.writer import Tensor, Writer
from enginesmith_shared.sparse import exact, padded
from enginesmith_shared.sparse.geometry import Grid, Window
from enginesmith_shared.targets import Backend, Precision

DOMAIN = "enginesmith.sparse"
VERSION = 1
_BODIES = {
    "Voxels": "voxels",
    "Neighbours": "neighbours",
    "Resample": "resample",
    "Invert": "invert",
    "Conv": "conv",
    "MaxPool": "max_pool",
    "Dense": "dense",
}
"""Each operator's function in `padded` and in `exact`. Those give its inputs and outputs."""
_FLAGS = ("ordered", "channels_first")


def kind_of(node: ir.Node) -> str | None:
    """A sparse node's operator, without the number that tells apart functions with different bodies."""
    return node.op_type.partition("_")[0] if node.domain == DOMAIN else None


def attributes_for(*parts: Grid | Window, **flags: bool) -> dict[str, Any]:
    fields = {name: value for part in parts for name, value in asdict(part).items()} | flags
    return {name: list(value) if isinstance(value, tuple) else int(value) for name, value in fields.items()}


def settings_of(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `attributes_for`: the keyword arguments of a body."""
    settings: dict[str, Any] = {name: bool(attributes[name]) for name in _FLAGS if name in attributes}
    if "shape" in attributes:
        settings["grid"] = Grid(attributes["batch"], tuple(attributes["shape"]))
    if "kernel" in attributes:
        kernel, stride, padding, dilation = (
            tuple(attributes[name]) for name in ("kernel", "stride", "padding", "dilation")
        )
        settings["window"] = Window(kernel, stride, padding, dilation, bool(attributes["transposed"]))
    return settings


def node_settings(node: ir.Node) -> dict[str, Any]:
    return settings_of({name: attribute.value for name, attribute in node.attributes.items()})


def add_functions(model: ir.Model) -> None:
    """Define each sparse node by a function with a standard body.

    Bodies that differ get numbered names, not overloads, because TensorRT's parser finds a function by name alone.
    """
    names: dict[str, dict[str, str]] = {}
    for node in model.graph:
        if kind := kind_of(node):
            known, settings = names.setdefault(kind, {}), repr(node_settings(node))
            node.op_type = known.setdefault(settings, f"{kind}_{len(known) + 1}" if known else kind)
            if node.op_identifier() not in model.functions:
                model.functions[node.op_identifier()] = _function(node, kind, model.opset_imports[""])
            model.opset_imports[DOMAIN] = VERSION


def lower(model: ir.Model, backend: Backend, precision: Precision = "fp32") -> None:
    """Replace the sparse nodes with standard ones, in place and without reading a weight.

    ONNX Runtime gets exact sizes in fp32. In a lower precision it gets TensorRT's graph, so that it rounds where
    TensorRT would.
    """
    if DOMAIN not in model.opset_imports:
        return
    if model.opset_imports[DOMAIN] > VERSION:
        raise FormatVersionError("the model's sparse operators come from a newer release", "upgrade enginesmith")
    bodies = exact if (backend, precision) == ("cpu", "fp32") else padded
    writer = Writer()
    maps: dict[ir.Value, exact.PairMap] = {}
    nodes = [node for node in model.graph if node.domain == DOMAIN]
    for node in nodes:
        writer.begin(node.name or node.op_type, node.metadata_props)
        try:
            inputs = [maps.get(value) or Tensor(writer, value) for value in node.inputs if value]
            results = getattr(bodies, _BODIES[str(kind_of(node))])(*inputs, **node_settings(node))
        except (KeyError, TypeError, ValueError, AssertionError) as error:
            raise InputError(
                f"the sparse node {node.name} ({node.op_type}) is not as prepare wrote it",
                "run enginesmith prepare on the PyTorch model again",
            ) from error
        model.graph.insert_before(node, writer.take())
        for value, result in zip(node.outputs, results, strict=True):
            if isinstance(result, Tensor):
                _substitute(value, result.value)
            else:
                maps[value] = result
    model.graph.remove(nodes, safe=True)
    for identifier in [identifier for identifier in model.functions if identifier[0] == DOMAIN]:
        del model.functions[identifier]
    del model.opset_imports[DOMAIN]


def _substitute(old: ir.Value, new: ir.Value) -> None:
    new.name, new.shape = old.name, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def _function(node: ir.Node, kind: str, opset: int) -> ir.Function:
    writer = Writer()
    writer.begin(kind, {})
    inputs = [ir.Value(name=f"input_{index}", type=value.type) for index, value in enumerate(node.inputs) if value]
    results = getattr(padded, _BODIES[kind])(*(Tensor(writer, value) for value in inputs), **node_settings(node))
    body = ir.Graph(inputs, [result.value for result in results], nodes=writer.take(), opset_imports={"": opset})
    for value in [*inputs, *(value for each in body for value in each.outputs)]:
        value.type = None  # one function serves features of any type
    declared = [ir.Attr(name, attribute.type, None) for name, attribute in node.attributes.items()]
    return ir.Function(DOMAIN, node.op_type, graph=body, attributes=declared)
