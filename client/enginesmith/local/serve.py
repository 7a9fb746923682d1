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
        if not service.has_tokens():
            log.warning(
                "no token exists, so whoever reaches this port from this machine may do anything, and a proxy here can "
                "pass that on to everyone; other machines are refused. Make a token with enginesmith token create"
            )
        log.info("serving at %s", service.address)
        while not stopping.is_set() and not service.wait(0.1):
            pass
    finally:
        service.stop_worker()
        service.stop_gateway()
