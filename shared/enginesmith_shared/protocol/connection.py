"""Requests to a gateway: retried with back-off, and with its refusals turned into our errors."""

from __future__ import annotations

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlencode

from pydantic import TypeAdapter, ValidationError
from urllib3.util import Url, parse_url

from enginesmith_shared import __version__
from enginesmith_shared.errors import BuildError, EnginesmithError, InputError, ServiceError
from enginesmith_shared.formats.records import Record
from enginesmith_shared.protocol.rest import Problem
from enginesmith_shared.protocol.transport import Answer, Transport, TransportError
from enginesmith_shared.system.sizes import format_bytes

T = TypeVar("T")
log = logging.getLogger("enginesmith.transport")

FIRST_CONTACT_SECONDS = 10.0
ANSWER_SECONDS = 30.0
_FIRST_ANSWER_SECONDS = 15.0
_NOTICED_SECONDS = 2.0  # a longer pause is explained at once
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_BUILD_REFUSALS = (
    "no_worker",
    "memory_exceeded",
    "unsupported_operator",
    "unsupported_option",
    "unsupported_precision",
)
PROXY_LIMIT_HINT = "raise the proxy's limit on the size of a request; in nginx, set client_max_body_size 0"
_ADDRESS_HINT = "check --server or ENGINESMITH_SERVER, and that enginesmith serve is running there"


