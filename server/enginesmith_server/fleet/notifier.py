"""Notifies workers of new jobs through Celery. A notification may be lost: the sweeper repeats it."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

from enginesmith_server.log import log
from enginesmith_shared.protocol.broker import TASK_NAME, celery_settings, queue_name

_BACKLOG = 1000


class WorkerNotifier:
    """Publishes from a thread of its own, so a slow or frozen broker never holds up a request."""

    def __init__(self, broker_url: str) -> None:
        self.working = True
        """False from a notification that failed until one that goes through."""
        self._settings = celery_settings(broker_url)
        self._pending: deque[tuple[str, str]] = deque(maxlen=_BACKLOG)
        self._wake = threading.Event()
        self._stopped = False
        self._celery: Any = None

    def start(self) -> None:
        threading.Thread(target=self._run, name="notifier", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def notify(self, target: str, job_id: str) -> None:
        self._pending.append((target, job_id))
        self._wake.set()

    def _run(self) -> None:
        while self._wake.wait() and not self._stopped:
            self._wake.clear()
            while self._pending and not self._stopped:
                self._send(*self._pending.popleft())
        if self._celery:
            self._celery.close()

    def _send(self, target: str, job_id: str) -> None:
        try:
            if not self._celery:
                from celery import Celery

                self._celery = Celery(set_as_current=False)
                self._celery.conf.update(self._settings)
            with self._celery.connection_for_write() as connection:
                self._celery.send_task(TASK_NAME, args=[job_id], queue=queue_name(target), connection=connection)
        except Exception as error:  # kombu lets each transport's own errors through
            if self.working:
                log.warning("the broker cannot be reached, so workers find jobs more slowly: %s", error)
            self._pending.clear()
            self.working = False
        else:
            self.working = True
