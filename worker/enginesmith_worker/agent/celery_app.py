"""The Celery consumer that wakes a worker when a job is queued."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence

from celery import Celery

from enginesmith_shared.protocol.broker import TASK_NAME, celery_settings, queue_name

log = logging.getLogger("enginesmith.worker")

_RESTART_SECONDS = 2.0


def consume(
    broker_url: str, name: str, targets: Sequence[str], work: Callable[[], None], stop: threading.Event
) -> None:
    """Call `work` for each job that is announced for one of `targets`, for as long as the process lives.

    No prefetch, so a busy worker leaves messages for idle ones.
    """
    app = Celery("enginesmith", set_as_current=False, fixups=[])
    app.conf.update(celery_settings(broker_url), worker_prefetch_multiplier=1)
    app.set_default()

    def build(job_id: str) -> None:
        log.debug("a job was announced", extra={"job_id": job_id})
        work()

    app.task(name=TASK_NAME, shared=False)(build)
    while not stop.is_set():
        app.WorkController(
            hostname=f"enginesmith@{name}",
            queues=[queue_name(target) for target in targets],
            pool_cls="solo",
            concurrency=1,
            use_eventloop=False,
            without_heartbeat=True,
            without_mingle=True,
            without_gossip=True,
        ).start()
        stop.wait(_RESTART_SECONDS)
