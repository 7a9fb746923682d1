"""The quick checks: what a target cannot take, known from tables, with no builder installed."""

from __future__ import annotations

import logging
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from enginesmith_shared import sparse
from enginesmith_shared.analysis.records import Finding
from enginesmith_shared.analysis.support import tensorrt_limits
from enginesmith_shared.analysis.support.tensorrt_limits import Limit
from enginesmith_shared.errors import BuildError
from enginesmith_shared.formats.graph_signature import graph_inputs
from enginesmith_shared.graph.walk import (
    data_tensors,
    flat_copy,
    live_nodes,
    node_ref,
    opset_of,
    standard_op,
    subgraphs,
)
from enginesmith_shared.targets import Precision, Target

_MOST_NAMED = 10
ORT_EXTRA_OPERATORS = frozenset({
    "Affine", "Crop", "DisentangledAttention_TRT", "DynamicSlice", "EfficientNMS_TRT", "GRUUnit", "GivenTensorFill",
    "ImageScaler", "MemcpyFromHost", "MemcpyToHost", "MultilevelCropAndResize_TRT", "ParametricSoftplus",
    "PyramidROIAlign_TRT", "Scale", "ScaledTanh", "SimplifiedLayerNormalization",
})  # fmt: skip
"""What ONNX Runtime adds to the standard domain."""


def check_support(model: ir.Model, target: Target, precision: Precision) -> None:
    """Raise `BuildError`, naming the nodes, for a model that the target's builder is certain to refuse."""
    try:
        findings = [finding for finding in find_unsupported(model, target, precision) if finding.certain]
    except ValueError:
        logging.getLogger("enginesmith.analysis").debug("the graph is left to the builder", exc_info=True)
        return
    if not findings:
        return
    lines = [f"  {finding}" for finding in findings[:_MOST_NAMED]]
    if len(findings) > _MOST_NAMED:
        lines.append(f"  and {len(findings) - _MOST_NAMED} more, which enginesmith inspect --arch-spec {target} lists")
    raise BuildError(
        "\n".join([f"{target} cannot take this model:", *lines]),
        "\nhint: ".join(dict.fromkeys(finding.remedy for finding in findings[:_MOST_NAMED])),
        code="unsupported_operator",
    )


def find_unsupported(model: ir.Model, target: Target, precision: Precision = "fp32") -> list[Finding]:
    """Looks inside functions and subgraphs, and skips nodes that no output needs.

    Raises `ValueError` for a graph that is not valid.
    """
    flat = flat_copy(model, keep=lambda domain, name: domain == sparse.DOMAIN)
    findings = [] if target.backend == "cpu" else list(_model_findings(flat, target, precision))
    varying = data_tensors(flat.graph, through_shapes=True)
    for node, runs in _needed_nodes(flat.graph, varying):
        if node.op_identifier() not in flat.functions:
            findings += _node_findings(node, flat, target, runs)
    return findings


def _model_findings(model: ir.Model, target: Target, precision: Precision) -> Iterator[Finding]:
    """What TensorRT cannot take, apart from single nodes."""
    if limit := tensorrt_limits.opset_limit(opset_of(model), target):
        yield Finding(kind="opset", **vars(limit))
    limits = list(tensorrt_limits.precision_limits(model, target, precision))
    for value in graph_inputs(model):
        limits += _type_limits(value.dtype, f"the input {value.name}")
    for kind, values in (("input", graph_inputs(model)), ("output", model.graph.outputs)):
        limits += [
            Limit(f"the {kind} {value.name} is float64, which TensorRT would turn into float32", "make it float32")
            for value in values
            if value.dtype == ir.DataType.DOUBLE
        ]
    yield from (Finding(kind="type", **vars(limit)) for limit in limits)


def _needed_nodes(graph: ir.Graph, varying: set[ir.Value], runs: bool = True) -> Iterator[tuple[ir.Node, bool]]:
    """Each node, and whether it is sure to reach the builder: a branch on a constant may be dropped."""
    for node in live_nodes(graph):
        yield node, runs
        is_settled = standard_op(node) == "If" and varying.isdisjoint(node.inputs)
        for body in subgraphs(node):
            yield from _needed_nodes(body, varying, runs and not is_settled)


def _node_findings(node: ir.Node, model: ir.Model, target: Target, runs: bool) -> Iterator[Finding]:
    if target.backend == "cpu":
        limits = {"operator": list(_unknown_to_onnxruntime(node, model))}
    else:
        limits = {"operator": list(tensorrt_limits.operator_limits(node, target)), "type": list(_node_types(node))}
    for kind, each in limits.items():
        for limit in each:
            fields = {**vars(limit), "certain": limit.certain and runs}
            yield Finding.model_validate({"kind": kind, "node": node_ref(node), **fields})


def _node_types(node: ir.Node) -> Iterator[Limit]:
    """A type is reported where it enters the graph, and not again at each node that it passes through."""
    if standard_op(node) == "Cast":
        yield from _type_limits(ir.DataType(node.attributes.get_int("to") or 0), "the result")
    inputs = [value for value in node.inputs if value is not None]
    if node.op_type in tensorrt_limits.NO_UINT8 and any(value.dtype == ir.DataType.UINT8 for value in inputs):
        yield Limit("TensorRT takes uint8 in and out, but does not compute in it", "cast it to float or int32 first")
    for value in inputs:
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            yield from _type_limits(tensor.dtype, f"the constant {value.name}")


def _type_limits(dtype: ir.DataType | None, subject: str) -> Iterator[Limit]:
    if dtype in tensorrt_limits.TYPES:
        remedy = "use int32 or int64" if "INT" in dtype.name else "convert it to real numbers outside the model"
        yield Limit(f"{subject} is {dtype.name.lower()}, which TensorRT does not have", remedy)


def _unknown_to_onnxruntime(node: ir.Node, model: ir.Model) -> Iterator[Limit]:
    domain = "" if standard_op(node) else node.domain
    if domain.startswith(("com.microsoft", "com.ms.")) or onnx.defs.has(node.op_type, domain):
        return
    if domain or node.op_type not in ORT_EXTRA_OPERATORS:
        yield Limit(
            f"ONNX Runtime has no {node_ref(node).op_type}",
            "write it with standard operators, or give it a body as an ONNX function",
            certain=bool(domain) or opset_of(model) <= onnx.defs.onnx_opset_version(),
        )
