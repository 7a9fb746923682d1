"""Moving files named by SHA-256: streamed, skipped when already stored, resumed, and checked."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urljoin

from enginesmith_shared.errors import EnginesmithError, ServiceError
from enginesmith_shared.protocol.connection import PROXY_LIMIT_HINT, Connection, Interrupted
from enginesmith_shared.protocol.rest import UploadRequest, UploadTicket
from enginesmith_shared.protocol.transport import Answer, ConnectionCut, TransportError
from enginesmith_shared.system.files import CHUNK_BYTES, sha256_file
from enginesmith_shared.system.hashing import BackgroundSha256
from enginesmith_shared.system.sizes import format_bytes

OnBytes = Callable[[int], None]
"""Told how many bytes of the file have been moved so far."""

_STORING_SECONDS = 600.0  # before it answers, the gateway may hash or copy the whole blob
_SENT_BYTES = 256 << 10  # each piece must leave within the timeout, on a slow link too
_REDIRECTS = (302, 303, 307, 308)


class DamagedBlobError(ServiceError):
    """What was downloaded does not match its SHA-256."""

    code = "damaged_blob"


class _Unreadable(Exception):
    """Carries a file's `OSError` past urllib3, which would take it for the network's."""


@dataclass(frozen=True)
class Blob:
    path: Path
    sha256: str
    size: int

    @classmethod
    def of(cls, path: Path) -> Blob:
        return cls(path, sha256_file(path), path.stat().st_size)

    def chunks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            while chunk := file.read(min(CHUNK_BYTES, self.size - file.tell())):
                yield chunk


def is_stored(connection: Connection, blob: Blob) -> bool:
    # The answer to HEAD has no body to explain a refusal, so that is left to the upload.
    return connection.request("HEAD", f"/v1/blobs/{blob.sha256}", allow=(401, 403, 404)).is_success


def upload(
    connection: Connection, blob: Blob, on_bytes: OnBytes = lambda count: None, stop: threading.Event | None = None
) -> None:
    route = f"/v1/blobs/{blob.sha256}"
    length = {"Content-Length": str(blob.size)}

    def chunks() -> Iterator[bytes]:
        sent = 0
        try:
            for chunk in blob.chunks():
                for start in range(0, len(chunk), _SENT_BYTES):
                    yield chunk[start : start + _SENT_BYTES]
                on_bytes(sent := sent + len(chunk))
            if sent != blob.size:
                raise OSError(f"{blob.path} changed while it was being uploaded")
        except OSError as error:
            raise _Unreadable(error) from error

    def attempt() -> None:
        answer = connection.send("POST", f"{route}/upload", UploadRequest(size=blob.size))
        ticket = connection.parse(UploadTicket, answer)
        if ticket.url:
            headers = {name.title(): value for name, value in ticket.headers.items()} | length
            if _try_store(connection, ticket.url, "PUT", headers=headers, content=chunks()):
                connection.send("POST", f"{route}/complete", seconds=_STORING_SECONDS)
                return
        try:
            connection.send("PUT", route, headers=length, content=chunks(), seconds=_STORING_SECONDS)
        except ConnectionCut as error:
            # A proxy that refuses a body may close the connection before its 413 can be read.
            message = f"the service answers, but the upload of {blob.path.name} ({format_bytes(blob.size)}) is cut off"
            raise Interrupted(ServiceError(message, f"check the network, or {PROXY_LIMIT_HINT}")) from error

    try:
        connection.retry(attempt, stop)
    except _Unreadable as failure:
        raise failure.args[0] from None


def download(
    connection: Connection,
    route: str,
    sha256: str,
    path: Path,
    on_bytes: OnBytes = lambda count: None,
    stop: threading.Event | None = None,
) -> None:
    """Fill `path`, carrying on from any bytes it holds. A mismatch is fetched afresh once before it is an error."""
    with path.open("a+b") as file:
        for _ in range(2):
            transfer = _Download(connection, route, file, on_bytes)
            connection.retry(transfer.attempt, stop)
            if transfer.digest.hexdigest() == sha256:
                return
            file.truncate(0)
    # The gateway hashes its own copy and drops it if it is damaged, so that it is not served again.
    connection.request("POST", f"/v1/blobs/{sha256}/check", allow=(404,), seconds=_STORING_SECONDS)
    raise DamagedBlobError(f"the file that the service sent does not match its SHA-256, {sha256}", "compile again")


class _Download:
    def __init__(self, connection: Connection, route: str, file: BinaryIO, on_bytes: OnBytes) -> None:
        self._connection, self._route, self._file, self._on_bytes = connection, route, file, on_bytes
        self.digest = BackgroundSha256()
        self._params: dict[str, str] = {}
        file.seek(0)
        while chunk := file.read(CHUNK_BYTES):
            self.digest.update(chunk)

    def attempt(self) -> None:
        start = self._file.tell()
        with closing(self._open(start)) as response:
            if response.status_code == 416:  # every byte is here already
                return
            if start and response.status_code != 206:  # after a needless truncate, ext4 flushes the file as it closes
                self._file.seek(0)
                self._file.truncate()
                self.digest = BackgroundSha256()
            try:
                self._receive(response)
            except TransportError as error:
                if self._file.tell() <= start:  # perhaps from a store that answers and sends nothing
                    self._params = {"redirect": "false"}
                raise Interrupted(f"the download was cut ({error})", progressed=self._file.tell() > start) from error

    def _receive(self, response: Answer) -> None:
        reported = self._file.tell()
        for chunk in response.chunks():
            self._file.write(chunk)
            self.digest.update(chunk)
            if self._file.tell() - reported >= CHUNK_BYTES:
                self._on_bytes(reported := self._file.tell())
        self._on_bytes(self._file.tell())

    def _open(self, start: int) -> Answer:
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        response = self._connection.send(
            "GET", self._route, params=self._params, headers=headers, allow=(*_REDIRECTS, 416), stream=True
        )
        if not response.redirect:
            return response
        response.close()
        store = urljoin(response.url.url, response.redirect)
        options: dict[str, Any] = {"headers": headers, "allow": (416,), "stream": True}
        return _try_store(self._connection, store, "GET", **options) or self._connection.send(
            "GET", self._route, params={"redirect": "false"}, **options
        )


def _try_store(connection: Connection, url: str, method: str, **options: Any) -> Answer | None:
    """None if the object store refuses, hangs up or is out of reach. The gateway can then carry the bytes."""
    try:
        return connection.send_to(url, method, **options)
    except (TransportError, EnginesmithError, Interrupted):
        return None
