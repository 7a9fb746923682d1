"""`enginesmith explain`: the worker's precision passes, run here, and their findings in words."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from enginesmith import terminal
from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.signature import describe_shapes
from enginesmith_shared.system.files import StrPath
from enginesmith_shared.targets import parse_precision
from enginesmith_worker.precision import explain as worker

_KEPT_SHOWN = 10


def explain(
    onnx: StrPath,
    npz: StrPath,
    *,
    precision: str = "fp16",
    keep_fp32: Sequence[str] = (),
    on_stage: Callable[[str], None] = lambda text: None,
) -> worker.Explanation:
    parsed = parse_precision(precision)
    if parsed == "fp32":
        raise InputError("explain compares a low precision with fp32", "pass --precision fp16, bf16 or int8")
    return worker.explain(Path(onnx), Path(npz), parsed, keep_fp32, on_stage)


def render(found: worker.Explanation) -> str:
    """The last line of a failure holds the flags alone, ready to paste."""
    precision, lines = found.precision, _kept_lines(found)
    if not found.failure or not found.departure:
        samples = "the one sample" if found.samples == 1 else f"all {found.samples} samples"
        return "\n".join([*lines, f"{precision} with real rounding is within tolerance of fp32 on {samples}."])
    failure, departure = found.failure, found.departure
    module = f" in module {departure.module}" if departure.module else ""
    if departure.rel_l2 is None:
        error = "its output is no longer finite, or changes size"
    else:
        error = f"its output has relative L2 error {departure.rel_l2:.3g}"
    remaining = f"{found.low_precision_nodes} {'node stays' if found.low_precision_nodes == 1 else 'nodes stay'}"
    findings = [
        f"{precision} fails on the {failure.sample} sample ({describe_shapes(failure.input_shapes)}): "
        f"output {failure.name}: {failure.problem}",
        f"It first departs from fp32 at node {departure.node} ({departure.op_type}){module}: {error}",
        f"With these flags to compile, every sample passes, and {remaining} in {precision}:",
        "  " + shlex.join(word for pattern in found.keep_fp32 for word in ("--keep-fp32", pattern)),
    ]
    return "\n".join([*lines, *map(terminal.one_line, findings)])


def _kept_lines(found: worker.Explanation) -> list[str]:
    if not found.kept_fp32:
        return []
    rows = [(node.name, node.op_type, node.reason) for node in found.kept_fp32[:_KEPT_SHOWN]]
    lines = [terminal.table(("Kept in fp32 already", "Operator", "Why"), rows)]
    if len(found.kept_fp32) > _KEPT_SHOWN:
        lines.append(f"and {len(found.kept_fp32) - _KEPT_SHOWN} more, which --json lists")
    return [*lines, ""]
