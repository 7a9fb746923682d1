"""`Client`: compile models and follow jobs, on a gateway or on the embedded service."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from enginesmith.service.downloads import check_output, save_bundle
from enginesmith.service.failures import require_success
from enginesmith.service.option_parameters import with_option_parameters
from enginesmith.service.progress import Progress
from enginesmith.service.submission import Submission
from enginesmith_shared.errors import BuildError, EnginesmithError, InputError
from enginesmith_shared.options import parse_options
from enginesmith_shared.protocol.connection import ANSWER_SECONDS, FIRST_CONTACT_SECONDS, Connection
from enginesmith_shared.protocol.rest import Job, JobPage, JobState, LogPage, TargetInfo, WorkerInfo
from enginesmith_shared.system import environment
from enginesmith_shared.system.files import StrPath, existing_file
from enginesmith_shared.targets import parse_target

if TYPE_CHECKING:
    from enginesmith.local.embedded import EmbeddedService

_POLL_SECONDS = 20.0
_PAGE_JOBS = 100
_LOST_FILES = ("input_lost", "damaged_blob", "artifact_gone")


class Client:
    """A compile service. Safe to share between threads.

    `server` and `token` default to `ENGINESMITH_SERVER` and `ENGINESMITH_TOKEN`. With no server, the embedded service
    starts on first use and runs until `close`, the end of a `with` block, or the end of the program. It then stays in
    the background for any job submitted with `wait=False`, unless the block ended in an exception.
    """

    def __init__(
        self, server: str | None = None, token: str | None = None, *, progress: Progress | None = None
    ) -> None:
        self.server = server or environment.text("SERVER")
        """None for the embedded service."""
        self._token = token or environment.text("TOKEN")
        self._progress = progress or Progress()
        self._lock = threading.Lock()
        self._embedded: EmbeddedService | None = None
        self._connection: Connection | None = None

    def __enter__(self) -> Client:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        if error_type and self._embedded:
            self._embedded.forget_jobs()
        self.close()

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            if self._embedded:
                self._embedded.close()
            self._connection = self._embedded = None

    @with_option_parameters()
    def compile(
        self,
        onnx: StrPath,
        npz: StrPath | None = None,
        *,
        output: StrPath | None = None,
        cache: bool = True,
        wait: bool = True,
        name: str | None = None,
        priority: int = 5,
        wait_for_worker: bool = False,
        ignore_memory: bool = False,
        **options: Any,
    ) -> Job:
        """Build an engine and save its bundle at `output`. With `wait=False`, return the job once it is accepted.

        `options` are the build options, named as the flags of `enginesmith compile` are. `arch_spec` is required.

        Raises `InputError` for files or options that cannot be used, `BuildError` if the job ends without a bundle,
        and `ServiceError` if the service cannot be reached or refuses the token.
        """
        build = parse_options(options)
        model, samples = existing_file(onnx, "ONNX file"), None if npz is None else existing_file(npz, "npz")
        if output is not None:
            check_output(output, (model, samples))
        submission = Submission(
            model,
            samples,
            **dict(build) | {"target": options["arch_spec"]},  # an alias tells the gateway which model to prefer
            cache=cache,
            name=(name or model.stem).encode(errors="replace").decode(),
            priority=priority,
            wait_for_worker=wait_for_worker and bool(self.server),  # no other worker ever joins the embedded one
            ignore_memory=ignore_memory,
        )
        if not wait:
            job = self._submit(submission)
            if self._embedded and not job.state.finished:
                self._embedded.outlive_client_for(job.id)
            return job
        try:
            return self._complete(self._submit(submission), output)
        except EnginesmithError as error:
            if error.code not in _LOST_FILES:
                raise
            self._progress.notice(f"{error.message}; building again")
        return self._complete(self._submit(submission), output)

    def job(self, job_id: str) -> Job:
        connection = self._connect()
        return connection.parse(Job, connection.request("GET", _route(job_id)))

    def jobs(
        self, *, state: str | None = None, target: str | None = None, search: str | None = None, limit: int = 50
    ) -> list[Job]:
        """The newest jobs first. `search` looks in names."""
        filters = {"state": state and _parse_state(state), "target": target and str(parse_target(target)), "q": search}
        connection = self._connect()
        found: list[Job] = []
        cursor = None
        while len(found) < limit:
            query = {**filters, "limit": min(limit - len(found), _PAGE_JOBS), "cursor": cursor}
            answer = connection.request("GET", "/v1/jobs", params={key: value for key, value in query.items() if value})
            page = connection.parse(JobPage, answer)
            found += page.jobs
            if not (cursor := page.next_cursor):
                break
        return found

    def wait(self, job_id: str, *, output: StrPath | None = None, timeout: float | None = None) -> Job:
        """Wait for a job to succeed, and save its bundle if `output` is given. Raises as `compile` does."""
        if output is not None:
            check_output(output)
        return self._complete(self.job(job_id), output, timeout)

    def logs(self, job_id: str, *, follow: bool = False) -> Iterator[str]:
        """The lines of a job's log so far, or with `follow` until it has ended."""
        connection = self._connect(worker=follow and not self.job(job_id).state.finished)
        after, wait = 0, _POLL_SECONDS if follow else 0
        while True:
            query = {"after": after, "wait": wait}
            answer = connection.request("GET", f"{_route(job_id)}/logs", params=query, seconds=wait + ANSWER_SECONDS)
            page = connection.parse(LogPage, answer)
            yield from page.lines
            if page.finished or not (page.lines or follow):
                return
            after = page.next

    def download(self, job_id: str, output: StrPath) -> Path:
        """Save the bundle of a job that has succeeded, checked against its SHA-256."""
        job = self.job(job_id)
        require_success(job)
        return save_bundle(self._connect(), job, output, self._progress)

    def cancel(self, job_id: str) -> Job:
        """A build that other jobs share goes on for them."""
        connection = self._connect()
        return connection.parse(Job, connection.request("POST", f"{_route(job_id)}/cancel"))

    def targets(self) -> list[TargetInfo]:
        connection = self._connect(worker=True)
        return connection.parse(list[TargetInfo], connection.request("GET", "/v1/targets"))

    def workers(self) -> list[WorkerInfo]:
        connection = self._connect(worker=True)
        return connection.parse(list[WorkerInfo], connection.request("GET", "/v1/workers"))

    def _connect(self, *, worker: bool = False) -> Connection:
        """`worker` says whether the embedded service needs its worker, which is slower to start."""
        with self._lock:
            server, token = self.server, self._token
            if server is None:
                from enginesmith.local.embedded import EmbeddedService

                self._embedded = self._embedded or EmbeddedService()
                server, token = self._embedded.address(worker=worker), self._embedded.token
            if self._connection is None:
                self._connection = Connection(
                    server,
                    token,
                    patience=environment.seconds("RETRY_SECONDS", 120 if self.server else 5),
                    first_patience=environment.seconds("RETRY_SECONDS", FIRST_CONTACT_SECONDS),
                    on_retry=self._progress.notice,
                )
            return self._connection

    def _submit(self, submission: Submission) -> Job:
        try:
            job = submission.send(self._connect(worker=True), self._progress)
        except BuildError as error:
            if error.code == "no_worker" and not self.server:
                here = ", ".join(each.target for each in self.targets() if each.workers)
                error.hint = f"this machine builds for {here}; set ENGINESMITH_SERVER to use a fleet that has more"
            raise
        self._progress.job(job)
        return job

    def _complete(self, job: Job, output: StrPath | None, timeout: float | None = None) -> Job:
        if not job.state.finished:
            job = self._follow(job, timeout)
        self._progress.job(job)
        require_success(job)
        if output is not None:
            save_bundle(self._connect(), job, output, self._progress)
        return job

    def _follow(self, job: Job, timeout: float | None) -> Job:
        connection = self._connect(worker=True)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        seen = '"nothing yet"'
        while not job.state.finished:
            self._progress.job(job)
            wait = min(deadline - time.monotonic(), _POLL_SECONDS)
            if wait <= 0:
                message = f"job {job.id} is still {job.state.value} after {timeout:g} s"
                raise BuildError(message, "wait again, or cancel it", code="timeout")
            answer = connection.request(
                "GET",
                _route(job.id),
                params={"wait": round(wait, 3)},
                headers={"If-None-Match": seen},
                allow=(304,),
                seconds=wait + ANSWER_SECONDS,
            )
            if answer.status_code != 304:
                job, seen = connection.parse(Job, answer), answer.headers.get("ETag", seen)
            elif job.state is JobState.QUEUED and not self._has_worker(job.target):
                self._progress.notice(f"no live worker builds for {job.target}, so job {job.id} waits for one")
        return job

    def _has_worker(self, target: str) -> bool:
        return any(each.target == target and each.workers for each in self.targets())


def _route(job_id: str) -> str:
    if not re.fullmatch(r"[0-9A-Za-z_-]{1,100}", job_id.strip()):
        raise InputError(f"there is no job {job_id!r}", "enginesmith jobs list shows the ids", code="not_found")
    return f"/v1/jobs/{job_id.strip()}"


def _parse_state(text: str) -> str:
    known = [state.value for state in JobState]
    name = text.strip().lower().replace("canceled", "cancelled")
    if name not in known:
        raise InputError(f"unknown state {text!r}", f"the states are {', '.join(known)}")
    return name
