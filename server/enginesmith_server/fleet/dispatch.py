"""The gateway's side of the workers' protocol: who is there, who gets which build, and who may publish."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, select

from enginesmith_server.blobs.service import BlobService
from enginesmith_server.db.database import Database, Transaction, as_datetime, key_of, storable
from enginesmith_server.db.tables import builds, timing_caches, workers
from enginesmith_server.errors import ApiError, blobs_missing
from enginesmith_server.fleet.notifier import WorkerNotifier
from enginesmith_server.fleet.registry import Requirements, WorkerCapability, WorkerRegistry
from enginesmith_server.fleet.scope import FLEET, Scope
from enginesmith_server.jobs import transitions
from enginesmith_server.jobs.build_logs import append_log
from enginesmith_server.jobs.records import change_job, waiting_jobs
from enginesmith_server.jobs.transitions import running_builds, update_build
from enginesmith_server.settings import Settings
from enginesmith_shared.protocol.rest import JobState
from enginesmith_shared.protocol.workers import Announcement, Claim, Finish, Heartbeat, Lease, Terms

_HAND_BACKS = 3
"""Times the limit on attempts. Past it, the build itself may be what makes GPUs fail."""


@dataclass(frozen=True)
class Dispatch:
    settings: Settings
    database: Database
    blobs: BlobService
    notifier: WorkerNotifier
    scope: Scope

    def announce(self, announcement: Announcement) -> Terms:
        with self.database.write() as transaction:
            transaction.put(
                workers,
                name=announcement.name,
                circle=self.scope.id,
                announcement=announcement.model_dump_json(),
                **self._liveness(transaction),
            )
        with self.database.read() as sql:
            waiting = self._next_build(sql, WorkerRegistry(sql, self.scope.id), announcement.name)
        return Terms(lease_seconds=self.settings.lease_seconds, work_waiting=waiting is not None)

    def leave(self, worker: str) -> None:
        with self.database.write() as transaction:
            transaction.sql.execute(workers.update().where(workers.c.name == worker).values(live_until=0))
            held = running_builds(transaction, builds.c.worker == worker)
            for build in held:
                transitions.requeue(transaction, build, f"worker {worker} stopped")
        if held:
            self.notify_idle_workers()

    def claim(self, claim: Claim) -> Lease | None:
        with self.database.write() as transaction:
            liveness = workers.update().where(workers.c.name == claim.worker, workers.c.circle == self.scope.id)
            if not transaction.sql.execute(liveness.values(self._liveness(transaction))).rowcount:
                raise ApiError("unknown_worker", f"worker {claim.worker} has not announced itself", "announce it first")
            this_lease = (builds.c.worker == claim.worker, builds.c.lease_key == key_of(claim.token))
            if not running_builds(transaction, *this_lease):
                found = self._next_build(transaction.sql, WorkerRegistry(transaction.sql, self.scope.id), claim.worker)
                if not found:
                    return None
                self._start(transaction, *found, claim.token)
            build = running_builds(transaction, *this_lease)[0]
            same_builder = (timing_caches.c.target == build.target, timing_caches.c.builder == _timed_by(build))
            timing_cache = transaction.sql.scalar(select(timing_caches.c.sha256).where(*same_builder))
        return Lease(
            build_id=build.id,
            job_id=build.job_id,
            attempt=build.attempts,
            lease_seconds=self.settings.lease_seconds,
            spec=json.loads(build.spec),
            timing_cache=timing_cache if timing_cache and not self.blobs.missing([timing_cache]) else None,
        )

    def heartbeat(self, build_id: str, beat: Heartbeat) -> None:
        with self.database.write() as transaction:
            build = _leased_build(transaction.sql, build_id, beat.token)
            if build.state != JobState.RUNNING:
                raise _lease_lost()
            self._record(transaction, build, beat)

    def finish(self, build_id: str, finish: Finish) -> None:
        with self.database.read() as sql:
            if _leased_build(sql, build_id, finish.token).state != JobState.RUNNING:
                return
        if not finish.error and not (finish.artifact and finish.report):
            raise ApiError("invalid_request", "a finish needs an artifact and a report, or an error")
        if finish.artifact and self.blobs.size_of(finish.artifact.sha256) != finish.artifact.size:
            raise blobs_missing([finish.artifact.sha256])
        with self.database.write() as transaction:
            build = _leased_build(transaction.sql, build_id, finish.token)
            if build.state == JobState.RUNNING:
                self._record(transaction, build, finish)
                self._conclude(transaction, build, finish)
        if finish.retry:
            self.notify_idle_workers()

    def notify_idle_workers(self) -> None:
        """Send one notification for each idle worker that a queued build is waiting for."""
        with self.database.read() as sql:
            registry = WorkerRegistry(sql, self.scope.id)
            busy = set(sql.scalars(select(builds.c.worker).where(builds.c.state == JobState.RUNNING.value)))
            queue = self._queue(
                sql,
                {capability.terms.target for capability in registry.capabilities() if capability.worker not in busy},
            )
        notified: Counter[str] = Counter()
        for build in queue:
            if notified[build.target] < sum(
                capability.worker not in busy for capability in registry.eligible_workers(Requirements.of(build))
            ):
                notified[build.target] += 1
                self.notifier.notify(build.target, build.job_id)

    def _queue(self, sql: Connection, targets: set[str]) -> list[Row[Any]]:
        """The queued builds for `targets`, the most urgent first."""
        column = builds.c
        query = select(
            column.id,
            column.job_id,
            column.target,
            column.has_samples,
            column.memory_floor,
            column.needs,
            column.attempts,
            column.pinned_device,
            column.preferred_device,
            column.failed_on,
        )
        queued = (column.state == JobState.QUEUED.value, column.target.in_(targets), self.scope.wanted_builds())
        return list(sql.execute(query.where(*queued).order_by(column.priority.desc(), column.created_at)))

    def _next_build(
        self, sql: Connection, registry: WorkerRegistry, worker: str
    ) -> tuple[Row[Any], WorkerCapability] | None:
        for build in self._queue(
            sql, {capability.terms.target for capability in registry.capabilities() if capability.worker == worker}
        ):
            for capability in registry.eligible_workers(Requirements.of(build)):
                if capability.worker == worker:
                    return build, capability
        return None

    def _start(self, transaction: Transaction, build: Row[Any], capability: WorkerCapability, token: str) -> None:
        attempts = build.attempts + 1
        update_build(
            transaction,
            build.id,
            state=JobState.RUNNING.value,
            attempts=attempts,
            worker=capability.worker,
            circle=self.scope.id,
            builder=capability.terms.builder,
            toolchain=capability.toolchain,
            device=capability.gpu and storable(capability.gpu),
            lease_key=key_of(token),
            lease_ends_at=transaction.now + self.settings.lease_seconds,
            started_at=transaction.now,
            attempt_log_lines=0,
        )
        for job in waiting_jobs(transaction.sql, build.id):
            change_job(
                transaction,
                job,
                "started",
                f"on {capability.worker}",
                state=JobState.RUNNING,
                attempts=attempts,
                worker=capability.worker,
                started_at=job.started_at or as_datetime(transaction.now),
            )

    def _record(self, transaction: Transaction, build: Row[Any], beat: Heartbeat) -> None:
        """Renew the lease, and take the stage and the log lines that are new."""
        stage = storable(beat.stage[:200]) if beat.stage else build.stage
        append_log(transaction, build.id, beat.log[max(build.attempt_log_lines - beat.log_offset, 0) :])
        update_build(
            transaction,
            build.id,
            stage=stage,
            lease_ends_at=transaction.now + self.settings.lease_seconds,
            attempt_log_lines=max(build.attempt_log_lines, beat.log_offset + len(beat.log)),
        )
        transaction.sql.execute(
            workers.update().where(workers.c.name == build.worker).values(self._liveness(transaction))
        )
        if stage != build.stage:
            for job in waiting_jobs(transaction.sql, build.id):
                change_job(transaction, job, stage=stage)

    def _conclude(self, transaction: Transaction, build: Row[Any], finish: Finish) -> None:
        if finish.timing_cache:
            transaction.put(timing_caches, target=build.target, builder=_timed_by(build), sha256=finish.timing_cache)
        if finish.error and finish.handed_back and self.scope.id != FLEET:  # no other worker will ever come
            transitions.fail(transaction, build, finish.error)
        elif finish.error and finish.handed_back and build.attempts < _HAND_BACKS * self.settings.max_attempts:
            transitions.requeue(transaction, build, finish.error.message)
        elif finish.error and finish.retry:
            transitions.retry_or_fail(transaction, build, finish.error, self.settings.max_attempts)
        elif finish.error:
            transitions.fail(transaction, build, finish.error)
        elif finish.artifact and finish.report:
            transitions.succeed(transaction, build, finish.artifact, finish.report)

    def _liveness(self, transaction: Transaction) -> dict[str, float]:
        return {"seen_at": transaction.now, "live_until": transaction.now + self.settings.lease_seconds}


def _timed_by(build: Row[Any]) -> str:
    """Whose timing cache a build uses: that of its builder on its GPU model."""
    return " ".join([build.builder, *map(str, json.loads(build.toolchain)[3:])])


def _leased_build(sql: Connection, build_id: str, token: str) -> Row[Any]:
    """The build that is running under this token, or that was finished with it."""
    build = sql.execute(
        select(builds).where(builds.c.id == storable(build_id), builds.c.lease_key == key_of(token))
    ).first()
    if not build:
        raise _lease_lost()
    return build


def _lease_lost() -> ApiError:
    return ApiError("lease_lost", "the lease has run out, or the build was cancelled", "stop building it")
