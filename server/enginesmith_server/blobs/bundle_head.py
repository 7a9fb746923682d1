"""Reading the first members of a stored bundle, at a cost that does not grow with its engine."""

from __future__ import annotations

import io
from collections.abc import Collection, Iterator
from typing import Any

from enginesmith_server.blobs.store import Store
from enginesmith_shared.formats.bundle import read_head
from enginesmith_shared.formats.manifest import Manifest


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def read_stored_head(
    store: Store, sha256: str, wanted: Collection[str] = (), limit: int = 0
) -> tuple[Manifest, dict[str, bytes]]:
    return read_head(io.BufferedReader(_Chunks(store.read(sha256))), sha256[:12], wanted, limit)
