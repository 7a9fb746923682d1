"""Running the gateway on this machine."""

from __future__ import annotations

import logging
import secrets
import threading

from enginesmith.local.service import LocalService
from enginesmith.local.workers import on_stop_signals, shared_broker
from enginesmith_shared.system.logs import configure_logging

log = logging.getLogger("enginesmith.gateway")


def serve(host: str, port: int) -> None:
    """Serve until a signal says to stop. With no broker set, a worker runs in this process too."""
    own_worker = shared_broker() is None
    configure_logging()
    service = LocalService(host, port, token=secrets.token_urlsafe())
    stopping = threading.Event()
    on_stop_signals(stopping.set, lambda: service.stop_worker(abort=True))
    try:
        service.start(worker=own_worker)
        log.info("serving at %s", service.address)
        if service.needs_tokens():
            log.warning("no token exists, so other machines are refused; make one with enginesmith token create")
        while not stopping.is_set() and not service.wait(0.1):
            pass
    finally:
        service.stop_worker()
        service.stop_gateway()
