"""Running a worker on this machine."""

from __future__ import annotations

import logging
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from enginesmith_shared.errors import InputError
from enginesmith_shared.protocol.broker import MEMORY_BROKER, parse_broker_url
from enginesmith_shared.system import environment
from enginesmith_shared.system.extras import require
from enginesmith_shared.system.logs import configure_logging

if TYPE_CHECKING:
    from enginesmith_worker.agent.worker import Worker

log = logging.getLogger("enginesmith.worker")


def run_worker(server: str | None, **flags: Any) -> None:
    """Build until a signal says to stop."""
    require("enginesmith_worker.agent.worker", "worker")
    server, broker = server or environment.text("SERVER"), shared_broker()
    if not server:
        raise InputError("a worker needs the address of its gateway", "set ENGINESMITH_SERVER, or pass --server")
    if not broker:
        raise InputError(
            "a worker needs the broker that its gateway uses",
            "set ENGINESMITH_BROKER_URL to redis://HOST:6379/0 for both; without it, serve runs a worker of its own",
        )
    configure_logging()
    worker = new_worker(server, broker, **flags)
    on_stop_signals(worker.drain, worker.abort)
    worker.run()


def new_worker(server: str, broker_url: str, **flags: Any) -> Worker:
    worker_type: type[Worker] = require("enginesmith_worker.agent.worker", "worker").Worker
    from enginesmith_worker.settings import WorkerSettings

    return worker_type(WorkerSettings.from_env(server=server, broker_url=broker_url, **flags))


def shared_broker() -> str | None:
    """The broker through which a gateway notifies workers in other processes, if one is set."""
    url = environment.text("BROKER_URL")
    if url is None or url.startswith(MEMORY_BROKER):
        return None
    parse_broker_url(url)
    return url


def on_stop_signals(first: Callable[[], None], again: Callable[[], None]) -> None:
    """Call `first` at the first SIGTERM or Ctrl-C, and `again` at any later one."""

    def stop() -> None:
        log.info("stopping after any build in hand; a second signal stops that build too")
        first()

    actions = iter([stop])

    def handle(number: int, frame: object) -> None:
        # The interrupted thread may hold the very locks that the action takes.
        threading.Thread(target=next(actions, again), daemon=True).start()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handle)
