"""Reads of one row by its key, from the event loop. Every poll makes two: its token and its job."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from typing import Any

from anyio import CapacityLimiter, to_thread
from sqlalchemy import Executable, Select

from enginesmith_server.db.database import LOCK_SECONDS, Database


class Lookups:
    """Runs single-row queries for the event loop.

    SQLite answers in microseconds and its readers never wait, so it is asked directly; a server, from
    threads that nothing else uses, since every request, a heartbeat too, begins with its token.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._compiled: dict[Executable, str] = {}
        self._threads = CapacityLimiter(6)
        self._sqlite = None
        if database.file:
            self._sqlite = sqlite3.connect(database.file, LOCK_SECONDS, check_same_thread=False)

    async def row(self, query: Select[Any], **keys: str) -> Sequence[Any] | None:
        """`query` is a module's constant, and `keys` fill its `bindparam`s in order."""
        if not self._sqlite:
            return await to_thread.run_sync(self._through_pool, query, keys, limiter=self._threads)
        if query not in self._compiled:
            self._compiled[query] = str(query.compile(self._database.engine))
        rows = self._sqlite.execute(self._compiled[query], tuple(keys.values())).fetchall()
        return rows[0] if rows else None

    def close(self) -> None:
        if self._sqlite:
            self._sqlite.close()

    def _through_pool(self, query: Select[Any], keys: dict[str, str]) -> Sequence[Any] | None:
        with self._database.read() as sql:
            return sql.execute(query, keys).first()
