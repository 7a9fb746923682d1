"""Deciding which nodes go to low precision, and carrying that out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith_shared.errors import BuildError, InputError
from enginesmith_shared.formats.manifest import KeptNode
from enginesmith_shared.formats.samples import Sample, value_samples
from enginesmith_shared.formats.signature import Signature, describe_sizes
from enginesmith_shared.graph.inference import infer
from enginesmith_shared.graph.walk import KEEP_KEY, inputs_of, op_of, subgraphs
from enginesmith_shared.precisions import PRECISIONS, Precision
from enginesmith_worker.precision import floats, int8
from enginesmith_worker.precision.calibration import least_error_clips
from enginesmith_worker.precision.floats import FLOAT_TYPES
from enginesmith_worker.precision.hazards import find_hazards
from enginesmith_worker.precision.patterns import match_patterns
from enginesmith_worker.precision.spans import Spans, measure_spans


@dataclass(frozen=True)
class Plan:
    precision: Precision
    lowered: frozenset[str] = frozenset()
    """The names of the nodes that go to low precision."""
    kept: tuple[KeptNode, ...] = ()
    """The nodes that could, and do not."""
    spans: Spans = field(default_factory=dict)
    """In int8, the peak of an activation that is quantised is where it is clipped."""
    notices: tuple[str, ...] = ()

    def apply(self, model: ir.Model) -> None:
        """Needs the planned model or a clone. Leaves every value under its name, whether or not it is still used."""
        if PRECISIONS[self.precision].is_quantised:
            int8.quantise(model.graph, self.lowered, self.spans)
        elif self.precision in FLOAT_TYPES:
            floats.narrow(model.graph, self.lowered, FLOAT_TYPES[self.precision])


def plan_precision(
    model: ir.Model,
    signature: Signature,
    samples: Sequence[Sample],
    precision: Precision,
    keep_fp32: Sequence[str],
    scratch: Path,
) -> Plan:
    """Needs a normalised model. For a low precision, leaves its constants as initializers and types on its values."""
    if not PRECISIONS[precision].is_low:
        return Plan(precision)
    samples = [sample for sample in samples if not sample.held_out]
    if PRECISIONS[precision].is_quantised and not samples:
        raise InputError(f"{precision} takes its scales from sample inputs, and there is no npz", "pass --npz")
    graph = model.graph
    reasons = match_patterns(graph, keep_fp32)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _bypass_weight_aliases(graph)
    infer(model)
    stated = _stated_values(samples, signature) if samples else []
    spans = measure_spans(model, samples, scratch, stated) if samples else {}

    if PRECISIONS[precision].is_quantised:
        candidates = [node for node in graph if int8.can_quantise(node)]
        hazards = {node: reason for node in candidates if (reason := int8.why_no_scale(node, spans))}
    else:
        dtype, opset = FLOAT_TYPES[precision], model.opset_imports.get("", 1)
        candidates = [node for node in graph if floats.can_narrow(node, dtype, opset)]
        hazards = find_hazards(graph, spans, dtype)
    for node in candidates:
        if reason := _structural_reason(node, precision) or hazards.get(node):
            reasons.setdefault(node, reason)
    listed = set(candidates)
    for node in graph:
        if subgraphs(node):
            listed.add(node)
            reasons.setdefault(node, "the values inside its subgraphs cannot be probed")

    lowered = frozenset(str(node.name) for node in candidates if node not in reasons)
    kept = tuple(
        KeptNode(name=str(node.name), op_type=node.op_type, reason=reasons[node])
        for node in graph
        if node in listed and node in reasons
    )
    if PRECISIONS[precision].is_quantised and lowered:
        activations = {str(inputs_of(node)[0].name) for node in candidates if node not in reasons}
        clips = least_error_clips(model, samples, {name: spans[name].peak for name in activations}, scratch, stated)
        spans |= {name: replace(spans[name], peak=clip) for name, clip in clips.items()}
    notices = _coverage_notices(signature, samples, precision)
    if not lowered:
        notices.append(_nothing_lowered(model, precision, bool(kept)))
    return Plan(precision, lowered, kept, spans, tuple(notices))


def _stated_values(samples: Sequence[Sample], signature: Signature) -> list[Sample]:
    """Samples at the bounds that the stamp gives its inputs' values, for an npz that prepare did not write."""
    labels = {sample.label for sample in samples}
    return [sample for sample in value_samples(samples[0], signature) if sample.label not in labels]


def _bypass_weight_aliases(graph: ir.Graph) -> None:
    """Older exporters reach a shared weight through an Identity."""
    for node in graph:
        if op_of(node) == "Identity" and inputs_of(node)[0].is_initializer():
            for user, position in list(node.outputs[0].uses()):
                user.replace_input_with(position, node.inputs[0])


def _structural_reason(node: ir.Node, precision: Precision) -> str | None:
    if KEEP_KEY in node.metadata_props:
        return "the model, or the rewrite that made it, marks it to stay in fp32"
    if any(op_of(value.producer()) == "DequantizeLinear" for value in inputs_of(node)):
        return "the model quantises it already"
    if op_of(node) in PRECISIONS[precision].unbuildable:
        return f"TensorRT for RTX cannot build it in {precision}"
    return None


def _coverage_notices(signature: Signature, samples: Sequence[Sample], precision: Precision) -> list[str]:
    if not samples:
        return [f"there is no npz, so only constants were checked against the range of {precision}; pass --npz"]
    sampled = [signature.sizes_of(sample.shapes) for sample in samples]
    largest = {symbol: max(sizes[symbol] for sizes in sampled) for symbol in signature.profiles[0]}
    short = {symbol: size for symbol, size in largest.items() if size < signature.range_of(symbol).max}
    if not short:
        return []
    return [f"the npz reaches only {describe_sizes(short)}, so values at larger sizes were not checked for {precision}"]


def _nothing_lowered(model: ir.Model, precision: Precision, some_kept: bool) -> str:
    if some_kept:
        return f"every node is kept in fp32, so this {precision} build computes nothing in {precision}"
    if PRECISIONS[precision].is_quantised and not any(op_of(node) == "DequantizeLinear" for node in model.graph):
        raise BuildError(
            "int8 has nothing to quantise: the model has no Conv, ConvTranspose, Gemm or MatMul with fp32 weights",
            "compile it in fp32 or fp16",
            code="unsupported_precision",
        )
    return f"the model has no fp32 node that can run in {precision}, so it is built in its own types"
