"""What callers read: pages of jobs, reports, workers, targets and the overview. None scans finished jobs."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import Any

from sqlalchemy import Connection, func, select

from enginesmith_server.db.database import as_datetime
from enginesmith_server.db.tables import builds, jobs, tallies
from enginesmith_server.errors import ApiError
from enginesmith_server.fleet.registry import WorkerRegistry
from enginesmith_server.jobs.records import UNFINISHED, read_job, searchable
from enginesmith_shared.protocol.rest import Artifact, Job, JobState, Overview, TargetInfo, WorkerInfo

WINDOW_HOURS = 24
_LISTED_SECONDS = 7 * 24 * 3600  # how long a worker that is gone stays in the list


def job_page(
    sql: Connection, *, states: list[JobState], target: str | None, text: str | None, before: int | None, limit: int
) -> str:
    """The JSON of a `JobPage`. The cursor is a job's number, so new jobs do not shift later pages."""
    query = select(jobs.c.number, jobs.c.document).order_by(jobs.c.number.desc()).limit(limit + 1)
    if states:
        query = query.where(jobs.c.state.in_([state.value for state in states]))
    if target:
        query = query.where(jobs.c.target == target)
    for word in searchable(text or "").split():
        query = query.where(jobs.c.search.contains(word, autoescape=True))
    if before is not None:
        query = query.where(jobs.c.number < before)
    rows = sql.execute(query).all()
    documents = ",".join(row.document for row in rows[:limit])
    cursor = str(rows[limit - 1].number) if len(rows) > limit else None
    return f'{{"jobs":[{documents}],"next_cursor":{json.dumps(cursor)}}}'


def succeeded_job(sql: Connection, job_id: str) -> tuple[Job, Artifact, str]:
    """The job, its bundle and the id of its build."""
    job, build_id = read_job(sql, job_id)
    if not job.artifact:
        hint = "see its error and its log" if job.state.finished else "wait until it has succeeded"
        raise ApiError("no_artifact", f"job {job.id} has no bundle: its state is {job.state.value}", hint)
    return job, job.artifact, build_id


def report_json(sql: Connection, job_id: str) -> str:
    _, _, build_id = succeeded_job(sql, job_id)
    return str(sql.execute(select(builds.c.report).where(builds.c.id == build_id)).scalar_one())


def worker_list(sql: Connection, scope: str, now: float) -> list[WorkerInfo]:
    running = select(builds.c.worker, builds.c.job_id).where(builds.c.state == JobState.RUNNING.value)
    job_of = {row.worker: row.job_id for row in sql.execute(running)}
    listed = [
        WorkerInfo(
            **dict(worker.announcement),
            last_heartbeat=as_datetime(worker.seen_at),
            live=worker.live,
            job=job_of.get(worker.announcement.name),
        )
        for worker in WorkerRegistry(sql, scope).workers
        if worker.live or now - worker.seen_at < _LISTED_SECONDS
    ]
    return sorted(listed, key=lambda worker: (not worker.live, worker.name))


def target_list(sql: Connection, scope: str, now: float) -> list[TargetInfo]:
    """Targets that a live worker builds for, or that a job is waiting for."""
    registry = WorkerRegistry(sql, scope)
    load: dict[str, dict[str, Any]] = defaultdict(dict)
    counts = select(jobs.c.target, jobs.c.state, func.count().label("jobs"), func.min(jobs.c.created_at).label("since"))
    for row in sql.execute(counts.where(jobs.c.state.in_(UNFINISHED)).group_by(jobs.c.state, jobs.c.target)):
        load[row.target][row.state] = row
    targets = []
    for target in sorted({capability.terms.target for capability in registry.capabilities()} | set(load)):
        capabilities = registry.capabilities(target)
        queued, running = (load[target].get(state) for state in UNFINISHED)
        targets.append(
            TargetInfo(
                target=target,
                workers=len(capabilities),
                devices=tuple(sorted({capability.terms.device for capability in capabilities})),
                builders=tuple(sorted({capability.terms.builder for capability in capabilities})),
                queued=queued.jobs if queued else 0,
                running=running.jobs if running else 0,
                longest_wait_seconds=round(max(now - queued.since, 0), 1) if queued else None,
            )
        )
    return targets


def totals(sql: Connection, since_hour: int = 0) -> dict[str, float]:
    query = select(tallies.c.name, func.sum(tallies.c.amount).label("amount")).where(tallies.c.hour >= since_hour)
    return defaultdict(float, {row.name: row.amount for row in sql.execute(query.group_by(tallies.c.name))})


def overview(sql: Connection, scope: str, now: float) -> Overview:
    counts = totals(sql, int(now // 3600) - WINDOW_HOURS + 1)
    return Overview(
        targets=tuple(target_list(sql, scope, now)),
        window_hours=WINDOW_HOURS,
        **{name: int(counts[name]) for name in ("submitted", "succeeded", "failed", "cancelled", "cache_hits")},
    )
