"""Waking long polls. A change made here wakes them at once; one made by another gateway, at the next look."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from sqlalchemy import select

from enginesmith_server.db.lookups import Lookups
from enginesmith_server.db.tables import service
from enginesmith_shared.protocol.rest import MAX_WAIT_SECONDS

LOOK_SECONDS = 0.05
_COUNTERS = select(service.c.job_changes, service.c.log_changes)
T = TypeVar("T")


class Changes:
    """Wakes long polls when jobs or logs change.

    However many polls wait, one task watches the database's change counters, and only while any do.
    """

    def __init__(self, lookups: Lookups) -> None:
        self._lookups = lookups
        self._waiting: dict[asyncio.Event, bool] = {}  # with whether it follows logs too
        self._look_now = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None
        self._released = False

    async def poll(
        self, read: Callable[[], Awaitable[T]], is_news: Callable[[T], bool], seconds: float, *, logs: bool = False
    ) -> T:
        """What `read` gives, as soon as that is news or else after `seconds`."""
        value = await read()
        if not seconds or is_news(value):
            return value
        loop, wake = asyncio.get_running_loop(), asyncio.Event()
        deadline = loop.time() + min(seconds, MAX_WAIT_SECONDS)
        alarm = loop.call_at(deadline, wake.set)
        self._waiting[wake] = logs
        if not self._watcher or self._watcher.done():
            self._watcher = loop.create_task(self._watch())
        try:
            while True:
                value = await read()  # again the first time: a change may have come before this poll was listed
                if is_news(value) or self._released or loop.time() >= deadline - 0.005:
                    return value
                await wake.wait()
                wake.clear()
        finally:
            alarm.cancel()
            del self._waiting[wake]

    def notify(self) -> None:
        """Say, from any thread, that the counters have moved."""
        if self._watcher and not self._watcher.done():
            with suppress(RuntimeError):  # the loop has closed
                self._watcher.get_loop().call_soon_threadsafe(self._look_now.set)

    def release(self) -> None:
        """Answer every poll now, and hold none from here on, so that the gateway can stop."""
        self._released = True
        for wake in self._waiting:
            wake.set()

    async def _watch(self) -> None:
        seen = None
        while self._waiting:
            self._look_now.clear()
            try:
                counters = await self._lookups.row(_COUNTERS)
            except Exception:  # each poll then meets the fault itself, and reports it
                counters = None
            jobs_changed = not counters or not seen or counters[0] != seen[0]
            for wake, follows_logs in self._waiting.items():
                if jobs_changed or (follows_logs and counters != seen):
                    wake.set()
            seen = counters
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._look_now.wait(), LOOK_SECONDS)
