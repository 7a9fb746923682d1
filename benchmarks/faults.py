"""The faults of the soak. Each method causes one, and returns once it is over."""

from __future__ import annotations

import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import psutil

from tests.support.fleet import Fleet, Process, full_disk
from tests.support.servers import Server

LEASE_SECONDS = 10
LONG_SECONDS, SHORT_SECONDS = 1.5 * LEASE_SECONDS, 0.25 * LEASE_SECONDS
JOBS_BETWEEN = (5, 35)


@dataclass(frozen=True)
class Harm:
    """A time in which a worker could not be expected to keep its build."""

    worker: str
    start: float
    end: float


@dataclass
class Faults:
    fleet: Fleet
    workers: list[Process]
    servers: dict[str, Server]
    jobs_ended: Callable[[], int]
    stop: threading.Event = field(default_factory=threading.Event)
    counts: Counter[str] = field(default_factory=Counter)
    harms: list[Harm] = field(default_factory=list)
    chance: random.Random = field(default_factory=lambda: random.Random(0))

    def run(self) -> None:
        """One fault at a time, every kind in each round, until `stop` is set."""
        faults: list[tuple[str, Callable[[], None]]] = [
            ("kills", self.kill_worker),
            ("kills", self.kill_build),
            ("kills", partial(self.restart_gateway, signal.SIGKILL)),
            ("restarts", partial(self.restart_gateway, signal.SIGTERM)),
            ("restarts", self.replace_worker),
            ("freezes", partial(self.freeze_worker, SHORT_SECONDS)),
            ("freezes", partial(self.freeze_worker, LONG_SECONDS)),
            ("freezes", self.freeze_gateway),
            ("full disks", self.fill_gateways_disk),
            ("full disks", self.fill_workers_disk),
            *(("kills", partial(self.kill_server, server)) for server in self.servers.values()),
            *(("freezes", partial(self.freeze_server, server)) for server in self.servers.values()),
        ]
        while True:
            self.chance.shuffle(faults)
            for kind, cause in faults:
                due = self.jobs_ended() + self.chance.randint(*JOBS_BETWEEN)  # so a slow machine meets no more of them
                while not self.stop.wait(self.chance.random()) and self.jobs_ended() < due:
                    pass
                if self.stop.is_set():
                    return
                cause()
                self.counts[kind] += 1

    def kill_worker(self) -> None:
        with self._harmed_worker() as worker:
            worker.kill()
        worker.start()

    def kill_build(self) -> None:
        with self._harmed_worker() as worker:
            while not self.stop.wait(0.02):
                with suppress(psutil.NoSuchProcess, IndexError):
                    psutil.Process(worker.process.pid).children()[0].children()[0].kill()
                    return

    def replace_worker(self) -> None:
        """A rolling restart: the new process has the name of the old one, and starts first."""
        old = self.workers.pop(0)
        new = self.fleet.worker(*old.arguments[1:], server=old.environment["ENGINESMITH_SERVER"])
        new.name = old.name
        self.workers.append(new)
        old.send(signal.SIGTERM)
        old.process.wait()

    def freeze_worker(self, seconds: float) -> None:
        if seconds < LEASE_SECONDS:
            self._freeze([psutil.Process(self.chance.choice(self.workers).process.pid)], seconds)
            return
        with self._harmed_worker() as worker:
            self._freeze([psutil.Process(worker.process.pid)], seconds)

    def fill_workers_disk(self) -> None:
        with self._harmed_worker() as worker, full_disk(worker.process.pid, room=0):
            self.stop.wait(SHORT_SECONDS)

    def restart_gateway(self, number: int) -> None:
        gateway = self.chance.choice(self.fleet.gateways)
        gateway.send(number)
        gateway.process.wait()
        gateway.start()

    def freeze_gateway(self) -> None:
        self._freeze([psutil.Process(self.chance.choice(self.fleet.gateways).process.pid)], LONG_SECONDS)

    def fill_gateways_disk(self) -> None:
        with full_disk(*(gateway.process.pid for gateway in self.fleet.gateways), room=0):
            self.stop.wait(LONG_SECONDS)

    def kill_server(self, server: Server) -> None:
        server.stop()
        server.start()

    def freeze_server(self, server: Server) -> None:
        process = psutil.Process(server.process.pid)
        self._freeze([process, *process.children()], LONG_SECONDS)

    def _freeze(self, processes: list[psutil.Process], seconds: float) -> None:
        for action in (psutil.Process.suspend, psutil.Process.resume):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    action(process)
            if action is psutil.Process.suspend:
                self.stop.wait(seconds)

    @contextmanager
    def _harmed_worker(self) -> Iterator[Process]:
        worker, start = self.chance.choice(self.workers), time.time()
        yield worker
        self.harms.append(Harm(worker.name, start, time.time()))
