"""Running what was built: the engine where this machine can, and otherwise the builder's graph on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from enginesmith_runtime.devices import why_cannot_run
from enginesmith_runtime.measure import capture
from enginesmith_runtime.session import Session
from enginesmith_shared.api import BuildOptions
from enginesmith_shared.captures import Captures
from enginesmith_shared.errors import EnginesmithError
from enginesmith_shared.manifest import BuiltBy
from enginesmith_shared.samples import Sample
from enginesmith_shared.signature import Signature, describe_shapes
from enginesmith_worker.build_log import log


def why_not_measured(built_by: BuiltBy, samples: Sequence[Sample], gpu: int | None) -> str | None:
    if not samples:
        return "it was compiled without an npz, so there were no inputs to run it on"
    if built_by.backend == "cpu":
        return None
    if gpu is None:
        return "the worker that built it has no GPU"
    reason = why_cannot_run(built_by, gpu)
    return f"the worker that built it could not run it: {reason}" if reason else None


def measure_engine(
    engine: Path,
    signature: Signature,
    built_by: BuiltBy,
    samples: Sequence[Sample],
    options: BuildOptions,
    gpu: int | None,
) -> Captures:
    with Session(signature, built_by.backend, engine, gpu=gpu or 0) as session:
        captures = capture(session, samples, benchmark=options.benchmark, profile_layers=options.profile_layers)
    for run in captures.report.samples:
        outcome = run.error or (f"p50 {run.latency_ms.p50:.3f} ms" if run.latency_ms else "ran")
        log.info("%s (%s): %s", run.label, describe_shapes(run.input_shapes), outcome)
    return captures


def check_graph(graph: Path, signature: Signature, samples: Sequence[Sample]) -> Captures | None:
    """The graph's outputs on the CPU, untimed. None for a graph that ONNX Runtime cannot load."""
    try:
        with Session(signature, "cpu", graph) as session:
            return capture(session, samples, benchmark=False, profile_layers=False)
    except EnginesmithError as error:
        log.warning("the graph cannot be checked on the CPU: %s", error.message)
        return None
