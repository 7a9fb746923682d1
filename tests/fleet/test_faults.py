"""Whatever dies, every accepted job ends exactly once, with the right bundle or a clear error."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import redis

from enginesmith import BuildError, Client, ServiceError
from enginesmith_shared.system.files import sha256_file
from tests.support.fleet import assert_built_once, assert_right_bundle, full_disk, is_alive, scripted_model, submit
from tests.support.proxy import Proxy
from tests.support.servers import wait_until

LEASE_SECONDS = 4
MEGABYTE = 1 << 20


@pytest.fixture(scope="module")
def two_workers(shared_fleet):
    shared_fleet.worker(wait=False)
    shared_fleet.worker(wait=False)
    return shared_fleet


@pytest.fixture
def fleet(two_workers):
    """Redis, a gateway and two workers. What a test killed is started again for the next."""
    for worker in two_workers.workers:
        (worker if worker.running else worker.start(wait=False)).wait_until_ready()
    return two_workers


def holder(fleet, job):
    name = fleet.client().job(job.id).worker
    return next(worker for worker in fleet.workers if worker.name == name)


def assert_workers_hear_the_bell(fleet):
    with redis.Redis.from_url(fleet.redis.url) as broker:
        wait_until(lambda: broker.info("clients")["blocked_clients"] == 2, "both workers to listen on Redis again")


def damage(file):
    with file.open("r+b") as content:
        content.seek(file.stat().st_size // 2)
        content.write(b"damage")


def stored(home, sha256):
    """Workers remove folders meanwhile, which `os.walk` passes over and `Path.rglob` raises for."""
    return [Path(folder, name) for folder, _, names in os.walk(home) for name in names if sha256[4:] in name]


def test_a_killed_workers_job_moves_on_and_its_child_dies(fleet, tmp_path):
    client, model = fleet.client(), scripted_model(tmp_path, hold=True)
    job = submit(client, model)
    child, victim = model.wait_for_start()["pid"], holder(fleet, job)
    victim.kill()
    wait_until(lambda: not is_alive(child), "the child to die with its worker")
    model.wait_for_start(2)
    model.release()
    job = assert_built_once(client, job, model)
    assert (job.attempts, len(model.starts())) == (2, 2)
    assert job.worker != victim.name


def test_a_killed_child_is_tried_again(fleet, tmp_path):
    client, model = fleet.client(), scripted_model(tmp_path, hold=True)
    job = submit(client, model)
    os.kill(model.wait_for_start()["pid"], signal.SIGKILL)
    model.wait_for_start(2)
    model.release()
    assert assert_built_once(client, job, model).attempts == 2


def test_a_worker_survives_the_death_of_all_its_processes_but_itself(fleet, tmp_path):
    client, model = fleet.client(), scripted_model(tmp_path, hold=True)
    job = submit(client, model)
    child = model.wait_for_start()["pid"]
    for worker in fleet.workers:
        for forker in psutil.Process(worker.process.pid).children():
            forker.kill()
    wait_until(lambda: not is_alive(child), "the child to die with the process that forked it")
    model.release()
    assert assert_built_once(client, job, model).attempts == 2


def test_a_build_that_keeps_crashing_fails_with_its_signal_and_last_lines(fleet, tmp_path):
    model = scripted_model(tmp_path, say="tactic 17 looks promising", signal=signal.SIGSEGV)
    with pytest.raises(BuildError) as raised:
        submit(fleet.client(), model, wait=True)
    assert raised.value.code == "build_crashed"
    assert "(SIGSEGV) while building" in raised.value.message and "Fatal Python" not in raised.value.message
    assert raised.value.message.count("tactic 17 looks promising") == 1
    assert len(model.starts()) == 3


def test_a_build_outlives_a_killed_gateway_and_several_leases(fleet, tmp_path):
    client, model = fleet.client(), scripted_model(tmp_path / "running", hold=True, sleep=2 * LEASE_SECONDS)
    job = submit(client, model)
    model.wait_for_start()
    fleet.gateways[0].kill()
    model.release()
    fleet.gateways[0].start(wait=False)
    assert assert_built_once(client, job, model).attempts == 1
    assert len(model.starts()) == 1


def test_a_build_that_ends_while_the_gateway_is_down_is_delivered(fleet, tmp_path):
    client, model = fleet.client(), scripted_model(tmp_path, hold=True)
    job = submit(client, model)
    child = model.wait_for_start()["pid"]
    fleet.gateways[0].kill()
    model.release()
    wait_until(lambda: not is_alive(child), "the build to end")
    fleet.gateways[0].start()
    assert assert_built_once(client, job, model).attempts == 1


def test_jobs_survive_redis_coming_back_empty(fleet, tmp_path):
    client = fleet.client()
    models = [scripted_model(tmp_path / str(number), hold=True) for number in range(4)]
    jobs = [submit(client, model) for model in models]
    models[0].wait_for_start()
    fleet.redis.stop()
    fleet.redis.start()
    for model in models:
        model.release()
    assert [assert_built_once(client, *each).attempts for each in zip(jobs, models, strict=True)] == [1] * 4
    assert_workers_hear_the_bell(fleet)


def test_jobs_are_built_while_redis_is_frozen(fleet, tmp_path):
    client, model = fleet.client(), scripted_model(tmp_path)
    fleet.redis.process.send_signal(signal.SIGSTOP)
    try:
        assert assert_built_once(client, submit(client, model), model).attempts == 1
    finally:
        fleet.redis.process.send_signal(signal.SIGCONT)
    assert_workers_hear_the_bell(fleet)


def test_a_paused_worker_that_returns_after_its_lease_publishes_nothing(fleet, tmp_path):
    client, model = fleet.client(), scripted_model(tmp_path, hold=True)
    job = submit(client, model)
    model.wait_for_start()
    sleeper = holder(fleet, job)
    sleeper.send(signal.SIGSTOP)
    try:
        model.wait_for_start(2)
        model.release()
        finished = assert_built_once(client, job, model)
    finally:
        sleeper.send(signal.SIGCONT)
    wait_until(lambda: "build dropped" in sleeper.output(), "the late worker to give up")
    assert client.job(job.id) == finished
    assert finished.worker != sleeper.name


def test_a_cut_upload_is_sent_again(fleet, tmp_path):
    model = scripted_model(tmp_path, padding=4 * MEGABYTE)
    with Proxy(fleet.url) as proxy, Client(proxy.url) as client:
        proxy.cut_after["up"] = 2 * MEGABYTE
        assert_built_once(client, submit(client, model), model)
    assert proxy.cuts == 1


def test_a_submission_whose_answer_is_lost_makes_one_job(fleet, tmp_path):
    model = scripted_model(tmp_path)
    with Proxy(fleet.url) as proxy, Client(proxy.url) as client:
        proxy.drop_answer_to = b'"cache":false,"onnx"'  # the request that follows the one with cached_only
        job = submit(client, model, name="lost answer", cache=False)
        assert_built_once(client, job, model)
        assert [each.id for each in client.jobs(search="lost answer")] == [job.id]
    assert proxy.cuts == 1


def test_a_damaged_input_is_never_built_and_is_uploaded_again(fleet, tmp_path):
    client, model = fleet.client(), scripted_model(tmp_path, padding=MEGABYTE)
    submit(client, model, wait=True)
    name = sha256_file(model.onnx)
    wait_until(lambda: len(stored(fleet.folder, name)) == 2, "the gateway's copy, and one in a worker's cache")
    for file in stored(fleet.folder, name):
        damage(file)
    submit(client, model, wait=True, cache=False, output=tmp_path / "again.tgz")
    assert_right_bundle(model, tmp_path / "again.tgz")
    assert len(model.starts()) == 2


@pytest.mark.parametrize("harm", [damage, os.remove])
def test_a_cached_bundle_that_is_damaged_or_gone_is_built_again(fleet, tmp_path, harm):
    client, model = fleet.client(), scripted_model(tmp_path)
    (file,) = stored(fleet.home, submit(client, model, wait=True).artifact.sha256)
    harm(file)
    assert not submit(client, model, wait=True, output=tmp_path / "again.tgz").cached
    assert_right_bundle(model, tmp_path / "again.tgz")


def test_a_full_disk_on_one_worker_sends_the_job_to_the_other(fleet, tmp_path):
    client, (sick, healthy) = fleet.client(), fleet.workers
    blocker, model = scripted_model(tmp_path / "a", hold=True), scripted_model(tmp_path / "b", padding=10 * MEGABYTE)
    first = submit(client, blocker)
    blocker.wait_for_start()
    if holder(fleet, first) is sick:
        sick, healthy = healthy, sick
    with full_disk(sick.process.pid):
        job = submit(client, model)
        wait_until(lambda: client.job(job.id).attempts, "the worker with the full disk to take the job")
        blocker.release()
        assert assert_built_once(client, job, model).worker == healthy.name


def test_a_full_disk_on_the_workers_is_a_clear_error_and_passes(fleet, tmp_path):
    client, model = fleet.client(), scripted_model(tmp_path, padding=10 * MEGABYTE)
    with full_disk(*(worker.process.pid for worker in fleet.workers)), pytest.raises(BuildError) as raised:
        submit(client, model, wait=True)
    assert raised.value.code == "worker_disk"
    assert_built_once(client, submit(client, model), model)


def test_a_full_disk_on_the_gateway_is_a_clear_error_and_passes(fleet, tmp_path):
    client, model = fleet.client(), scripted_model(tmp_path, padding=10 * MEGABYTE)
    with full_disk(fleet.gateways[0].process.pid), pytest.raises(ServiceError) as raised:
        submit(client, model)
    assert raised.value.code == "storage_full"
    assert_built_once(client, submit(client, model), model)


def test_a_bundle_is_held_until_the_gateways_disk_has_room(fleet, tmp_path):
    client, model = fleet.client(), scripted_model(tmp_path, hold=True, padding=20 * MEGABYTE)
    job = submit(client, model)
    model.wait_for_start()

    def held_or_given_up():
        now = client.job(job.id)
        return "no disk space" in (now.stage or "") or now.attempts > 1

    with full_disk(fleet.gateways[0].process.pid):
        model.release()
        wait_until(held_or_given_up, "the upload to be refused")
    assert assert_built_once(client, job, model).attempts == len(model.starts()) == 1
