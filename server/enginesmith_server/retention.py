"""Removing old jobs, and the blobs that were used longest ago. What an unfinished build needs always stays."""

from __future__ import annotations

from sqlalchemy import exists, func, select

from enginesmith_server.blobs.store import Store
from enginesmith_server.db.database import Database
from enginesmith_server.db.tables import blobs, build_inputs, builds, jobs, log_lines, service, workers
from enginesmith_server.log import log
from enginesmith_server.settings import Settings

_BATCH = 200  # rows to a transaction, so that others get their turn at the lock
_ABANDONED_SECONDS = 6 * 3600


def period_seconds(settings: Settings) -> float:
    return min(settings.retention_grace_seconds, 60)


def apply_retention_if_due(database: Database, store: Store, settings: Settings) -> None:
    """Apply retention if its period has passed.

    One gateway does it in each period, however many there are.
    """
    with database.write() as transaction:
        due = service.c.cleaned_at < transaction.now - period_seconds(settings)
        ours = transaction.sql.execute(service.update().where(due).values(cleaned_at=transaction.now)).rowcount
    if ours:
        apply_retention(database, store, settings)


def apply_retention(database: Database, store: Store, settings: Settings) -> None:
    cutoff = database.now() - settings.retention_days * 86400
    while _remove_jobs(database, cutoff):
        pass
    while names := _condemn_blobs(database, cutoff, settings):
        for name in names:
            store.delete(name)
            with database.write() as transaction:
                transaction.sql.execute(blobs.delete().where(blobs.c.sha256 == name, blobs.c.used_at.is_(None)))
        log.info("retention removed %d blobs", len(names))
    store.clear_staging(database.now() - _ABANDONED_SECONDS)
    with database.write() as transaction:
        transaction.sql.execute(workers.delete().where(workers.c.seen_at < cutoff, workers.c.live_until < cutoff))


def _remove_jobs(database: Database, cutoff: float) -> bool:
    """Remove a batch, with the builds and logs that no job is left for."""
    with database.write() as transaction:
        sql = transaction.sql
        old = sql.execute(select(jobs.c.id, jobs.c.build_id).where(jobs.c.finished_at < cutoff).limit(_BATCH)).all()
        if not old:
            return False
        sql.execute(jobs.delete().where(jobs.c.id.in_([job.id for job in old])))
        unused = ~exists().where(jobs.c.build_id == builds.c.id)
        orphans = sql.scalars(select(builds.c.id).where(builds.c.id.in_({job.build_id for job in old}), unused)).all()
        sql.execute(log_lines.delete().where(log_lines.c.build_id.in_(orphans)))
        sql.execute(builds.delete().where(builds.c.id.in_(orphans)))
        transaction.jobs_changed = True
    log.info("retention removed %d jobs", len(old))
    return True


def _condemn_blobs(database: Database, cutoff: float, settings: Settings) -> list[str]:
    """Mark a batch as being removed, after which no job can come to need it, and list all that bear the mark."""
    with database.write() as transaction:
        sql = transaction.sql
        stored = sql.scalar(select(func.sum(blobs.c.size)).where(blobs.c.used_at.is_not(None)))
        excess = int(stored or 0) - settings.retention_bytes
        unneeded = ~exists().where(build_inputs.c.sha256 == blobs.c.sha256)
        idle = blobs.c.used_at < transaction.now - settings.retention_grace_seconds
        names = []
        for blob in sql.execute(select(blobs).where(idle, unneeded).order_by(blobs.c.used_at).limit(_BATCH)).all():
            if blob.used_at < cutoff or excess > 0:
                names.append(blob.sha256)
                excess -= blob.size
        sql.execute(blobs.update().where(blobs.c.sha256.in_(names)).values(used_at=None))
        return list(sql.scalars(select(blobs.c.sha256).where(blobs.c.used_at.is_(None))))
