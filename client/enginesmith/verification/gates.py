"""Latency gates: a fixed limit, and a limit relative to an older bundle. Both judge the p50."""

from __future__ import annotations

from collections.abc import Sequence

from enginesmith.verification.evidence import Evidence
from enginesmith.verification.report import Gate, Runner, SampleResult
from enginesmith_shared.errors import InputError

_UNMEASURED = "no latency was measured"


def gated_samples(samples: Sequence[SampleResult], labels: Sequence[str]) -> list[tuple[SampleResult, float]]:
    """The timed samples that `labels` name, or all of them, each with its p50."""
    known = [label for each in samples for label in (each.label, *each.also)]
    for label in labels:
        if samples and label not in known:
            raise InputError(f"--gate-at: there is no sample {label!r}", f"the samples are {', '.join(known)}")
    named = [each for each in samples if not labels or {each.label, *each.also} & set(labels)]
    return [(each, each.latency_ms.p50) for each in named if each.latency_ms]


def latency_gate(timed: Sequence[tuple[SampleResult, float]], limit_ms: float) -> Gate:
    if not timed:
        return Gate(name="latency", passed=None, detail=_UNMEASURED)
    slowest, p50 = max(timed, key=lambda pair: pair[1])
    detail = f"p50 is {p50:.4g} ms at {slowest.where}, and the limit is {limit_ms:g} ms"
    return Gate(name="latency", passed=p50 <= limit_ms, detail=detail)


def regression_gate(
    timed: Sequence[tuple[SampleResult, float]], engine: Runner | None, baseline: Evidence, allowed_percent: float
) -> Gate:
    if not timed or engine is None:
        return Gate(name="regression", passed=None, detail=_UNMEASURED)
    runs = [run for run in baseline.engine.report.samples if run.latency_ms] if baseline.engine else []
    if not baseline.engine or not runs:
        raise InputError(f"the baseline {baseline.path} holds no latency", "use a bundle that was benchmarked")
    if (device := baseline.engine.report.device) != engine.device:
        raise InputError(
            f"the baseline was measured on another device: {device}, and this bundle on {engine.device}",
            "build the baseline again on the same kind of worker",
            code="baseline_mismatch",
        )
    changes = []
    for sample, p50 in timed:
        same_shape = [run for run in runs if run.input_shapes == sample.input_shapes]
        match = min(same_shape, key=lambda run: run.label != sample.label, default=None)
        if match and match.latency_ms and match.latency_ms.p50:
            changes.append((100 * (p50 / match.latency_ms.p50 - 1), match.latency_ms.p50, p50, sample.where))
    if not changes:
        raise InputError(
            f"the baseline {baseline.path} was measured at none of this bundle's input shapes",
            "prepare both with the same example or ranges",
            code="baseline_mismatch",
        )
    percent, old, new, where = max(changes)
    detail = (
        f"p50 went from {old:.4g} to {new:.4g} ms ({percent:+.1f}%) at {where}, and {allowed_percent:g}% is allowed"
    )
    return Gate(name="regression", passed=percent <= allowed_percent, detail=detail)
