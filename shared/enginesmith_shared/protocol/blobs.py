"""Moving files named by SHA-256: streamed, skipped when already stored, resumed, and checked."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import httpx

from enginesmith_shared.errors import ServiceError
from enginesmith_shared.protocol.connection import Connection, Interrupted
from enginesmith_shared.protocol.rest import UploadRequest, UploadTicket
from enginesmith_shared.system.files import CHUNK_BYTES, sha256_file

OnBytes = Callable[[int], None]
"""Told how many bytes of the file have been moved so far."""

_STORING_SECONDS = 600.0  # before it answers, the gateway may hash or copy the whole blob
_REDIRECTS = (302, 303, 307, 308)


class DamagedBlobError(ServiceError):
    """What was downloaded does not match its SHA-256."""

    code = "damaged_blob"


@dataclass(frozen=True)
class Blob:
    path: Path
    sha256: str
    size: int

    @classmethod
    def of(cls, path: Path) -> Blob:
        return cls(path, sha256_file(path), path.stat().st_size)


def is_stored(connection: Connection, blob: Blob) -> bool:
    # The answer to HEAD has no body to explain a refusal, so that is left to the upload.
    return connection.request("HEAD", f"/v1/blobs/{blob.sha256}", allow=(401, 403, 404)).is_success


def upload(
    connection: Connection, blob: Blob, on_bytes: OnBytes = lambda count: None, stop: threading.Event | None = None
) -> None:
    route = f"/v1/blobs/{blob.sha256}"
    length = {"Content-Length": str(blob.size)}

    def chunks() -> Iterator[bytes]:
        with blob.path.open("rb") as file:
            while chunk := file.read(min(CHUNK_BYTES, blob.size - file.tell())):
                yield chunk
                on_bytes(file.tell())
            if file.tell() < blob.size:
                raise OSError(f"{blob.path} changed while it was being uploaded")

    def attempt() -> None:
        answer = connection.send("POST", f"{route}/upload", UploadRequest(size=blob.size))
        ticket = connection.parse(UploadTicket, answer)
        if ticket.url:
            headers = httpx.Headers(ticket.headers)
            headers.update(length)
            if _try_store(connection, httpx.URL(ticket.url), "PUT", headers=headers, content=chunks()):
                connection.send("POST", f"{route}/complete", seconds=_STORING_SECONDS)
                return
        connection.send("PUT", route, headers=length, content=chunks(), seconds=_STORING_SECONDS)

    connection.retry(attempt, stop)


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
        self.digest = hashlib.sha256()
        file.seek(0)
        while chunk := file.read(CHUNK_BYTES):
            self.digest.update(chunk)

    def attempt(self) -> None:
        start = self._file.tell()
        with closing(self._open(start)) as response:
            if response.status_code == 416:  # every byte is here already
                return
            if response.status_code != 206:
                self._file.seek(0)
                self._file.truncate()
                self.digest = hashlib.sha256()
            try:
                self._receive(response)
            except httpx.TransportError as error:
                raise Interrupted(f"the download was cut ({error})", progressed=self._file.tell() > start) from error

    def _receive(self, response: httpx.Response) -> None:
        """Write the response's body to the file.

        Storing bytes takes as long as receiving them, so a second thread stores one batch as the next arrives.
        """
        batch = bytearray()
        with ThreadPoolExecutor(1, "download") as storer:
            storing = storer.submit(self._store, bytearray())
            try:
                for chunk in response.iter_raw():
                    batch += chunk
                    if len(batch) >= CHUNK_BYTES:
                        done = storing.result() + len(batch)
                        storing, batch = storer.submit(self._store, batch), bytearray()
                        self._on_bytes(done)
            finally:
                storing.result()
                self._on_bytes(self._store(batch))

    def _store(self, batch: bytearray) -> int:
        self._file.write(batch)
        self.digest.update(batch)
        return self._file.tell()

    def _open(self, start: int) -> httpx.Response:
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        response = self._connection.send("GET", self._route, headers=headers, allow=(*_REDIRECTS, 416), stream=True)
        if not response.has_redirect_location:
            return response
        response.close()
        store = response.url.join(response.headers["location"])
        options: dict[str, Any] = {"headers": headers, "allow": (416,), "stream": True}
        return _try_store(self._connection, store, "GET", **options) or self._connection.send(
            "GET", self._route, params={"redirect": "false"}, **options
        )


def _try_store(connection: Connection, url: httpx.URL, method: str, **options: Any) -> httpx.Response | None:
    """None if the object store refuses or is out of this machine's reach. The gateway can then carry the bytes."""
    try:
        return connection.send_to(url, method, **options)
    except (httpx.ConnectError, httpx.ConnectTimeout, ServiceError, Interrupted):
        return None
