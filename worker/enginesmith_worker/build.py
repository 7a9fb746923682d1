"""One build, from an ONNX file and its samples to a bundle. It runs in a child process of the worker."""

from __future__ import annotations

import platform
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import onnx

from enginesmith_shared import __version__, analysis
from enginesmith_shared.api import JobReport
from enginesmith_shared.bundle import write_bundle
from enginesmith_shared.captures import Captures, write_captures
from enginesmith_shared.graph_signature import resolve_model
from enginesmith_shared.manifest import BUILD_LOG, BUILT_ONNX, CAPTURES, GRAPH_CHECK, Manifest
from enginesmith_shared.onnx_files import load_onnx, save_onnx
from enginesmith_shared.targets import parse_target
from enginesmith_worker.build_log import log, logging_to
from enginesmith_worker.build_request import BuildRequest
from enginesmith_worker.builders import BuildTask, builder_for
from enginesmith_worker.measurement import check_graph, measure_engine, why_not_measured
from enginesmith_worker.passes import normalise
from enginesmith_worker.passes.inputs import with_output_shapes


def build_bundle(request: BuildRequest, on_stage: Callable[[str], None]) -> JobReport:
    """Write `request.output`. Raises `EnginesmithError` for a fault of the model, which a retry would not mend."""
    request.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".enginesmith-", dir=request.output.parent) as name:
        scratch = Path(name).absolute()
        members = scratch / "bundle"
        members.mkdir()
        with logging_to(members / BUILD_LOG):
            report = _build(request, scratch, members, on_stage)
        on_stage("packing")
        return report.model_copy(update={"manifest": write_bundle(request.output, members, report.manifest)})


def _build(request: BuildRequest, scratch: Path, members: Path, on_stage: Callable[[str], None]) -> JobReport:
    started = time.monotonic()
    options, target = request.options, parse_target(request.options.target)
    builder = builder_for(target.backend)
    built_by = builder.describe(target, request.gpu)
    log.info("enginesmith %s builds for %s in %s with %s", __version__, target, options.precision, built_by.version)
    if options.precision != "fp32":
        raise NotImplementedError

    on_stage("reading the model")
    source = load_onnx(request.onnx)
    resolved = resolve_model(source, request.npz)
    model, signature, samples = source.model, resolved.signature, resolved.samples
    plan = analysis.try_plan_memory(model, signature, options.precision, target.backend)
    notices = resolved.notices + normalise(model, signature, target.backend, options.precision)
    if not resolved.stamp:
        signature = with_output_shapes(signature, model)
    graph = (members if options.keep_onnx else scratch) / BUILT_ONNX
    save_onnx(model, graph)

    not_measured = why_not_measured(built_by, samples, request.gpu)
    checking: Future[Captures | None] | None = None
    if not_measured and samples:
        pool = ThreadPoolExecutor(1)
        checking = pool.submit(check_graph, graph, signature, samples)
        pool.shutdown(wait=False)
    on_stage("building")
    built = builder.build(
        BuildTask(
            graph,
            signature,
            samples,
            target,
            members,
            request.timing_cache,
            request.gpu,
            lambda text: on_stage(f"building {text}"),
        )
    )
    build_seconds = time.monotonic() - started
    captures = None
    if not not_measured:
        on_stage("measuring")
        captures = measure_engine(members / built.engine, built.signature, built_by, samples, options, request.gpu)
        write_captures(members / CAPTURES, captures)
    elif checking and (checked := checking.result()):
        write_captures(members / GRAPH_CHECK, checked)
    manifest = Manifest(
        **dict(built.signature),
        model_id=resolved.stamp.model_id if resolved.stamp else source.model_id(),
        target=str(target),
        precision=options.precision,
        built_by=built_by,
        tools={"enginesmith": __version__, "onnx": onnx.__version__, "python": platform.python_version()},
        engine=built.engine,
        not_measured=not_measured,
        notices=(*notices, *built.notices),
        memory_plan=plan,
        estimated_memory=analysis.figures_of(plan),
        builder_memory=built.memory,
        build_seconds=build_seconds,
    )
    return JobReport(manifest=manifest, captures=captures.report if captures else None)
