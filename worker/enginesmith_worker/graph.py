"""From the uploaded files to the graph that a builder is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith_shared import analysis
from enginesmith_shared.analysis.records import MemoryPlan
from enginesmith_shared.graph_signature import resolve_model
from enginesmith_shared.manifest import PrecisionReport
from enginesmith_shared.onnx_files import load_onnx
from enginesmith_shared.samples import Sample
from enginesmith_shared.signature import Signature
from enginesmith_shared.targets import Target
from enginesmith_worker.build_log import log
from enginesmith_worker.build_request import BuildRequest
from enginesmith_worker.passes import normalise
from enginesmith_worker.passes.inputs import with_output_shapes
from enginesmith_worker.precision.plan import Plan, plan_precision
from enginesmith_worker.precision.report import report_precision


@dataclass(frozen=True)
class Graph:
    """A model in its precision, and all that was learnt on the way."""

    model: ir.Model
    model_id: str
    signature: Signature
    samples: Sequence[Sample]
    plan: Plan
    precision_report: PrecisionReport
    memory_plan: MemoryPlan | None
    notices: tuple[str, ...]


def make_graph(request: BuildRequest, target: Target, scratch: Path, on_stage: Callable[[str], None]) -> Graph:
    precision = request.options.precision
    on_stage("reading the model")
    source = load_onnx(request.onnx)
    resolved = resolve_model(source, request.npz)
    model, signature, samples = source.model, resolved.signature, resolved.samples
    memory_plan = analysis.try_plan_memory(model, signature, precision, target.backend)
    notices = resolved.notices + normalise(model, signature, target.backend, precision)
    if not resolved.stamp:
        signature = with_output_shapes(signature, model)

    if precision != "fp32":
        on_stage(f"converting to {precision}")
    plan = plan_precision(model, signature, samples, precision, request.options.keep_fp32, scratch)
    plan.apply(model)
    common.RemoveUnusedNodesPass()(model)
    report = report_precision(model, plan, target)
    for node in plan.kept:
        log.info("kept in fp32: %s (%s): %s", node.name, node.op_type, node.reason)
    share = f"{report.low_precision_weight_share:.1%} of the weights are in low precision"
    if precision != "fp32":
        log.info("%d nodes in %s, %d kept in fp32; %s", len(plan.lowered), precision, len(plan.kept), share)
    elif report.low_precision_weight_share:
        notices.append(f"fp32 leaves the model's own types as they are, and {share}")

    model_id = resolved.stamp.model_id if resolved.stamp else source.model_id()
    return Graph(model, model_id, signature, samples, plan, report, memory_plan, (*notices, *plan.notices))
