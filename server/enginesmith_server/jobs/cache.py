"""The build cache.

Its key has two halves. The request's half, `JobSpec.cache_key`, is known at submission. The worker's half, its
toolchain, is known only once a worker takes the build, so a result is reused when a worker that would get the request
today has the toolchain that made it.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, Row, select

from enginesmith_server.db.tables import builds
from enginesmith_server.fleet.registry import Requirements, WorkerRegistry
from enginesmith_shared.protocol.rest import JobState


def reusable_build(sql: Connection, registry: WorkerRegistry, key: str, gone: Collection[str]) -> Row[Any] | None:
    """A finished build, else one in flight, whose result is what a new one would give. `gone` lists lost bundles."""
    usable = builds.c.state.not_in([JobState.FAILED.value, JobState.CANCELLED.value])
    columns = [column for column in builds.c if column is not builds.c.report]
    query = select(*columns).where(builds.c.spec_key == key, usable).order_by(builds.c.created_at.desc())
    candidates = [build for build in sql.execute(query) if build.artifact not in gone and _is_current(build, registry)]
    return min(candidates, key=lambda build: build.state != JobState.SUCCEEDED, default=None)


def _is_current(build: Row[Any], registry: WorkerRegistry) -> bool:
    return bool(build.state == JobState.QUEUED or build.toolchain in registry.toolchains(Requirements.of(build)))
