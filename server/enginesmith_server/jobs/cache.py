"""The build cache.

Its key has two halves. The request's half, `spec_key`, is known at submission. The worker's half, its toolchain, is
known only once a worker takes the build, so a result is reused when a worker that would get the request today has the
toolchain that made it.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, Row, select

import enginesmith_shared
from enginesmith_server.db.database import key_of
from enginesmith_server.db.tables import builds
from enginesmith_server.fleet.registry import WorkerRegistry
from enginesmith_shared.protocol.rest import BuildSpec, JobState


def spec_key(spec: BuildSpec) -> str:
    """The hash of the ONNX covers its graph, embedded weights and ranges. A field added to the spec joins the key."""
    fields = spec.model_dump(mode="json") | {"keep_fp32": sorted(set(spec.keep_fp32))}
    return key_of(json.dumps([enginesmith_shared.__version__, fields], sort_keys=True))


def reusable_build(sql: Connection, registry: WorkerRegistry, key: str, gone: Collection[str]) -> Row[Any] | None:
    """A finished build, else one in flight, whose result is what a new one would give. `gone` lists lost bundles."""
    usable = builds.c.state.not_in([JobState.FAILED.value, JobState.CANCELLED.value])
    columns = [column for column in builds.c if column is not builds.c.report]
    query = select(*columns).where(builds.c.spec_key == key, usable).order_by(builds.c.created_at.desc())
    candidates = [build for build in sql.execute(query) if build.artifact not in gone and _is_current(build, registry)]
    return min(candidates, key=lambda build: build.state != JobState.SUCCEEDED, default=None)


def _is_current(build: Row[Any], registry: WorkerRegistry) -> bool:
    if build.state == JobState.QUEUED:
        return True
    return build.toolchain in registry.toolchains(
        build.target, has_samples=build.has_samples, memory_floor=build.memory_floor
    )
