"""A bounded soak: 200 jobs through 2 gateways, PostgreSQL, MinIO, Redis and 3 workers, while processes are killed."""

from __future__ import annotations

import random
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.measure import Row
from enginesmith import Client, EnginesmithError
from tests.support.fleet import Fleet, Scripted, assert_right_bundle, scripted_model, submit
from tests.support.servers import Minio, Postgres, Redis

JOBS = 200
CLIENTS = 12
SECONDS_BETWEEN_KILLS = (0.5, 3.0)
LIMIT_SECONDS = 600


def kill_at_random(fleet: Fleet, redis: Redis, stop: threading.Event) -> Counter[str]:
    """Whatever is killed is started again at once, as a supervisor would."""
    chance, kills = random.Random(0), Counter[str]()
    kinds = ["worker", "child", "gateway", "Redis"]
    while not stop.wait(chance.uniform(*SECONDS_BETWEEN_KILLS)):
        if kills.total() % len(kinds) == 0:
            chance.shuffle(kinds)
        kind = kinds[kills.total() % len(kinds)]
        if kind == "Redis":
            redis.stop()
            redis.start()
        elif kind == "child":
            while not kill_a_child(fleet):
                if stop.wait(0.05):
                    return kills
        else:
            victim = chance.choice(fleet.workers if kind == "worker" else fleet.gateways)
            victim.kill()
            victim.start()  # waiting for it keeps a slow machine from being killed faster than it starts
        kills[kind] += 1
    return kills


def kill_a_child(fleet: Fleet) -> bool:
    for worker in fleet.workers:
        with suppress(psutil.NoSuchProcess):
            for forker in psutil.Process(worker.process.pid).children():
                for child in forker.children():
                    child.kill()
                    return True
    return False


def ends_well(client: Client, model: Scripted, deadline: float) -> bool:
    bundle = model.onnx.with_name("bundle.tgz")
    try:
        job = submit(client, model, name=model.onnx.parent.name, wait_for_worker=True, benchmark=False)
        client.wait(job.id, output=bundle, timeout=deadline - time.monotonic())
    except EnginesmithError as error:
        print(f"{model.onnx.parent.name}: {error}")
        return False
    assert_right_bundle(model, bundle)
    return True


def rows(folder: Path) -> Iterator[Row]:
    models = [scripted_model(folder / f"job-{number}", sleep=0.3) for number in range(JOBS)]
    with Redis() as redis, Postgres() as postgres, Minio() as minio:
        stores = {"database_url": postgres.new_database(), "store_url": minio.new_bucket(), **minio.environment}
        # The same job may be hit by several kills, none of which is its own fault.
        settings = {"broker_url": redis.url, "lease_seconds": 4, "max_attempts": 10}
        with Fleet(folder, **settings) as fleet:
            urls = [fleet.gateway(**stores).url for _ in range(2)]
            for number in range(3):
                fleet.worker("--target", "cpu", server=urls[number % 2])
            stop, started = threading.Event(), time.monotonic()
            with Client(urls[0]) as first, Client(urls[1]) as second, ThreadPoolExecutor(CLIENTS + 1) as pool:
                first.targets(), second.targets()
                killer = pool.submit(kill_at_random, fleet, redis, stop)
                try:
                    check = partial(ends_well, deadline=started + LIMIT_SECONDS)
                    good = sum(pool.map(check, [first, second] * (JOBS // 2), models))
                finally:
                    stop.set()
                kills = killer.result()
                jobs = first.jobs(limit=2 * JOBS)
    endings = Counter(job.name for job in jobs for event in job.events if event.kind == "succeeded")
    repeated = sum(len(model.starts()) > 1 for model in models)
    figures = (
        f"{time.monotonic() - started:.0f} s; kills: {', '.join(f'{kind} {count}' for kind, count in kills.items())}; "
        f"{repeated} builds were started again"
    )
    work = f"Soak: {JOBS} jobs, 3 workers, 2 gateways, random kills"
    yield Row(work, "jobs without their right bundle", JOBS - good, figures, at_most=0, unit="")
    twice = sum(count > 1 for count in endings.values()) + max(len(jobs) - JOBS, 0)
    yield Row(work, "jobs made or published twice", twice, f"{len(jobs)} jobs stored", at_most=0, unit="")