class Interrupted(Exception):
    """An attempt failed in a way that may pass.

    `progressed` restarts the patience. An error as the reason is the one to raise if it does not pass; any other
    reason means that the service was not reached. `retry_after` is the pause that the service asked for.
    """

    def __init__(self, reason: str | ServiceError, *, progressed: bool = False, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.progressed, self.retry_after = progressed, retry_after


class Connection:
    """An HTTP client for one gateway, with retries.

    Thread-safe. Every request to the gateway is safe to repeat, so each is, for up to `patience` seconds.

    An address that has never answered is more often mistyped than restarting, and gets only `first_patience`.
    """

    def __init__(
        self,
        server: str,
        token: str | None,
        *,
        patience: float,
        first_patience: float = FIRST_CONTACT_SECONDS,
        on_retry: Callable[[str], None] = log.warning,
    ) -> None:
        url = parse_server(server)
        self._base = url.url.rstrip("/")
        self.address = url._replace(auth=None).url.rstrip("/")
        self._headers = {"User-Agent": f"enginesmith/{__version__}"} | _authorization(token)
        self.longest_pause = 2.0
        self.longest_retry_after = math.inf
        self._patience, self._first_patience = patience, first_patience
        self._on_retry = on_retry
        self._answered = False
        self._transport = Transport()

    def close(self) -> None:
        self._transport.close()

    def request(self, method: str, path: str, body: Record | None = None, **options: Any) -> Answer:
        """`send`, retried."""
        return self.retry(lambda: self.send(method, path, body, **options))

    def send(
        self,
        method: str,
        path: str,
        body: Record | None = None,
        *,
        params: Mapping[str, object] | None = None,
        headers: dict[str, str] | None = None,
        **options: Any,
    ) -> Answer:
        """One attempt at a route of the gateway."""
        headers = self._headers | (headers or {})
        if body is not None:
            headers["Content-Type"] = "application/json"
            options["content"] = body.model_dump_json().encode()
        query = f"?{urlencode(params)}" if params else ""
        return self.send_to(self._base + path + query, method, headers=headers, **options)

    def send_to(
        self, url: str, method: str, *, allow: tuple[int, ...] = (), seconds: float = ANSWER_SECONDS, **options: Any
    ) -> Answer:
        """One attempt at any address, without the token. A status that is not 2xx or in `allow` raises."""
        seconds = seconds if self._answered else min(seconds, _FIRST_ANSWER_SECONDS)
        response = self._transport.send(method, url, seconds=seconds, **options)
        if response.is_success or response.status_code in allow:
            self._answered = True
            return response
        raise self._refusal(response)

    def retry(self, attempt: Callable[[], T], stop: threading.Event | None = None) -> T:
        """Call `attempt` until it gets through, the patience is spent, or `stop` is set."""
        stop = stop or threading.Event()
        failures, since, told = 0, time.monotonic(), False
        while True:
            try:
                return attempt()
            except (TransportError, Interrupted) as error:
                cause = error if isinstance(error, Interrupted) else Interrupted(str(error))
                if cause.progressed:
                    failures = 0
                if self._answered and not failures:
                    since = time.monotonic()
                final = cause.args[0]
                if not isinstance(final, ServiceError):
                    final = ServiceError(f"cannot reach the service at {self.address}: {final}", _ADDRESS_HINT)
                patience = self._patience if self._answered else self._first_patience
                pause = min(0.1 * 2 ** min(failures, 10), self.longest_pause) * random.uniform(0.7, 1.0)
                pause += min(cause.retry_after, self.longest_retry_after)
                if time.monotonic() + pause > since + patience:
                    raise final from error
                failures += 1
                if not told and (failures > 4 or pause > _NOTICED_SECONDS):
                    told = True
                    self._on_retry(f"{final.message}; trying again for up to {patience:.0f} s")
                if stop.wait(pause):
                    raise final from error

    def parse(self, kind: type[T], response: Answer) -> T:
        try:
            parsed: T = _adapter(kind).validate_json(response.content)  # type: ignore[arg-type]
        except ValidationError as error:
            raise self._not_a_gateway(response) from error
        return parsed

    def _refusal(self, response: Answer) -> Exception:
        problem = None
        with suppress(ValidationError):
            problem = Problem.model_validate_json(response.content)
            self._answered = True
        status = response.status_code
        if status in _PASSING_STATUSES:
            return Interrupted(self._passing_reason(response, problem), retry_after=_retry_after(response))
        if problem is None and status == 413:
            size = response.sent_bytes
            message = (
                f"a proxy in front of the service at {self.address} refuses a request of {format_bytes(size)} (413)"
            )
            return InputError(message, PROXY_LIMIT_HINT, code="too_large")
        if problem is None:
            return self._not_a_gateway(response)
        kind: type[EnginesmithError] = InputError
        if status in (401, 403, 421) or status >= 500:
            kind = ServiceError
        elif problem.code in _BUILD_REFUSALS:
            kind = BuildError
        return kind(problem.detail, problem.hint, code=problem.code)

    def _passing_reason(self, response: Answer, problem: Problem | None) -> str | ServiceError:
        answer = f"it answers {response.status_line}"
        if response.status_code == 429:
            if problem:
                return ServiceError(problem.detail, problem.hint, code=problem.code)
            return ServiceError(f"a proxy in front of the service limits requests: {answer}", "try again later")
        # The gateway's answer to HEAD has a problem's type, and no body.
        if problem or response.headers.get("content-type") == "application/problem+json":
            message = f"the service at {self.address} is up but cannot serve: {problem.detail if problem else answer}"
            return ServiceError(message, (problem and problem.hint) or "try again; the gateway's log has the cause")
        return answer

    def _not_a_gateway(self, response: Answer) -> ServiceError:
        url = response.url._replace(query=None)
        moved = f", pointing to {response.redirect}" if response.redirect else ""
        return ServiceError(
            f"{url} does not answer as an Enginesmith service: {response.status_line}{moved}",
            "check the address, any proxy or object store on the way, and that both ends run the same release",
            code="unexpected_answer",
        )


def parse_server(text: str) -> Url:
    """A gateway's address as people type it: the scheme may be missing, and `/v1` may be there."""
    address = text.strip().rstrip("/").removesuffix("/v1")
    with suppress(ValueError):
        url = parse_url(address if "://" in address else f"http://{address}")
        (url.host or "").encode("idna")  # refuses an empty or overlong label, as resolving the name would
        if url.scheme in ("http", "https") and url.host and not url.query and not url.fragment:
            return url
    raise InputError(f"{text!r} is not the address of a service", "write it as http://HOST:PORT")


def _retry_after(response: Answer) -> float:
    """The header gives seconds or a date."""
    text = response.headers.get("retry-after", "").strip()
    with suppress(ValueError):
        return max(float(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time(), 0)
    return 0


def _authorization(token: str | None) -> dict[str, str]:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ServiceError("the token holds characters that no token has", "copy ENGINESMITH_TOKEN again")
    return {"Authorization": f"Bearer {token}"} if token else {}


_adapter = cache(TypeAdapter)
