"""Ending a command in order when a signal stops it."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

_STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_REPEAT_SECONDS = 0.5  # `timeout` delivers one signal twice, and the second would cut the clean-up short


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C, so that staged files are removed, and exit with 128 plus the signal.

    There is no traceback, even where an import has turned the interruption into another error. A signal that the
    parent has us ignore, as `nohup` does, stays ignored.
    """
    received: list[int] = []
    last_at = -_REPEAT_SECONDS
    previous = {number: signal.getsignal(number) for number in _STOPPING if signal.getsignal(number) != signal.SIG_IGN}

    def interrupt(number: int, frame: object) -> None:
        nonlocal last_at
        if time.monotonic() - last_at >= _REPEAT_SECONDS:
            received.append(number)
            last_at = time.monotonic()
            raise KeyboardInterrupt

    def restore() -> None:
        for number, handler in previous.items():
            if signal.getsignal(number) is interrupt:
                signal.signal(number, handler)

    for number in previous:
        signal.signal(number, interrupt)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=restore)
    try:
        yield
    finally:
        restore()
        if received:
            sys.exit(128 + received[0])
