"""Writing a large file over an older one, with the disk's work done beside the writing and not after it."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from enginesmith_shared.system.files import whole_file

_WRITE_BEHIND_BYTES = 8 << 20


@contextmanager
def replacing(target: Path) -> Iterator[tuple[Path, Callable[[int], None]]]:
    """`whole_file`, and a function to tell how many bytes the staged file holds.

    ext4 flushes a file as it is renamed over another, and then frees the old one. Each can take as long as the
    writing did. So the flush starts as the bytes come, and what is removed stays open until a thread closes it.
    """
    held, flushed, is_replacement = ExitStack(), 0, target.exists()

    def on_written(size: int) -> None:
        nonlocal flushed
        if is_replacement and size - flushed >= _WRITE_BEHIND_BYTES:
            with ExitStack() as opened:
                _release_pages(opened, staged, flushed)
            flushed = size

    try:
        with whole_file(target) as staged:
            _release_pages(held, target)  # for the new file to reuse
            _release_pages(held, staged.parent)
            yield staged, on_written
    finally:
        threading.Thread(target=held.close, name="free", daemon=True).start()


def _release_pages(opened: ExitStack, path: Path, start: int = 0) -> None:
    """Open `path`, drop its clean cached pages from `start` on, and start writing its dirty ones. Only a hint."""
    if sys.platform == "linux":
        with suppress(OSError):
            opened.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            os.posix_fadvise(descriptor, start, 0, os.POSIX_FADV_DONTNEED)
