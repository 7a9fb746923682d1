"""Requests to a gateway: retried with back-off, and with its refusals turned into our errors."""

from __future__ import annotations

import logging
import random
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import httpx
from pydantic import TypeAdapter, ValidationError

from enginesmith_shared import __version__
from enginesmith_shared.errors import BuildError, EnginesmithError, InputError, ServiceError
from enginesmith_shared.formats.records import Record
from enginesmith_shared.protocol.rest import Problem

T = TypeVar("T")
log = logging.getLogger("enginesmith.transport")

FIRST_CONTACT_SECONDS = 10.0
ANSWER_SECONDS = 30.0
_FIRST_ANSWER_SECONDS = 15.0
_CONNECT_SECONDS = 5.0
_LOOPBACK = re.compile(r"localhost|127(\.[0-9]+){3}|::1")
_PASSING_STATUSES = (408, 500, 502, 503, 504)
_BUILD_REFUSALS = (
    "no_worker",
    "memory_exceeded",
    "unsupported_operator",
    "unsupported_option",
    "unsupported_precision",
)
_ADDRESS_HINT = "check --server or ENGINESMITH_SERVER, and that enginesmith serve is running there"


class Interrupted(Exception):
    """An attempt failed in a way that may pass. `progressed` restarts the patience."""

    def __init__(self, reason: str, *, progressed: bool = False) -> None:
        super().__init__(reason)
        self.progressed = progressed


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
        self.url = parse_server(server)
        self.address = str(self.url.copy_with(userinfo=b"")).rstrip("/")
        self._headers = {"User-Agent": f"enginesmith/{__version__}"} | _authorization(token)
        self.longest_pause = 2.0
        self._patience, self._first_patience = patience, first_patience
        self._on_retry = on_retry
        self._answered = False
        self._lock = threading.Lock()
        self._pools: dict[tuple[bool, bool], httpx.Client] = {}

    def close(self) -> None:
        with self._lock:
            while self._pools:
                self._pools.popitem()[1].close()

    def request(self, method: str, path: str, body: Record | None = None, **options: Any) -> httpx.Response:
        """`send`, retried."""
        return self.retry(lambda: self.send(method, path, body, **options))

    def send(
        self,
        method: str,
        path: str,
        body: Record | None = None,
        *,
        headers: dict[str, str] | None = None,
        **options: Any,
    ) -> httpx.Response:
        """One attempt at a route of the gateway."""
        headers = self._headers | (headers or {})
        if body is not None:
            headers["Content-Type"] = "application/json"
            options["content"] = body.model_dump_json()
        return self.send_to(httpx.URL(str(self.url).rstrip("/") + path), method, headers=headers, **options)

    def send_to(
        self,
        url: httpx.URL,
        method: str,
        *,
        allow: tuple[int, ...] = (),
        seconds: float = ANSWER_SECONDS,
        stream: bool = False,
        **options: Any,
    ) -> httpx.Response:
        """One attempt at any address, without the token. A status that is not 2xx or in `allow` raises."""
        pool = self._pool(url)
        seconds = seconds if self._answered else min(seconds, _FIRST_ANSWER_SECONDS)
        timeout = httpx.Timeout(seconds, connect=_CONNECT_SECONDS)
        response = pool.send(pool.build_request(method, url, timeout=timeout, **options), stream=stream)
        if response.is_success or response.status_code in allow:
            self._answered = True
            return response
        response.read()
        raise self._refusal(response)

    def retry(self, attempt: Callable[[], T], stop: threading.Event | None = None) -> T:
        """Call `attempt` until it gets through, the patience is spent, or `stop` is set."""
        stop = stop or threading.Event()
        failures, since = 0, time.monotonic()
        while True:
            try:
                return attempt()
            except (httpx.RequestError, Interrupted) as error:
                if isinstance(error, Interrupted) and error.progressed:
                    failures = 0
                if self._answered and not failures:
                    since = time.monotonic()
                reason = f"cannot reach the service at {self.address}: {str(error) or type(error).__name__}"
                patience = self._patience if self._answered else self._first_patience
                pause = min(0.1 * 2 ** min(failures, 10), self.longest_pause) * random.uniform(0.7, 1.0)
                if time.monotonic() + pause > since + patience or stop.wait(pause):
                    raise ServiceError(reason, _ADDRESS_HINT) from error
                failures += 1
                if failures == 4:
                    self._on_retry(f"{reason}; trying again for up to {patience:.0f} s")

    def parse(self, kind: type[T], response: httpx.Response) -> T:
        try:
            parsed: T = _adapter(kind).validate_json(response.content)  # type: ignore[arg-type]
        except ValidationError as error:
            raise self._not_a_gateway(response) from error
        return parsed

    def _pool(self, url: httpx.URL) -> httpx.Client:
        """The connection pool for an address.

        Certificates are slow to load, so plain HTTP goes without, and a proxy is never asked for loopback.
        """
        secure, remote = key = (url.scheme == "https", not _LOOPBACK.fullmatch(url.host))
        with self._lock:
            if key not in self._pools:
                limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
                verify = httpx.create_ssl_context() if secure or remote else False
                self._pools[key] = httpx.Client(verify=verify, trust_env=remote, limits=limits)
            return self._pools[key]

    def _refusal(self, response: httpx.Response) -> Exception:
        problem = None
        with suppress(ValidationError):
            problem = Problem.model_validate_json(response.content)
            self._answered = True
        status = response.status_code
        if status in _PASSING_STATUSES:
            return Interrupted(problem.detail if problem else f"it answers {status} {response.reason_phrase}")
        if problem is None:
            return self._not_a_gateway(response)
        kind: type[EnginesmithError] = InputError
        if status in (401, 403, 421, 429) or status >= 500:
            kind = ServiceError
        elif problem.code in _BUILD_REFUSALS:
            kind = BuildError
        return kind(problem.detail, problem.hint, code=problem.code)

    def _not_a_gateway(self, response: httpx.Response) -> ServiceError:
        url = response.request.url.copy_with(userinfo=b"", query=None)
        moved = f", pointing to {response.headers['location']}" if response.has_redirect_location else ""
        return ServiceError(
            f"{url} does not answer as an Enginesmith service: {response.status_code} {response.reason_phrase}{moved}",
            "check the address, any proxy or object store on the way, and that both ends run the same release",
            code="unexpected_answer",
        )


def parse_server(text: str) -> httpx.URL:
    """A gateway's address as people type it: the scheme may be missing, and `/v1` may be there."""
    address = text.strip().rstrip("/").removesuffix("/v1")
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(address if "://" in address else f"http://{address}")
        url.host.encode("idna")  # refuses an empty or overlong label, as resolving the name would
        if url.scheme in ("http", "https") and url.host and not url.query and (url.port or 0) < 65536:
            return url
    raise InputError(f"{text!r} is not the address of a service", "write it as http://HOST:PORT")


def _authorization(token: str | None) -> dict[str, str]:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ServiceError("the token holds characters that no token has", "copy ENGINESMITH_TOKEN again")
    return {"Authorization": f"Bearer {token}"} if token else {}


_adapter = cache(TypeAdapter)
