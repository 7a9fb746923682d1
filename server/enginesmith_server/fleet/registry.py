"""The workers that have announced themselves, and which of them a build goes to."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, Row, select

from enginesmith_server.db.tables import service, workers
from enginesmith_shared.protocol.features import FIRST_RELEASE
from enginesmith_shared.protocol.rest import WorkerTarget
from enginesmith_shared.protocol.workers import Announcement


@dataclass(frozen=True)
class Worker:
    announcement: Announcement
    seen_at: float
    live: bool


@dataclass(frozen=True)
class WorkerCapability:
    """One target that one worker builds for."""

    worker: str
    version: str
    terms: WorkerTarget

    @property
    def features(self) -> frozenset[str]:
        return FIRST_RELEASE if self.terms.features is None else frozenset(self.terms.features)

    @property
    def has_device(self) -> bool:
        return self.terms.memory_bytes is not None

    @property
    def toolchain(self) -> str:
        """The worker's half of the cache key. Without the device, a bundle has no measurements."""
        return json.dumps([self.version, self.terms.builder, self.has_device])

    def holds(self, memory_bytes: int) -> bool:
        return self.terms.memory_bytes is None or self.terms.memory_bytes >= memory_bytes


@dataclass(frozen=True)
class Requirements:
    """What a build asks of the worker that gets it."""

    target: str
    needs: frozenset[str]
    has_samples: bool
    memory_floor: int

    @classmethod
    def of(cls, build: Row[Any]) -> Requirements:
        return cls(build.target, frozenset(build.needs.split()), build.has_samples, build.memory_floor)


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

    def eligible_workers(self, wanted: Requirements) -> list[WorkerCapability]:
        """Those that may be given a build. One with samples goes to a worker that can run them, if there is one."""
        fitting = [each for each in self.knowing(wanted.target, wanted.needs) if each.holds(wanted.memory_floor)]
        measuring = [each for each in fitting if each.has_device]
        return measuring if wanted.has_samples and measuring else fitting

    def knowing(self, target: str, needs: frozenset[str]) -> list[WorkerCapability]:
        return [each for each in self.capabilities(target) if needs <= each.features]

    def toolchains(self, wanted: Requirements) -> set[str]:
        """Whose result may stand in for a new build: those who would get it, else whoever could have last."""
        live = self.eligible_workers(wanted) or self.knowing(wanted.target, wanted.needs)
        seen = [each for each in _capabilities(self.workers, wanted.target) if wanted.needs <= each.features]
        return {each.toolchain for each in live or seen[:1]}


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
