"""The job that runs a finished bundle's engine on other samples, and returns the bundle with those captures."""

from __future__ import annotations

import shutil
from collections.abc import Callable

from enginesmith_runtime.devices import require_can_run
from enginesmith_runtime.measure import capture
from enginesmith_runtime.session import Session
from enginesmith_shared.backends import BACKENDS
from enginesmith_shared.errors import BuildError
from enginesmith_shared.formats.bundle import unpack_bundle, with_members
from enginesmith_shared.formats.captures import write_captures
from enginesmith_shared.formats.manifest import BUILD_LOG, CAPTURES, GRAPH_CHECK
from enginesmith_shared.formats.samples import fit_samples, read_samples, samples_for
from enginesmith_shared.protocol.fleet import WorkerTarget
from enginesmith_shared.protocol.loading import installed_plugins, runs
from enginesmith_shared.protocol.reports import JobReport
from enginesmith_shared.protocol.specs import MeasureSpec
from enginesmith_shared.targets import parse_target
from enginesmith_worker.build_log import log, logging_to
from enginesmith_worker.builders import builder_for
from enginesmith_worker.builders.trt.plugins import permitted_files, permitted_libraries
from enginesmith_worker.jobs.build.measurement import logged
from enginesmith_worker.jobs.task import JobTask


def run_measure(task: JobTask, on_stage: Callable[[str], None]) -> JobReport:
    spec = task.spec
    assert isinstance(spec, MeasureSpec)
    bundle, npz = (task.inputs / path for path in spec.blobs())
    members = task.output
    on_stage("unpacking")
    manifest = unpack_bundle(bundle, members)
    spec.check_manifest(manifest)
    samples = fit_samples(read_samples(npz, [each.name for each in manifest.inputs]), manifest)
    backend = manifest.built_by.backend
    if BACKENDS[backend].on_gpu and task.gpu is None:
        raise BuildError("this worker has no GPU to run the engine on", "measure it again once a worker has one")
    plugins = permitted_files(dict.fromkeys(each.sha256 for each in manifest.built_by.plugin_libraries))
    require_can_run(manifest.built_by, task.gpu or 0, plugins)
    for earlier in (CAPTURES, GRAPH_CHECK):
        shutil.rmtree(members / earlier, ignore_errors=True)

    on_stage("measuring")
    with logging_to(members / BUILD_LOG):
        log.info("measuring the bundle %s again", spec.bundle)
        samples = samples_for(manifest.precision, samples)
        with Session(
            manifest, backend, members / manifest.engine, gpu=task.gpu or 0, built_by=manifest.built_by, plugins=plugins
        ) as session:
            captures = logged(capture(session, samples, benchmark=True, profile_layers=True))
    write_captures(members / CAPTURES, captures)

    on_stage("packing")
    manifest = with_members(manifest.model_copy(update={"not_measured": None}), members)
    return JobReport(manifest=manifest, captures=captures.report)


def loading_features(offered: WorkerTarget, gpu: int | None) -> frozenset[str]:
    """Which finished engines of this target the worker can load."""
    target = parse_target(offered.target)
    if offered.memory_bytes is None or not target.info.on_gpu:
        return frozenset()
    installed = installed_plugins(sha256 for sha256, file in permitted_libraries().items() if file)
    return runs(builder_for(target.backend).describe(target, gpu)) | installed
