"""Whether the gateway can take work, found out by one probe at a time, however many callers ask."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import Future

from sqlalchemy import select

from enginesmith_server.blobs.service import BlobService
from enginesmith_server.db.database import Database
from enginesmith_server.db.tables import service
from enginesmith_server.errors import ApiError

ANSWER_SECONDS = 2.0


class Readiness:
    def __init__(self, database: Database, blobs: BlobService) -> None:
        self._database, self._blobs = database, blobs
        self._lock = threading.Lock()
        self._probe: Future[Exception | None] | None = None
        self._waited_for = "database"
        self.refused = False
        """True from an answer of "not ready" until a probe succeeds. A load balancer may be keeping workers away."""

    async def require(self) -> None:
        try:
            fault = await asyncio.wait_for(asyncio.wrap_future(self.probe()), ANSWER_SECONDS)
        except asyncio.TimeoutError:
            fault = None
            message = f"the gateway's {self._waited_for} has not answered in {ANSWER_SECONDS:g} s"
        else:
            if not fault:
                return
            # The fault's own text may name the bucket and the endpoint, and whoever asks needs no token.
            is_full = isinstance(fault, ApiError) and fault.code == "storage_full"
            message = str(fault.args[0]) if is_full else f"the gateway cannot use its {self._waited_for}"
        self.refused = True
        raise ApiError("unavailable", message, "its log has the cause") from fault

    def probe(self) -> Future[Exception | None]:
        """The probe that is under way, or a new one. Its result is the fault, if there is one."""
        with self._lock:
            if not self._probe or self._probe.done():
                self._probe = Future()
                self._probe.set_running_or_notify_cancel()  # so that a caller who gives up does not cancel it
                threading.Thread(target=self._run, args=(self._probe,), name="readiness", daemon=True).start()
            return self._probe

    def _run(self, probe: Future[Exception | None]) -> None:
        try:
            self._waited_for = "database"
            with self._database.read() as sql:
                sql.execute(select(service.c.id))
            self._waited_for = "blob store"
            self._blobs.require_room(0)
            self._blobs.store.ping()
        except Exception as fault:  # each driver has errors of its own
            probe.set_result(fault)
        else:
            self.refused = False
            probe.set_result(None)
