"""What one team's load costs another: idle long polls, and a full queue."""

from __future__ import annotations

import random
import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.measure import Row, alternate
from enginesmith_server.db.schema import open_database
from enginesmith_server.settings import Settings
from enginesmith_server.tokens import Role, create_token
from enginesmith_shared.system.files import sha256_file
from tests.support.fleet import Fleet, scripted_model, submit

POLLS = 500
SUBMISSIONS = 60
QUEUED = 1000
BUILD_SECONDS = 1.0


def post_job(http: httpx.Client, request: dict[str, Any]) -> str:
    return str(http.post("/v1/jobs", json=request).raise_for_status().json()["id"])


def settle(gateway: psutil.Process) -> None:
    """Wait until the gateway has taken in the polls, or let them go."""
    time.sleep(1)
    while gateway.cpu_percent(0.5) > 10:
        pass


@contextmanager
def idle_polls(http: httpx.Client, gateway: psutil.Process, job_ids: list[str]) -> Iterator[None]:
    """Most are on a job of their own, and one in ten each is on a log or on a filtered list."""
    kinds = ["/v1/jobs/{}?"] * 8 + ["/v1/jobs/{}/logs?", "/v1/jobs?q={}&"]
    paths = [kinds[number % len(kinds)].format(job_id) for number, job_id in enumerate(job_ids)]
    tags = [http.get(path).headers.get("etag", "") for path in paths]
    with ExitStack() as connections:
        polls = []
        for path, tag in zip(paths, tags, strict=True):
            polls.append(connections.enter_context(socket.create_connection(("127.0.0.1", http.base_url.port or 0))))
            polls[-1].sendall(f"GET {path}wait=60 HTTP/1.1\r\nHost: localhost\r\nIf-None-Match: {tag}\r\n\r\n".encode())
        settle(gateway)
        yield
        for poll in polls:
            poll.setblocking(False)
            try:
                raise RuntimeError(f"a poll was not idle: {poll.recv(100)!r}")
            except BlockingIOError:
                pass


def polls_row(folder: Path) -> Row:
    """The submission is a cache hit, the cheapest kind, beside which the polls weigh most."""
    with Fleet(folder) as fleet, httpx.Client(base_url=fleet.gateway().url, trust_env=False, timeout=60) as http:
        gateway, model = psutil.Process(fleet.gateways[0].process.pid), scripted_model(folder / "model")
        submit(fleet.client(), model, wait=True)
        hit = {"target": "cpu", "onnx": sha256_file(model.onnx), "npz": sha256_file(model.npz)}
        waiting = [post_job(http, hit | {"target": "sm_90", "wait_for_worker": True}) for _ in range(POLLS)]

        def cpu_seconds(job_ids: list[str]) -> float:
            with idle_polls(http, gateway, job_ids):
                before = sum(gateway.cpu_times()[:2])
                for _ in range(SUBMISSIONS):
                    post_job(http, hit)
                return (sum(gateway.cpu_times()[:2]) - before) / SUBMISSIONS

        polled, alone = alternate(partial(cpu_seconds, waiting), partial(cpu_seconds, []), rounds=3)
    figures = f"{polled * 1000:.1f} ms and {alone * 1000:.1f} ms"
    return Row(
        f"The gateway's CPU time for a submission, with {POLLS} idle polls",
        "with none",
        polled / alone,
        figures,
        at_most=2,
    )


def fair_share_row(folder: Path) -> Row:
    with Fleet(folder, plugins="tests.support.sleeping_builds") as fleet:
        with closing(open_database(Settings(home=fleet.home))) as database:
            first, second = (create_token(database, name, Role.SUBMIT)[1] for name in ("first", "second"))
        headers = {"Authorization": f"Bearer {first}"}
        model = scripted_model(folder / "model", sleep=BUILD_SECONDS)
        with httpx.Client(base_url=fleet.gateway().url, headers=headers, trust_env=False, timeout=60) as http:
            client = fleet.client(second)
            client.compile(model.onnx, arch_spec="cpu")
            request = {"target": "cpu", "onnx": sha256_file(model.onnx), "cache": False, "priority": 9}
            waits, chance = [], random.Random(0)
            for _ in range(7):
                while lacking := max(QUEUED - sum(each.queued for each in client.targets()), 0):
                    for _ in range(lacking):
                        post_job(http, request)
                time.sleep(chance.uniform(0, BUILD_SECONDS))
                waits.append(client.compile(model.onnx, arch_spec="cpu", cache=False, priority=0).waited_seconds)
            build = statistics.median(job.build_seconds or 0 for job in client.jobs(state="succeeded", owner="first"))
    work = (
        f"The longest wait of a second owner's job, while the first has {QUEUED:,} queued at priority 9 for one worker"
    )
    return Row(work, "one build", max(waits) / build, f"{max(waits):.2f} s and {build:.2f} s", at_most=2)


def rows(folder: Path) -> Iterator[Row]:
    yield polls_row(folder / "polls")
    yield fair_share_row(folder / "share")
