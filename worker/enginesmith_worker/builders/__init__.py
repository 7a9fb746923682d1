"""The backends that turn a graph into an engine."""

from __future__ import annotations

import importlib
from contextlib import suppress

from enginesmith_shared import analysis
from enginesmith_shared.errors import EnginesmithError
from enginesmith_shared.protocol.rest import WorkerTarget
from enginesmith_shared.targets import Backend
from enginesmith_worker.builders.base import Builder, BuildTask, Built
from enginesmith_worker.builders.cpu import CpuBuilder
from enginesmith_worker.builders.trt.builder import TensorRTBuilder

__all__ = ["BuildTask", "Builder", "Built", "builder_for", "local_targets", "preload", "register_builder"]

_builders: dict[Backend, Builder] = {
    "cpu": CpuBuilder(),
    "tensorrt": TensorRTBuilder("tensorrt"),
    "rtx": TensorRTBuilder("rtx"),
}


def register_builder(backend: Backend, builder: Builder) -> None:
    """Replace the builder of a backend, in this process."""
    _builders[backend] = builder


def builder_for(backend: Backend) -> Builder:
    return _builders[backend]


def local_targets(gpu: int | None) -> list[WorkerTarget]:
    """What the installed backends build for with that GPU, or with none."""
    targets = []
    for builder in _builders.values():
        with suppress(EnginesmithError):
            targets += builder.targets(gpu)
    return targets


def preload() -> None:
    """Import what a build needs, so that a child started ahead of its job does not make the job wait."""
    for module in ("enginesmith_worker.jobs.build.bundle", "enginesmith_shared.analysis.memory.plan"):
        importlib.import_module(module)
    analysis.shape_fn("", "Relu")  # the first look-up loads every operator's functions
    for builder in _builders.values():
        with suppress(EnginesmithError):
            builder.preload()
