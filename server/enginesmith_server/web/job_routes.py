"""Submitting, following and fetching jobs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any

from anyio import to_thread
from fastapi import Header, Query, Response
from sqlalchemy import bindparam, select

from enginesmith_server.db.database import storable
from enginesmith_server.db.tables import jobs
from enginesmith_server.jobs import transitions, views
from enginesmith_server.jobs.build_logs import read_log
from enginesmith_server.jobs.records import no_such_job
from enginesmith_server.tokens import Role
from enginesmith_server.web.conditional import NOT_MODIFIED, Wait, tagged
from enginesmith_server.web.routing import RAW_BODY, Call, router_for
from enginesmith_shared.precisions import Precision
from enginesmith_shared.protocol.rest import (
    REQUESTS,
    AnyJobRequest,
    Job,
    JobPage,
    JobReport,
    JobState,
    LogPage,
)
from enginesmith_shared.targets import parse_target

IdempotencyKey = Annotated[
    str | None, Header(description="Any unique text. A repeat of it returns the job that it made the first time.")
]
_REPEATED: dict[int | str, dict[str, Any]] = {200: {"model": Job, "description": "The job of an earlier request."}}
if TYPE_CHECKING:
    _Request = AnyJobRequest
else:
    _Request = reduce(or_, REQUESTS.values())
_DOCUMENT = select(jobs.c.document).where(jobs.c.id == bindparam("id"))

reading = router_for(Role.READ, Role.SUBMIT, tags=["jobs"])
submitting = router_for(Role.SUBMIT, tags=["jobs"])


@reading.get("/jobs/{id}", response_model=Job, responses=NOT_MODIFIED)
async def get_job(call: Call, id: str, wait: Wait = 0) -> Response:
    """With `If-None-Match` and `wait`, the answer comes as soon as the job changes."""

    async def read() -> str:
        row = await call.gateway.lookups.row(_DOCUMENT, id=storable(id))
        if not row:
            raise no_such_job(id)
        return str(row[0])

    if wait:
        await _follow(call, id)
    return await tagged(call, read, wait)


@reading.get("/jobs", response_model=JobPage, responses=NOT_MODIFIED)
async def list_jobs(
    call: Call,
    state: Annotated[list[JobState] | None, Query(description="May be repeated.")] = None,
    target: str | None = None,
    q: Annotated[str | None, Query(max_length=1000, description="Words that the name or id must contain.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    cursor: Annotated[str | None, Query(pattern=r"^[0-9]{0,18}$", description="A page's `next_cursor`.")] = None,
    wait: Wait = 0,
) -> Response:
    """Newest first. With `If-None-Match` and `wait`, the answer comes as soon as the page changes."""
    page = partial(
        views.job_page,
        states=state or [],
        target=str(parse_target(target)) if target else None,
        text=q,
        before=int(cursor) if cursor else None,
        limit=limit,
    )
    return await tagged(call, partial(call.query, page), wait)


@reading.get("/jobs/{id}/logs")
async def get_logs(call: Call, id: str, after: Annotated[int, Query(ge=0, lt=2**31)] = 0, wait: Wait = 0) -> LogPage:
    """The lines from number `after` on. With `wait`, the answer comes as soon as there are any or the job ends."""
    if wait:
        await _follow(call, id)
    read = partial(call.query, partial(read_log, job_id=id, after=after))
    return await call.gateway.changes.poll(read, lambda page: bool(page.lines) or page.finished, wait, logs=True)


@reading.get("/jobs/{id}/report", response_model=JobReport, responses=NOT_MODIFIED)
async def get_report(call: Call, id: str) -> Response:
    """The bundle's manifest and measurements, without its engine."""
    return await tagged(call, partial(call.query, partial(views.report_json, job_id=id)))


@submitting.post("/jobs", status_code=201, response_model=Job, responses=_REPEATED)
async def submit_job(call: Call, request: _Request, idempotency_key: IdempotencyKey = None) -> Response:
    """Files are named by their SHA-256. They need to be uploaded only if no identical build is cached."""
    return await _submit(call, partial(call.gateway.submissions.submit, request, idempotency_key))


@submitting.post("/support", status_code=204, openapi_extra=RAW_BODY)
async def check_support(call: Call, target: str, precision: Precision = "fp32") -> None:
    """Ask before an upload whether the fleet can build a model. The body is its ONNX, with large weights external."""
    check = partial(call.gateway.submissions.check_support, await call.read_body(), target, precision)
    await to_thread.run_sync(check, limiter=call.app.state.submission_threads)


@submitting.post("/jobs/{id}/retry", status_code=201, response_model=Job, responses=_REPEATED)
async def retry_job(call: Call, id: str, idempotency_key: IdempotencyKey = None) -> Response:
    """Submit a finished job's request again, as a new job."""
    return await _submit(call, partial(call.gateway.submissions.retry, id, idempotency_key))


@submitting.post("/jobs/{id}/cancel")
def cancel_job(call: Call, id: str) -> Job:
    """A job that has ended is returned as it is. A build that other jobs share goes on for them."""
    with call.gateway.database.write() as transaction:
        return transitions.cancel(transaction, id)


async def _submit(call: Call, submit: Callable[[], tuple[Job, bool]]) -> Response:
    job, is_new = await to_thread.run_sync(submit, limiter=call.app.state.submission_threads)
    headers = {"Location": f"{call.scope.get('root_path', '')}/v1/jobs/{job.id}"}
    return Response(job.model_dump_json(), 201 if is_new else 200, headers, "application/json")


async def _follow(call: Call, job_id: str) -> None:
    if call.gateway.scope.follow(storable(job_id)):
        await to_thread.run_sync(call.gateway.dispatch.notify_idle_workers)
