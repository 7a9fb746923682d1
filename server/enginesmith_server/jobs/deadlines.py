"""Failing the jobs that are past their timeout, or have been queued for too long."""

from __future__ import annotations

from sqlalchemy import ColumnElement, select

from enginesmith_server.db.database import Transaction
from enginesmith_server.db.tables import jobs
from enginesmith_server.jobs.transitions import withdraw
from enginesmith_server.settings import Policy
from enginesmith_shared.protocol.rest import Job, JobError, JobState

_BATCH = 200  # the next sweep takes the rest


def end_overdue_jobs(transaction: Transaction, policy: Policy | None) -> None:
    for job in _jobs(transaction, jobs.c.deadline < transaction.now):
        message = f"the job was still {job.state.value} at its timeout of {job.timeout_seconds:g} s"
        _fail(transaction, job, JobError(code="timeout", message=message, hint="give a longer --timeout"))
    if policy:
        for job in _jobs(transaction, jobs.c.queued_at < transaction.now - policy.max_queued_seconds):
            message = f"no worker took the job in the {policy.max_queued_seconds:g} s that a job may be queued"
            hint = (
                f"start a worker for {job.target} and retry it, or raise ENGINESMITH_MAX_QUEUED_SECONDS on the gateway"
            )
            _fail(transaction, job, JobError(code="expired", message=message, hint=hint))


def _jobs(transaction: Transaction, condition: ColumnElement[bool]) -> list[Job]:
    documents = transaction.sql.scalars(select(jobs.c.document).where(condition).limit(_BATCH))
    return [Job.model_validate_json(document) for document in documents]


def _fail(transaction: Transaction, job: Job, error: JobError) -> None:
    withdraw(transaction, job.id, JobState.FAILED, detail=error.code, error=error)
