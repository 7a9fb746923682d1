"""Why a job waits, how long it has, and when it has waited too long."""

from datetime import datetime

import pytest

from enginesmith_server.db.tables import jobs
from tests.gateway.harness import ok, on_both_databases, refused


def why(service, job):
    return ok(service.get(f"/v1/jobs/{job['id']}/waiting"))


@on_both_databases
def test_a_queued_job_says_why(service, worker):
    first, second, third = (service.submit(cache=False) for _ in range(3))
    assert why(service, first)["reason"] == "starting"
    worker.claim()
    assert why(service, first)["reason"] is None
    assert [(why(service, job)["reason"], why(service, job)["ahead"]) for job in (second, third)] == [
        ("busy", 0),
        ("busy", 1),
    ]
    rtx = service.submit(target="rtx", tf32=True, wait_for_worker=True)
    assert why(service, rtx)["message"] == "no live worker builds for rtx; live workers build for cpu"
    service.worker("old", targets=("rtx",))
    assert why(service, rtx)["message"] == "no live worker for rtx knows the option tf32"
    worker.leave()
    service.worker("small", memory=1)
    assert why(service, second)["reason"] == "no_worker" and "that it needs" in why(service, second)["message"]


def test_the_wait_sums_every_time_in_the_queue_and_the_build_is_the_last_attempt(service, worker):
    job = service.submit()
    worker.claim()
    service.lose(worker)
    ok(worker.succeed(worker.claim()))
    job = service.job(job)
    at = [datetime.fromisoformat(event["at"].replace("Z", "+00:00")).timestamp() for event in job["events"]]
    assert job["waited_seconds"] == pytest.approx(at[1] - at[0] + at[3] - at[2], abs=0.002)
    assert job["build_seconds"] == pytest.approx(at[4] - at[3], abs=0.001)
    assert service.submit()["build_seconds"] is None  # a cache hit


@on_both_databases
def test_a_timeout_ends_its_own_job_and_is_no_part_of_the_cache_key(service, worker):
    hasty, patient = service.submit(timeout_seconds=60), service.submit(timeout_seconds=600)
    shared, alone = worker.claim(), service.submit(cache=False, timeout_seconds=60)
    own, queued = worker.claim(), service.submit(cache=False, timeout_seconds=60)
    assert "timeout_seconds" not in shared["spec"]
    service.age(61, jobs.c.deadline)
    service.gateway.sweep()
    for job, state in ((hasty, "running"), (alone, "running"), (queued, "queued")):
        error = service.job(job)["error"]
        assert (error["code"], error["message"]) == ("timeout", f"the job was still {state} at its timeout of 60 s")
    refused(worker.beat(own), 409, "lease_lost")
    assert worker.claim() is None
    ok(worker.succeed(shared))
    service.age(600, jobs.c.deadline)
    service.gateway.sweep()
    assert service.job(patient)["state"] == "succeeded" and service.submit(timeout_seconds=1)["cached"]
    for seconds in (0, -1, 1e300):
        refused(service.try_submit(timeout_seconds=seconds), 422, "invalid_request")


def test_a_job_that_is_queued_too_long_expires(start):
    service = start(max_queued_seconds=3600)
    worker, running = service.worker(), service.submit()
    worker.claim()
    forgotten = service.submit(target="orin", wait_for_worker=True)
    service.age(3601, jobs.c.queued_at)
    worker.leave()  # which starts the other's time afresh
    service.gateway.sweep()
    assert (service.job(forgotten)["error"]["code"], service.job(running)["state"]) == ("expired", "queued")
