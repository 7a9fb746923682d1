"""The embedded service, seen from its client.

It is a process of its own, so Celery's global state, signal handlers and logging stay out of the user's program, and
the user's program is never imported again. It takes commands on standard input and stops when that ends, so it
cannot outlive a client that is killed.
"""

from __future__ import annotations

import os
import secrets
import subprocess
import weakref
from contextlib import suppress
from pathlib import Path

from enginesmith.service.failures import as_exception
from enginesmith_shared.errors import InputError, ServiceError
from enginesmith_shared.formats.records import Record
from enginesmith_shared.protocol.rest import JobError
from enginesmith_shared.system import environment
from enginesmith_shared.system.processes import python_command

_LOG_BYTES = 4 << 20


class Reply(Record):
    """The service's answer to a command."""

    address: str = ""
    error: JobError | None = None
    staying: bool = False
    """Answers `stop`: it still has jobs to finish."""


class EmbeddedService:
    def __init__(self) -> None:
        self.token = secrets.token_urlsafe()
        self._log = _log_file()
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                python_command("enginesmith.local.embedded_process"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,  # a Ctrl-C is for the client, which then stops the service in order
            )
        self.close = weakref.finalize(self, _stop, self._process, os.getpid())
        self._started: dict[str, str] = {}
        _tell(self._process, self.token)

    def address(self, *, worker: bool) -> str:
        """Start the gateway, and with `worker` the worker too, unless they are running."""
        part = "worker" if worker or "worker" in self._started else "gateway"
        if part not in self._started:
            _tell(self._process, part)
            reply = _hear(self._process)
            if reply is None:
                raise ServiceError("the embedded service stopped as it started", f"its log is {self._log}")
            if reply.error:
                raise as_exception(reply.error, ServiceError)
            self._started[part] = reply.address
        return self._started[part]

    def outlive_client_for(self, job_id: str) -> None:
        """Have the service stay, in the background, until this job has ended."""
        _tell(self._process, f"finish {job_id}")

    def forget_jobs(self) -> None:
        """Undo `outlive_client_for`. The jobs stay queued, for whoever waits for them next."""
        _tell(self._process, "forget")


def _log_file() -> Path:
    home = environment.home()
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        log = home / "embedded.log"
        log.touch()
        if log.stat().st_size > _LOG_BYTES:
            log.replace(home / "embedded.log.old")
    except OSError as error:
        hint = "set ENGINESMITH_HOME to a folder you can write to"
        raise InputError(f"the embedded service cannot use {home}: {error.strerror}", hint) from error
    return log


def _tell(process: subprocess.Popen[bytes], line: str) -> None:
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.write(f"{line}\n".encode())


def _hear(process: subprocess.Popen[bytes]) -> Reply | None:
    assert process.stdout
    line = process.stdout.readline()
    return Reply.model_validate_json(line) if line else None


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    assert process.stdin and process.stdout
    if os.getpid() != owner:  # a fork of the client
        return
    _tell(process, "stop")
    with process.stdin, process.stdout:
        while (reply := _hear(process)) and not reply.staying:  # a Ctrl-C may have left an answer unread
            pass
    if reply:
        process.returncode = 0  # it is no longer ours to wait for
    process.wait()
