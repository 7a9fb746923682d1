"""Removing old jobs and blobs, as the database's policy says. What is unfinished or pinned always stays."""

from __future__ import annotations

from dataclasses import dataclass

from sqlalchemy import exists, select

from enginesmith_server.blobs.eviction import Eviction
from enginesmith_server.db.database import Database
from enginesmith_server.db.tables import builds, jobs, log_lines, service, workers
from enginesmith_server.log import log
from enginesmith_server.policy import read_policy
from enginesmith_server.settings import Policy, Settings

_BATCH = 200  # rows to a transaction, so that others get their turn at the lock
_ABANDONED_SECONDS = 6 * 3600
_PERIOD_SECONDS = 60


@dataclass(frozen=True)
class Retention:
    settings: Settings
    database: Database
    eviction: Eviction

    def apply_if_due(self) -> None:
        """Keep space free, and apply the rest of the policy once a period, however many gateways there are."""
        with self.database.read() as sql:
            policy = read_policy(sql, self.settings)
        if not policy:
            return
        self.eviction.keep_free(policy)  # first, since a full disk may refuse the write below
        due = service.c.cleaned_at < self.database.now() - min(policy.retention_grace_seconds, _PERIOD_SECONDS)
        with self.database.write() as transaction:
            ours = transaction.sql.execute(service.update().where(due).values(cleaned_at=transaction.now)).rowcount
        if ours:
            self.apply(policy)

    def apply(self, policy: Policy) -> None:
        cutoff = self.database.now() - policy.retention_days * 86400
        while not self.eviction.stopping.is_set() and self._remove_jobs(cutoff):
            pass
        self.eviction.apply(policy)
        self.eviction.store.clear_staging(self.database.now() - _ABANDONED_SECONDS)
        with self.database.write() as transaction:
            transaction.sql.execute(workers.delete().where(workers.c.seen_at < cutoff, workers.c.live_until < cutoff))

    def _remove_jobs(self, cutoff: float) -> bool:
        """Remove a batch, with the builds and logs that no job is left for."""
        with self.database.write() as transaction:
            sql, unpinned = transaction.sql, jobs.c.pinned_bundle.is_(None)
            expired = select(jobs.c.id, jobs.c.build_id).where(jobs.c.finished_at < cutoff, unpinned)
            if not (old := sql.execute(expired.limit(_BATCH)).all()):
                return False
            sql.execute(jobs.delete().where(jobs.c.id.in_([job.id for job in old])))
            theirs, unused = (
                builds.c.id.in_({job.build_id for job in old}),
                ~exists().where(jobs.c.build_id == builds.c.id),
            )
            orphans = sql.scalars(select(builds.c.id).where(theirs, unused)).all()
            sql.execute(log_lines.delete().where(log_lines.c.build_id.in_(orphans)))
            sql.execute(builds.delete().where(builds.c.id.in_(orphans)))
        log.info("retention removed %d jobs", len(old))
        return True
