"""How well workers add up, on builds that mostly wait, so that the machine's few cores are not what is measured."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Row, seconds
from tests.support.fleet import Fleet, scripted_model, submit
from tests.support.servers import Redis

BUILDS = 40
BUILD_SECONDS = 3


def time_builds(folder: Path, workers: int) -> float:
    """From the first submission to the end of the last job."""
    models = [scripted_model(folder / f"model-{number}", sleep=BUILD_SECONDS) for number in range(BUILDS)]
    with Redis() as redis, Fleet(folder, broker_url=redis.url) as fleet:
        fleet.gateway()
        for worker in [fleet.worker("--target", "cpu", wait=False) for _ in range(workers)]:
            worker.wait_until_ready()
        client = fleet.client()
        submit(client, scripted_model(folder / "warm-up"), wait=True)

        def build_all() -> None:
            for job in [submit(client, model, benchmark=False, profile_layers=False) for model in models]:
                client.wait(job.id)

        return seconds(build_all)


def rows(folder: Path) -> Iterator[Row]:
    eight, one = time_builds(folder / "eight", 8), time_builds(folder / "one", 1)
    work = f"{BUILDS} builds that wait {BUILD_SECONDS} s each, on 8 workers"
    yield Row(work, "on 1 worker", one / eight, f"{eight:.1f} s, {one:.1f} s", at_least=7, unit="x faster")
