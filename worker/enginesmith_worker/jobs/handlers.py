"""The handler of each kind of job. It runs in a child process, under the worker's limits on time and memory."""

from __future__ import annotations

from collections.abc import Callable

from enginesmith_shared.protocol.reports import JobReport
from enginesmith_worker.jobs.build.bundle import run_build
from enginesmith_worker.jobs.measure import run_measure
from enginesmith_worker.jobs.task import JobTask

Handler = Callable[[JobTask, Callable[[str], None]], JobReport]
"""Writes the task's bundle, and tells the second argument each stage. Raises `EnginesmithError` to fail the job."""

HANDLERS: dict[str, Handler] = {
    "build": run_build,
    "measure": run_measure,
}
