"""The `verify` function."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from enginesmith.verification.accuracy import require_same_model, score_captures
from enginesmith.verification.evidence import Evidence, measure_here, read_evidence
from enginesmith.verification.gates import gated_samples, latency_gate, regression_gate
from enginesmith.verification.render.html import render_html
from enginesmith.verification.render.junit import render_junit
from enginesmith.verification.render.markdown import render_markdown
from enginesmith.verification.report import GraphCheck, Outcome, Runner, SampleResult, VerifyReport
from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.captures import Captures
from enginesmith_shared.formats.reference import Reference, read_reference
from enginesmith_shared.scoring import TOLERANCES
from enginesmith_shared.system.files import StrPath, whole_files


def verify(
    reference: StrPath,
    bundle: StrPath,
    *,
    rel_l2: float | None = None,
    cosine: float | None = None,
    max_rel_error: float | None = None,
    max_error: float | None = None,
    max_latency_ms: float | None = None,
    baseline: StrPath | None = None,
    max_regression: float = 10,
    gate_at: Sequence[str] = (),
    junit: StrPath | None = None,
    html: StrPath | None = None,
    markdown: StrPath | None = None,
) -> VerifyReport:
    """Score `bundle` against `reference` at every sample. A failed verification is a result, not an exception.

    The keywords mirror the flags of `enginesmith verify`; `max_regression` is in percent.
    """
    limits = {"rel_l2": rel_l2, "cosine": cosine, "max_rel_error": max_rel_error, "max_error": max_error}
    _check_numbers({**limits, "max_latency_ms": max_latency_ms, "max_regression": max_regression})
    renderers: list[tuple[StrPath | None, Callable[[VerifyReport], str]]]
    renderers = [(junit, render_junit), (html, render_html), (markdown, render_markdown)]
    wanted = [(path, render) for path, render in renderers if path]
    _protect_inputs([path for path, _ in wanted], [reference, bundle, baseline])

    expected, evidence = read_reference(reference), read_evidence(bundle)
    old = read_evidence(baseline) if baseline else None
    manifest = evidence.manifest
    require_same_model(expected, manifest)
    inputs = [each.sample for each in expected.samples]
    evidence = measure_here(evidence, inputs)
    tolerance = TOLERANCES[manifest.precision].model_copy(
        update={name: limit for name, limit in limits.items() if limit is not None}
    )

    engine = _runner(evidence.engine) if evidence.engine else None
    samples = score_captures(expected, evidence.engine, manifest, tolerance) if evidence.engine else ()
    graph_check = None
    if evidence.graph and (scores := score_captures(expected, evidence.graph, manifest, tolerance)):
        graph_check = GraphCheck(runner=_runner(evidence.graph), passed=all(s.passed for s in scores), samples=scores)

    timed = gated_samples(samples, [gate_at] if isinstance(gate_at, str) else gate_at)
    gates = [latency_gate(timed, max_latency_ms)] if max_latency_ms is not None else []
    if old:
        gates.append(regression_gate(timed, engine, measure_here(old, inputs), max_regression))

    scored = graph_check.samples if graph_check else samples
    verdicts = [*(each.passed for each in scored), *(gate.passed for gate in gates)]
    outcome: Outcome = "failed" if False in verdicts else "passed" if samples and all(verdicts) else "not_measured"
    report = VerifyReport(
        passed=outcome == "passed",
        outcome=outcome,
        bundle=Path(bundle).name,
        target=manifest.target,
        precision=manifest.precision,
        precision_report=manifest.precision_report,
        tolerance=tolerance,
        engine=engine,
        reference=Runner(backend=expected.backend, device=expected.device),
        method=evidence.engine.report.method if evidence.engine else None,
        not_measured=evidence.not_measured,
        samples=samples,
        graph_check=graph_check,
        layers=evidence.engine.report.layers if evidence.engine else (),
        gates=tuple(gates),
        notices=tuple(dict.fromkeys(_notices(expected, evidence, scored))),
    )
    with whole_files(*(path for path, _ in wanted)) as staged:
        for file, (_, render) in zip(staged, wanted, strict=True):
            file.write_text(render(report), encoding="utf-8")
    return report


def _runner(captures: Captures) -> Runner:
    return Runner(backend=captures.report.backend, device=captures.report.device)


def _notices(reference: Reference, evidence: Evidence, scored: Sequence[SampleResult]) -> list[str]:
    notices = [*evidence.manifest.notices, *reference.skipped]
    done = {each.label for each in scored}
    missed = [each.sample.label for each in reference.samples if each.sample.label not in done]
    if evidence.engine and missed:
        notices.append(
            f"not scored, because the bundle was not run on them: {', '.join(missed)}. "
            "Compile with the ONNX and npz that prepare wrote to cover the whole range"
        )
    return notices


def _check_numbers(numbers: dict[str, float | None]) -> None:
    for name, number in numbers.items():
        top = 1 if name == "cosine" else math.inf
        if number is not None and not (0 <= number <= top and math.isfinite(number)):
            raise InputError(
                f"--{name.replace('_', '-')} is {number:g}",
                "give a number from 0 to 1" if name == "cosine" else "give a number that is 0 or more",
            )


def _protect_inputs(outputs: Sequence[StrPath], inputs: Sequence[StrPath | None]) -> None:
    read = {Path(path).expanduser().resolve() for path in inputs if path}
    for path in outputs:
        if Path(path).expanduser().resolve() in read:
            raise InputError(f"the report {path} would overwrite a file that verify reads", "give it another name")
