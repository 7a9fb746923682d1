"""The workers that have announced themselves, and which of them a build goes to."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import lru_cache

from sqlalchemy import Connection, select

from enginesmith_server.db.tables import service, workers
from enginesmith_shared.protocol.rest import WorkerTarget
from enginesmith_shared.protocol.workers import Announcement


@dataclass(frozen=True)
class Worker:
    announcement: Announcement
    seen_at: float
    live: bool


@dataclass(frozen=True)
class WorkerCapability:
    """One worker's readiness to build for one target."""

    worker: str
    version: str
    terms: WorkerTarget

    @property
    def has_device(self) -> bool:
        return self.terms.memory_bytes is not None

    @property
    def toolchain(self) -> str:
        """The worker's half of the cache key. Without the device, a bundle has no measurements."""
        return json.dumps([self.version, self.terms.builder, self.has_device])

    def holds(self, memory_bytes: int) -> bool:
        return self.terms.memory_bytes is None or self.terms.memory_bytes >= memory_bytes


class WorkerRegistry:
    """A scope's workers at one moment, the most recently seen first."""

    def __init__(self, sql: Connection, scope: str) -> None:
        # Measured against the last sweep rather than the clock, so that nobody lapses while no gateway runs.
        live = workers.c.live_until > select(service.c.watched_at).scalar_subquery()
        query = select(workers.c.announcement, workers.c.seen_at, live).where(workers.c.circle == scope)
        rows = sql.execute(query.order_by(workers.c.seen_at.desc()))
        self.workers = [Worker(_parse(text), seen_at, bool(is_live)) for text, seen_at, is_live in rows]
        self._ready = [worker for worker in self.workers if worker.live and not worker.announcement.draining]
        self._capabilities: dict[str | None, list[WorkerCapability]] = {}

    def capabilities(self, target: str | None = None) -> list[WorkerCapability]:
        """Those of workers that would start a build now or once they are free."""
        if target not in self._capabilities:
            self._capabilities[target] = _capabilities(self._ready, target)
        return self._capabilities[target]

    def eligible_workers(self, target: str, *, has_samples: bool, memory_floor: int) -> list[WorkerCapability]:
        """A build with samples goes to a worker that can run them, as long as there is one."""
        fitting = [capability for capability in self.capabilities(target) if capability.holds(memory_floor)]
        measuring = [capability for capability in fitting if capability.has_device]
        return measuring if has_samples and measuring else fitting

    def toolchains(self, target: str, *, has_samples: bool, memory_floor: int) -> set[str]:
        """Whose result may stand in for a new build: those who would get it, else whoever served the target last."""
        capabilities = self.eligible_workers(
            target, has_samples=has_samples, memory_floor=memory_floor
        ) or self.capabilities(target)
        return {capability.toolchain for capability in capabilities or _capabilities(self.workers, target)[:1]}


def _capabilities(among: list[Worker], target: str | None) -> list[WorkerCapability]:
    return [
        WorkerCapability(worker.announcement.name, worker.announcement.version, terms)
        for worker in among
        for terms in worker.announcement.targets
        if target in (None, terms.target)
    ]


@lru_cache(maxsize=1024)
def _parse(announcement: str) -> Announcement:
    return Announcement.model_validate_json(announcement)
