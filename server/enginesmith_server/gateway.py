"""One gateway's parts, put together, and the chores that it does in the background."""

from __future__ import annotations

import threading
from collections.abc import Callable

from enginesmith_server import retention
from enginesmith_server.blobs.service import Vault, open_store
from enginesmith_server.changes import Changes
from enginesmith_server.db.lookups import Lookups
from enginesmith_server.db.schema import open_database
from enginesmith_server.fleet import recovery
from enginesmith_server.fleet.dispatch import Dispatch
from enginesmith_server.fleet.notifier import Doorbell
from enginesmith_server.fleet.scope import Circle, EmbeddedCircle
from enginesmith_server.jobs.submission import Submissions
from enginesmith_server.log import log
from enginesmith_server.settings import Settings
from enginesmith_server.tokens import Tokens


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.doorbell = Doorbell(settings.broker_url)
        self.database = open_database(settings)
        self.vault = Vault(self.database, open_store(settings), settings)
        self.circle = EmbeddedCircle(settings.home / "running") if settings.embedded else Circle()
        self.lookups = Lookups(self.database)
        self.tokens = Tokens(self.database, self.lookups, settings)
        self.changes = Changes(self.lookups)
        self.database.on_change = self.changes.notify
        self.submissions = Submissions(settings, self.database, self.vault, self.doorbell, self.circle)
        self.dispatch = Dispatch(settings, self.database, self.vault, self.doorbell, self.circle)
        self._stopping = threading.Event()
        self._chores: list[threading.Thread] = []

    def start(self) -> None:
        self.doorbell.start()
        self._repeat(self.sweep, recovery.sweep_seconds(self.settings))
        self._repeat(self.apply_retention, retention.period_seconds(self.settings))

    def stop(self) -> None:
        self._stopping.set()
        self.doorbell.stop()
        for chore in self._chores:
            chore.join(1)  # one that takes longer is safe to cut short
        self.circle.close()
        self.lookups.close()
        self.database.close()

    def sweep(self) -> None:
        """Take builds back from lost workers, and ring again for whatever is waiting."""
        with self.database.write() as transaction:
            recovery.recover(transaction, self.settings, self.circle)
        self.dispatch.ring_idle_workers()

    def apply_retention(self) -> None:
        retention.apply_retention_if_due(self.database, self.vault.store, self.settings)

    def _repeat(self, chore: Callable[[], None], seconds: float) -> None:
        def run() -> None:
            failing = False
            while not self._stopping.is_set():
                try:
                    chore()
                    failing = False
                except Exception as error:  # the database or the store will be back
                    if not failing:
                        log.warning("%s failed, and will be tried again: %s", chore.__name__, error)
                    failing = True
                self._stopping.wait(seconds)

        self._chores.append(threading.Thread(target=run, name=f"gateway-{chore.__name__}", daemon=True))
        self._chores[-1].start()
