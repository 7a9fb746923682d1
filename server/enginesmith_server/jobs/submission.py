"""Turning a request into a job: from the cache, by joining a build in flight, or with a new build."""

from __future__ import annotations

import secrets
import threading
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from sqlalchemy import Connection, Row, func, select

from enginesmith_server.blobs.service import BlobService
from enginesmith_server.db.database import Database, Transaction, as_datetime, key_of, storable
from enginesmith_server.db.tables import build_inputs, builds, jobs
from enginesmith_server.errors import ApiError, blobs_missing
from enginesmith_server.fleet.notifier import WorkerNotifier
from enginesmith_server.fleet.registry import WorkerRegistry
from enginesmith_server.fleet.scope import Scope
from enginesmith_server.jobs import admission
from enginesmith_server.jobs.cache import reusable_build
from enginesmith_server.jobs.records import change_job, insert_job, no_such_job, read_job
from enginesmith_server.jobs.transitions import result_fields, update_build
from enginesmith_server.preflight.check import preflight, preflight_outline
from enginesmith_server.preflight.facts import ModelFacts
from enginesmith_server.preflight.reader_process import reader_process
from enginesmith_server.settings import Settings
from enginesmith_shared.options import BuildOptions
from enginesmith_shared.precisions import Precision
from enginesmith_shared.protocol.rest import (
    AnyJobRequest,
    Artifact,
    Job,
    JobEvent,
    JobReport,
    JobState,
    parse_request,
)
from enginesmith_shared.protocol.specs import JobSpec
from enginesmith_shared.targets import parse_target


@dataclass
class _Submission:
    request: AnyJobRequest
    idempotency_key: str | None
    spec: JobSpec
    spec_key: str
    gone: set[str] = field(default_factory=set)
    """Cached bundles that turned out to be lost."""
    facts: ModelFacts | None = None

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(self.spec.blobs().values()))


@dataclass(frozen=True)
class Submissions:
    settings: Settings
    database: Database
    blobs: BlobService
    notifier: WorkerNotifier
    scope: Scope
    _locks: WeakValueDictionary[str, threading.Lock] = field(default_factory=WeakValueDictionary)

    def submit(self, request: AnyJobRequest, idempotency_key: str | None) -> tuple[Job, bool]:
        """The job, and whether it is new rather than the answer to a repeated key."""
        request = admission.canonical(request)
        spec = request.spec()
        submission = _Submission(request, key_of(idempotency_key) if idempotency_key else None, spec, spec.cache_key())
        # Identical requests go one by one, so that only the first has its model read.
        with self._locks.setdefault(submission.spec_key, threading.Lock()):
            return self._submit(submission)

    def retry(self, job_id: str, idempotency_key: str | None) -> tuple[Job, bool]:
        with self.database.read() as sql:
            row = sql.execute(select(jobs.c.request, jobs.c.state).where(jobs.c.id == storable(job_id))).first()
        if not row:
            raise no_such_job(job_id)
        if not JobState(row.state).finished:
            raise ApiError("not_finished", f"job {job_id} is still {row.state}", "wait for it, or cancel it first")
        request = parse_request(row.request)
        return self.submit(request.model_copy(update={"cached_only": False}), idempotency_key)

    def check_support(self, outline: bytes, target: str, precision: Precision) -> None:
        """Raise what submitting the model would, if the fleet cannot build it. `outline` lacks the large weights."""
        options = BuildOptions(target=str(parse_target(target)), precision=precision)
        options.require_supported()
        facts = preflight_outline(outline, options)
        with self.database.read() as sql:
            admission.needs_of_model(WorkerRegistry(sql, self.scope.id), options.target, facts)

    def _submit(self, submission: _Submission) -> tuple[Job, bool]:
        # Files are slow, so they are looked at without the lock. If the build to be shared ends meanwhile, look again.
        while True:
            with self.database.read() as sql:
                if job := _earlier_job(sql, submission):
                    return job, False
            self._examine(submission)
            with self.database.write() as transaction:
                if job := _earlier_job(transaction.sql, submission):
                    return job, False
                job = self._accept(transaction, submission)
            if job:
                self.scope.follow(job.id)
                if job.state == JobState.QUEUED:
                    self.notifier.notify(job.target, job.id)
                return job, True

    def _examine(self, submission: _Submission) -> None:
        """Refuse what cannot be done, the cheapest reason first, and read the model if it needs a build."""
        request = submission.request
        with self.database.read() as sql:
            registry = WorkerRegistry(sql, self.scope.id)
            build = _shared_build(sql, registry, submission)
        if build and build.state == JobState.SUCCEEDED:
            if self.blobs.size_of(build.artifact) is None:
                submission.gone.add(build.artifact)
                self._examine(submission)
            return
        if not (build and build.state == JobState.RUNNING):
            admission.require_worker(registry, request, submission.spec.needs())
        missing = self.blobs.missing(submission.inputs)
        if request.cached_only and (missing or not build):
            reader_process.warm_up()  # while the caller uploads
            hint = "upload the missing files, and submit without cached_only"
            raise ApiError("not_cached", "no identical build is finished or in flight", hint, missing=missing)
        if missing:
            raise blobs_missing(missing)
        if not build:
            any_limit = any(capability.has_device for capability in registry.capabilities(request.target))
            submission.facts = preflight(self.blobs, submission.spec, self.settings, estimate=any_limit)

    def _accept(self, transaction: Transaction, submission: _Submission) -> Job | None:
        registry = WorkerRegistry(transaction.sql, self.scope.id)
        build = _shared_build(transaction.sql, registry, submission)
        if build and build.state == JobState.SUCCEEDED:
            return _from_cache(transaction, submission, build, registry)
        self._require_room(transaction.sql)
        if build:
            return _join(transaction, submission, build)
        if submission.facts:
            return _start(transaction, submission, submission.facts, registry)
        return None

    def _require_room(self, sql: Connection) -> None:
        queued = sql.execute(select(func.count()).where(jobs.c.state == JobState.QUEUED.value)).scalar_one()
        if queued >= self.settings.max_queued_jobs:
            raise ApiError(
                "queue_full",
                f"{queued} jobs are queued, which is this gateway's limit",
                "try again later, add workers, or raise ENGINESMITH_MAX_QUEUED_JOBS on the gateway",
            )


