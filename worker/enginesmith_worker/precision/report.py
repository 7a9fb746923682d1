"""What the manifest says of the precision that was built."""

from __future__ import annotations

import onnx_ir as ir

from enginesmith_shared.formats.manifest import PrecisionReport
from enginesmith_shared.graph.walk import op_of
from enginesmith_shared.targets import Target
from enginesmith_worker.precision.floats import FLOAT_TYPES
from enginesmith_worker.precision.plan import Plan

_QUANTISING = ("QuantizeLinear", "DequantizeLinear")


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
        arithmetic_widened=not target.info.on_gpu and plan.precision in FLOAT_TYPES,
    )
