"""Hashing a command's files while it is still loading its libraries, which takes about as long."""

from __future__ import annotations

import hashlib
import mmap
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from enginesmith_shared.system.files import sha256_file

_CHUNK_BYTES = 8 << 20  # large, because after each the thread must wait its turn at the interpreter


class _Hasher(threading.Thread):
    def __init__(self, path: Path) -> None:
        super().__init__(name="hash", daemon=True)
        self.path = path
        self.digest: str | None = None

    def run(self) -> None:
        # A bytearray would be zeroed with the interpreter's lock held.
        sha256, buffer = hashlib.sha256(), memoryview(mmap.mmap(-1, _CHUNK_BYTES, access=mmap.ACCESS_COPY))
        with suppress(OSError), self.path.open("rb") as file:
            while count := file.readinto(buffer):
                sha256.update(buffer[:count])
            self.digest = sha256.hexdigest()


_ahead: dict[Path, _Hasher] = {}


@contextmanager
def hashing_ahead(paths: Iterable[str]) -> Iterator[None]:
    """Within the block, `digest` of these files is already under way."""
    for path in map(Path, filter(os.path.isfile, paths)):
        _ahead[path] = _Hasher(path)
        _ahead[path].start()
    try:
        yield
    finally:
        _ahead.clear()


def digest(path: Path) -> str:
    if hasher := _ahead.pop(path, None):
        hasher.join()
    return (hasher and hasher.digest) or sha256_file(path)
