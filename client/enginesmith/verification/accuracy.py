"""Pairing captures with the reference's samples, and scoring them."""

from __future__ import annotations

from enginesmith.verification.report import SampleResult
from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.captures import Captures
from enginesmith_shared.formats.manifest import Manifest
from enginesmith_shared.formats.npz import digest_arrays
from enginesmith_shared.formats.reference import Reference
from enginesmith_shared.scoring import Tolerance, score_outputs

_SAME_PREPARE = "verify with the reference from the same prepare as the ONNX and npz that were compiled"


def require_same_model(reference: Reference, manifest: Manifest) -> None:
    if reference.model_id != manifest.model_id:
        raise InputError(
            f"the reference is from another model: it is for {reference.model_id[:12]}, "
            f"and the bundle was built from {manifest.model_id[:12]}",
            _SAME_PREPARE,
            code="reference_mismatch",
        )


def score_captures(
    reference: Reference, captures: Captures, manifest: Manifest, tolerance: Tolerance
) -> tuple[SampleResult, ...]:
    """A result for each of the reference's samples that was run. Samples pair by their values, not their labels."""
    digests = [digest_arrays(each.sample.inputs) for each in reference.samples]
    runs = {}
    for run, outputs in zip(captures.report.samples, captures.outputs, strict=True):
        if run.inputs_sha256 not in digests:
            raise InputError(
                f"the reference is for other inputs: it has no sample equal to the bundle's {run.label}",
                _SAME_PREPARE,
                code="reference_mismatch",
            )
        runs[run.inputs_sha256] = run, outputs
    results = []
    for digest, expected in zip(digests, reference.samples, strict=True):
        if digest not in runs:
            continue
        run, outputs = runs[digest]
        scores = [] if run.error else score_outputs(expected.outputs, outputs, tolerance)
        results.append(
            SampleResult(
                label=expected.sample.label,
                also=expected.sample.also,
                input_shapes=run.input_shapes,
                sizes=manifest.sizes_of(run.input_shapes),
                passed=bool(scores) and all(score.passed for score in scores),
                outputs=tuple(scores),
                error=run.error,
                latency_ms=run.latency_ms,
                reference_latency_ms=expected.latency,
            )
        )
    return _with_gains(results, manifest)


def _with_gains(results: list[SampleResult], manifest: Manifest) -> tuple[SampleResult, ...]:
    top = manifest.sizes_at("max")
    padded = next((each.latency_ms for each in results if top and each.sizes == top), None)
    return tuple(
        each.model_copy(update={"gain_over_padding": padded.p50 / each.latency_ms.p50})
        if padded and each.latency_ms and each.latency_ms.p50
        else each
        for each in results
    )
