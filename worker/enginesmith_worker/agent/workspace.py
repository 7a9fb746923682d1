"""A worker's own folder, which also gives it a name that survives a restart."""

from __future__ import annotations

import fcntl
import itertools
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


class Workspace:
    """The first numbered folder below `root` that no living worker holds."""

    def __init__(self, root: Path) -> None:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for number in itertools.count():
            self._lock = (root / f"{number}.lock").open("a+")
            if try_lock(self._lock):
                break
            self._lock.close()
        self._folder = root / str(number)
        shutil.rmtree(self._folder, ignore_errors=True)  # what a killed worker left
        if self._lock.tell() == 0:
            self._lock.write(secrets.token_hex(3))
        self._lock.seek(0)
        self.name = f"{socket.gethostname()}-{self._lock.read()}"

    def close(self) -> None:
        self._lock.close()

    @contextmanager
    def build_folder(self) -> Iterator[Path]:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            yield self._folder
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)


def try_lock(file: IO[str]) -> bool:
    """Take a lock that lasts until the file is closed or its process dies."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
