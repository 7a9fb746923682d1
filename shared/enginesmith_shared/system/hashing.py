"""Hashing a stream beside the work that moves it, which takes about as long."""

from __future__ import annotations

import hashlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from enginesmith_shared.system.files import CHUNK_BYTES

_PENDING_BATCHES = 3


class BackgroundSha256:
    """Hashes in a thread of its own, a few batches behind `update`. A short stream starts none.

    The thread ends once nothing refers to this object.
    """

    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self._thread = ThreadPoolExecutor(1, "sha256")
        self._pending: deque[Future[None]] = deque()
        self._batch: list[bytes] = []
        self._size = 0

    def update(self, chunk: bytes) -> None:
        self._batch.append(chunk)
        self._size += len(chunk)
        if self._size >= CHUNK_BYTES:
            self._wait(_PENDING_BATCHES - 1)
            self._pending.append(self._thread.submit(self._hash, self._take_batch()))

    def hexdigest(self) -> str:
        self._wait(0)
        self._hash(self._take_batch())
        return self._digest.hexdigest()

    def _take_batch(self) -> list[bytes]:
        batch, self._batch, self._size = self._batch, [], 0
        return batch

    def _wait(self, most_pending: int) -> None:
        while len(self._pending) > most_pending:
            self._pending.popleft().result()

    def _hash(self, batch: list[bytes]) -> None:
        for chunk in batch:
            self._digest.update(chunk)
