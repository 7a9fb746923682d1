"""What callers do to jobs that exist. Each action is an event that names its actor."""

from __future__ import annotations

from sqlalchemy import func, select

from enginesmith_server.blobs.eviction import Eviction
from enginesmith_server.db.database import Database
from enginesmith_server.db.tables import blobs, builds, jobs
from enginesmith_server.errors import ApiError
from enginesmith_server.jobs.filters import JobFilter
from enginesmith_server.jobs.records import UNFINISHED, change_job, read_job
from enginesmith_server.jobs.transitions import withdraw
from enginesmith_server.jobs.views import succeeded_job
from enginesmith_server.tokens import Caller, Role
from enginesmith_shared.protocol.rest import CancelRequest, Job, JobState

_BATCH = 50  # jobs to a transaction, so that heartbeats get their turn at the lock


def cancel(database: Database, caller: Caller, job_id: str) -> Job:
    with database.write() as transaction:
        return withdraw(transaction, job_id, JobState.CANCELLED, actor=caller.name)


def cancel_all(database: Database, caller: Caller, request: CancelRequest) -> int:
    """Cancel the jobs that match now, and none that is submitted meanwhile."""
    owner = request.owner or (None if request.all_owners else caller.name)
    if owner != caller.name and caller.role != Role.ADMIN:
        hint = f"leave out the owner to cancel those of {caller.name}, or use a token with the role admin"
        raise ApiError("forbidden", "only an admin may cancel other owners' jobs in bulk", hint)
    wanted = JobFilter.of([request.state] if request.state else UNFINISHED, request.target, owner, request.q)
    with database.read() as sql:
        newest = sql.scalar(select(func.max(jobs.c.number))) or 0
    # The newest go first, so that workers do not start the builds that are about to be cancelled.
    batch = select(jobs.c.id).where(*wanted.conditions(), jobs.c.number <= newest).order_by(jobs.c.number.desc())
    count = 0
    while True:
        with database.write() as transaction:
            job_ids = transaction.sql.scalars(batch.limit(_BATCH)).all()
            for job_id in job_ids:
                withdraw(transaction, job_id, JobState.CANCELLED, actor=caller.name)
        count += len(job_ids)
        if len(job_ids) < _BATCH:
            return count


def pin(database: Database, caller: Caller, job_id: str) -> Job:
    with database.write() as transaction:
        job, artifact, _ = succeeded_job(transaction.sql, job_id)
        if job.purged_by or not transaction.sql.scalar(
            select(blobs.c.used_at).where(blobs.c.sha256 == artifact.sha256)
        ):
            raise ApiError("artifact_gone", f"the bundle of job {job.id} is gone", "retry the job, and pin the new one")
        if job.pinned_by:
            return job
        return change_job(transaction, job, "pinned", actor=caller.name, pinned_by=caller.name)


def unpin(database: Database, caller: Caller, job_id: str) -> Job:
    with database.write() as transaction:
        job, _ = read_job(transaction.sql, job_id)
        return change_job(transaction, job, "unpinned", actor=caller.name, pinned_by=None) if job.pinned_by else job


def purge(eviction: Eviction, caller: Caller, job_id: str) -> Job:
    """Delete a bundle, for every job that has it, and take it out of the cache."""
    with eviction.database.write() as transaction:
        sql = transaction.sql
        job, artifact, _ = succeeded_job(sql, job_id)
        if pinned := sql.scalar(select(jobs.c.id).where(jobs.c.pinned_bundle == artifact.sha256).limit(1)):
            raise ApiError("pinned", f"job {pinned} has this bundle pinned", f"enginesmith jobs unpin {pinned}")
        made_it = builds.c.artifact == artifact.sha256
        sql.execute(builds.update().where(made_it).values(spec_key=""))
        sharing = select(jobs.c.document).where(jobs.c.build_id.in_(select(builds.c.id).where(made_it)))
        for each in map(Job.model_validate_json, sql.scalars(sharing).all()):
            if each.artifact and not each.purged_by:
                change_job(transaction, each, "purged", actor=caller.name, purged_by=caller.name)
        job, _ = read_job(sql, job_id)
    eviction.remove(artifact.sha256)
    return job