def _earlier_job(sql: Connection, submission: _Submission) -> Job | None:
    if not submission.idempotency_key:
        return None
    row = sql.execute(select(jobs).where(jobs.c.idempotency_key == submission.idempotency_key)).first()
    if not row:
        return None
    first, again = parse_request(row.request), submission.request
    if first.model_copy(update={"cached_only": again.cached_only}).model_dump() != again.model_dump():
        raise ApiError(
            "idempotency_conflict",
            f"this Idempotency-Key already made job {row.id}, from a different request",
            "send a new key with each new request",
        )
    return Job.model_validate_json(row.document)


def _shared_build(sql: Connection, registry: WorkerRegistry, submission: _Submission) -> Row[Any] | None:
    request = submission.request
    if not request.cache:
        return None
    return reusable_build(sql, registry, submission.spec_key, request.prefer_device, submission.gone)


def _add_job(
    transaction: Transaction,
    submission: _Submission,
    build_id: str,
    model: ModelFacts | Job | None = None,
    detail: str | None = None,
) -> Job:
    request, moment = submission.request, as_datetime(transaction.now)
    job = Job(
        id=secrets.token_hex(8),
        name=request.name or f"model-{submission.inputs[0][:8]}",
        state=JobState.QUEUED,
        cached=False,
        attempts=0,
        worker=None,
        error=None,
        target=request.target,
        precision=request.precision,
        priority=request.priority,
        prefer_device=request.prefer_device,
        inputs=model.inputs if model else (),
        unchecked=bool(model and model.unchecked),
        created_at=moment,
        events=(JobEvent(at=moment, kind="queued", detail=detail),),
    )
    insert_job(transaction, job, request, build_id, submission.idempotency_key)
    return job


def _from_cache(transaction: Transaction, submission: _Submission, build: Row[Any], registry: WorkerRegistry) -> Job:
    report = transaction.sql.execute(select(builds.c.report).where(builds.c.id == build.id)).scalar_one()
    job = _add_job(transaction, submission, build.id)
    artifact = Artifact(sha256=build.artifact, size=build.artifact_size)
    fields = result_fields(job, artifact, JobReport.model_validate_json(report), build.device)
    if not registry.capabilities(build.target):
        notice = (
            f"no worker for {build.target} is live; this cached bundle is by the last one's builder, {build.builder}"
        )
        fields["notices"] = (*fields["notices"], notice)
    detail = f"from the cache, built for job {build.job_id}"
    return change_job(transaction, job, detail=detail, cached=True, worker=build.worker, **fields)


def _join(transaction: Transaction, submission: _Submission, build: Row[Any]) -> Job:
    first, _ = read_job(transaction.sql, build.job_id)
    job = _add_job(transaction, submission, build.id, first, f"shares the build of job {first.id}")
    preferred = build.preferred_device or job.prefer_device
    update_build(transaction, build.id, priority=max(build.priority, job.priority), preferred_device=preferred)
    if build.state == JobState.QUEUED:
        return job
    progress = {name: getattr(first, name) for name in ("state", "attempts", "worker", "stage")}
    return change_job(transaction, job, "started", f"on {first.worker}", started_at=job.created_at, **progress)


def _start(transaction: Transaction, submission: _Submission, facts: ModelFacts, registry: WorkerRegistry) -> Job:
    request = submission.request
    needs = submission.spec.needs() | admission.needs_of_model(registry, request.target, facts)
    admission.require_worker(registry, request, needs)
    memory_floor = admission.memory_floor(registry, request, needs, facts.memory)
    build_id = secrets.token_hex(8)
    job = _add_job(transaction, submission, build_id, facts)
    transaction.sql.execute(
        builds.insert().values(
            id=build_id,
            job_id=job.id,
            spec_key=submission.spec_key,
            state=JobState.QUEUED.value,
            target=job.target,
            priority=job.priority,
            has_samples=submission.spec.has_samples,
            needs=" ".join(sorted(needs)),
            memory_floor=memory_floor,
            pinned_device=request.pinned_device,
            preferred_device=request.prefer_device,
            created_at=transaction.now,
            attempts=0,
            faults=0,
            log_lines=0,
            attempt_log_lines=0,
            spec=submission.spec.model_dump_json(),
        )
    )
    transaction.sql.execute(
        build_inputs.insert(), [{"build_id": build_id, "sha256": name} for name in submission.inputs]
    )
    return job
