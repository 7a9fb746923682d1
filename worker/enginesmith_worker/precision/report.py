"""What a target can build, and what the manifest says was built."""

from __future__ import annotations

import onnx_ir as ir

from enginesmith_shared.errors import BuildError
from enginesmith_shared.formats.manifest import PrecisionReport
from enginesmith_shared.targets import Precision, Target
from enginesmith_worker.precision.operators import op_of
from enginesmith_worker.precision.plan import Plan

_FIRST_SM_WITH_BF16 = 80
_QUANTISING = ("QuantizeLinear", "DequantizeLinear")


def require_buildable(target: Target, precision: Precision) -> None:
    if precision == "bf16" and (target.backend == "cpu" or (target.sm or _FIRST_SM_WITH_BF16) < _FIRST_SM_WITH_BF16):
        raise BuildError(
            f"the target {target} cannot build bf16: it has no bfloat16 arithmetic",
            f"use fp16, fp32 or int8, or a target of sm_{_FIRST_SM_WITH_BF16} or later",
            code="unsupported_precision",
        )


def report_precision(model: ir.Model, plan: Plan, target: Target) -> PrecisionReport:
    """Counted in the graph as built, so that a model that came in low precision is reported as it is."""
    low = total = 0
    for graph in model.graphs():
        for value in graph.initializers.values():
            if (tensor := value.const_value) is None:
                continue
            positions = {position for node, position in value.uses() if op_of(node) in _QUANTISING}
            is_scale = bool(positions - {0})
            if not is_scale and (positions or tensor.dtype.is_floating_point()):
                total += tensor.size
                low += tensor.size if tensor.dtype.bitwidth < ir.DataType.FLOAT.bitwidth else 0
    return PrecisionReport(
        low_precision_weight_share=low / total if total else 0.0,
        kept_fp32=plan.kept,
        arithmetic_widened=target.backend == "cpu" and plan.precision == "fp16",
    )
