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
    """One thread for all the files, which leaves a core to the imports."""

    def __init__(self, paths: list[Path]) -> None:
        super().__init__(name="hash", daemon=True)
        self.paths = paths
        self.digests: dict[Path, str] = {}

    def run(self) -> None:
        # A bytearray would be zeroed with the interpreter's lock held.
        buffer = memoryview(mmap.mmap(-1, _CHUNK_BYTES, access=mmap.ACCESS_COPY))
        for path in self.paths:
            with suppress(OSError), path.open("rb") as file:
                sha256 = hashlib.sha256()
                while count := file.readinto(buffer):
                    sha256.update(buffer[:count])
                self.digests[path] = sha256.hexdigest()


_ahead: dict[Path, _Hasher] = {}


@contextmanager
def hashing_ahead(paths: Iterable[str]) -> Iterator[None]:
    """Within the block, `digest` of these files is already under way."""
    hasher = _Hasher(list(map(Path, filter(os.path.isfile, paths))))
    _ahead.update(dict.fromkeys(hasher.paths, hasher))
    hasher.start()
    try:
        yield
    finally:
        _ahead.clear()


def digest(path: Path) -> str:
    if hasher := _ahead.pop(path, None):
        hasher.join()
    return (hasher and hasher.digests.get(path)) or sha256_file(path)
