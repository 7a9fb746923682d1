"""One HTTP request to any address: its connection, certificates and proxy. Nothing here is retried.

It is on urllib3, which loads in a third of httpx's time and reads a body in large pieces.
"""

from __future__ import annotations

import os
import re
import ssl
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote

import urllib3
from urllib3.exceptions import HTTPError, ProtocolError
from urllib3.util import Url, make_headers, parse_url

from enginesmith_shared.system.files import CHUNK_BYTES

_CONNECT_SECONDS = 5.0
_IDLE_SECONDS = 2.0  # after which a connection is not reused, since a router may have dropped it without a word
_BUFFERED_BYTES = 16 << 10
_LOOPBACK = re.compile(r"localhost|127(\.[0-9]+){3}|\[::1\]")


class TransportError(Exception):
    """There was no answer, or only part of one."""


class ConnectionCut(TransportError):
    """The other end was reached, and hung up."""


@dataclass(frozen=True)
class Answer:
    url: Url
    sent_bytes: int
    _response: urllib3.BaseHTTPResponse

    @property
    def status_code(self) -> int:
        return self._response.status

    @property
    def status_line(self) -> str:
        return f"{self._response.status} {self._response.reason}"

    @property
    def is_success(self) -> bool:
        return 200 <= self._response.status < 300

    @property
    def headers(self) -> Mapping[str, str]:
        return self._response.headers

    @property
    def redirect(self) -> str | None:
        return self._response.get_redirect_location() or None

    @property
    def content(self) -> bytes:
        with _transport_errors():
            return self._response.data

    def chunks(self) -> Iterator[bytes]:
        """The body of a streamed answer, as it arrives and with no decoding."""
        with _transport_errors():
            while chunk := self._response.read1(CHUNK_BYTES, decode_content=False):
                yield chunk

    def close(self) -> None:
        self._response.close()


class Transport:
    """Thread-safe. Each thread has its own connections, which end with it."""

    def __init__(self) -> None:
        self._threads = threading.local()

    def close(self) -> None:
        self._threads = threading.local()  # urllib3 closes a pool once nothing refers to it

    def send(
        self,
        method: str,
        address: str,
        *,
        seconds: float,
        headers: Mapping[str, str] | None = None,
        content: bytes | Iterable[bytes] | None = None,
        stream: bool = False,
    ) -> Answer:
        """Raises `TransportError`. `content` in pieces needs a Content-Length among the headers."""
        with _transport_errors():
            url, fields = parse_url(address), urllib3.HTTPHeaderDict(headers)
            if url.auth:
                fields.update(make_headers(basic_auth=unquote(url.auth), basic_auth_encoding="utf-8"))
            url = url._replace(auth=None)
            size = len(content) if isinstance(content, bytes) else int(fields.get("Content-Length", 0))
            # urllib3 sends a body under the timeout for connecting.
            timeout = urllib3.Timeout(connect=seconds if size > _BUFFERED_BYTES else _CONNECT_SECONDS, read=seconds)
            response = self._pool(url).urlopen(
                method,
                url.url,
                body=content,
                headers=fields,
                timeout=timeout,
                retries=False,
                redirect=False,
                preload_content=not stream,
            )
        return Answer(url, size, response)

    def _pool(self, url: Url) -> urllib3.PoolManager:
        pools: dict[str | None, tuple[urllib3.PoolManager, float]] = vars(self._threads).setdefault("pools", {})
        origin = f"{url.scheme}://{url.netloc}"
        pool, used_at = pools.get(origin, (None, 0.0))
        if pool is None or time.monotonic() - used_at > _IDLE_SECONDS:
            pool = self._new_pool(url)
        pools[origin] = pool, time.monotonic()
        return pool

    def _new_pool(self, url: Url) -> urllib3.PoolManager:
        """Certificates are slow to load, so plain HTTP goes without."""
        proxy = _proxy_for(url)
        trust = self._trust if "https" in (url.scheme, proxy and proxy.scheme) else None
        if proxy is None:
            return urllib3.PoolManager(ssl_context=trust)
        if proxy.scheme in ("socks5", "socks5h"):
            from urllib3.contrib.socks import SOCKSProxyManager

            user, _, password = (proxy.auth or "").partition(":")
            address = proxy._replace(scheme="socks5h", auth=None).url  # the proxy resolves names
            return SOCKSProxyManager(address, unquote(user) or None, unquote(password) or None, ssl_context=trust)
        return urllib3.ProxyManager(
            proxy._replace(auth=None).url,
            proxy_headers=make_headers(proxy_basic_auth=proxy.auth and unquote(proxy.auth)),
            proxy_ssl_context=trust,
            ssl_context=trust,
        )

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        import certifi

        file, folder = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
        return ssl.create_default_context(cafile=file or (None if folder else certifi.where()), capath=folder)


def _proxy_for(url: Url) -> Url | None:
    """The one that the environment names. Loopback is never sent to a proxy."""
    if _LOOPBACK.fullmatch(url.host or ""):
        return None
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    proxy = proxies.get(url.scheme or "") or proxies.get("all")
    if not proxy or proxy_bypass(url.netloc or ""):
        return None
    return parse_url(proxy if "://" in proxy else f"http://{proxy}")


@contextmanager
def _transport_errors() -> Iterator[None]:
    """With the system's own words for the cause, in place of urllib3's wrappers."""
    try:
        yield
    except HTTPError as error:
        cause: BaseException = error
        while isinstance(cause, HTTPError) and (inner := cause.__cause__ or cause.__context__):
            cause = inner
        is_cut = isinstance(error, ProtocolError) and not isinstance(cause, TimeoutError)
        raise (ConnectionCut if is_cut else TransportError)(str(cause) or type(cause).__name__) from error
