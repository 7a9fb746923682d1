"""The first release's own client, worker, gateway and builder plug-in, beside today's."""

import json

import pytest

from enginesmith import BuildError, Engine, InputError
from enginesmith_shared.formats.bundle import read_manifest
from enginesmith_shared.formats.onnx_files import save_onnx
from tests.support.fleet import Fleet, assert_built_once, assert_right_bundle, compile_arguments, scripted_model, submit
from tests.support.models import parse_model
from tests.support.servers import Redis, wait_until
from tests.support.source_trees import python_path, released_tree

pytest.importorskip("tensorrt_rtx")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return released_tree("b50dc86", tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, release):
    """Today's gateway, and a released worker."""
    with Redis() as redis, Fleet(tmp_path_factory.mktemp("fleet"), broker_url=redis.url, lease_seconds=4) as fleet:
        fleet.gateway()
        fleet.worker(PYTHONPATH=python_path(release))
        yield fleet


def test_a_released_client_and_worker_build_through_todays_gateway(fleet, release, tmp_path):
    model, old = scripted_model(tmp_path), {"PYTHONPATH": python_path(release)}
    assert fleet.run("--version", **old).stdout == "enginesmith 0.1.0\n"
    done = fleet.run(*compile_arguments(model, tmp_path / "m.tgz", "--precision", "fp32", "--json"), **old)
    assert done.returncode == 0, done.stderr
    assert read_manifest(tmp_path / "m.tgz").tools["enginesmith"] == "0.1.0"
    assert_right_bundle(model, tmp_path / "m.tgz")
    for command in (["targets"], ["jobs", "list"], ["jobs", "logs", json.loads(done.stdout)["id"]]):
        assert fleet.run(*command, **old).returncode == 0


def test_a_released_worker_is_never_given_a_new_option(fleet, release, tmp_path):
    client, model = fleet.client(), scripted_model(tmp_path / "new")
    with pytest.raises(BuildError, match="no live worker for rtx knows the option workspace"):
        submit(client, model, arch_spec="rtx", workspace="1GiB")
    waiting = submit(client, model, arch_spec="rtx", workspace="1GiB", wait_for_worker=True, priority=9)
    plain = client.wait(submit(client, model, arch_spec="rtx", priority=0).id)
    assert (plain.worker, client.job(waiting.id).attempts) == ("worker-0", 0)

    # Today's worker, with the release's own plug-in.
    today = fleet.worker(PYTHONPATH=str(release))
    try:
        built = client.wait(waiting.id, output=tmp_path / "new.tgz")
        assert (built.worker, built.cached) == (today.name, False)
        assert Engine(tmp_path / "new.tgz").manifest.options["workspace"] == 1 << 30
        assert waiting.id in fleet.run("jobs", "list", PYTHONPATH=python_path(release)).stdout
        assert fleet.run("inspect", tmp_path / "new.tgz", PYTHONPATH=python_path(release)).returncode == 0
    finally:
        today.kill()


def test_a_new_precision_is_shown_to_a_released_client_and_never_given_to_a_released_worker(
    fleet, release, tmp_path, cli
):
    client, model = fleet.client(), scripted_model(tmp_path)
    wait_until(
        lambda: [each.name for each in client.workers() if each.live] == ["worker-0"], "only the released worker"
    )
    with pytest.raises(BuildError, match="no live worker for rtx knows the precision fp8"):
        submit(client, model, arch_spec="rtx", precision="fp8")
    options = {"arch_spec": "rtx", "wait_for_worker": True, "priority": 9}
    jobs = [submit(client, model, precision=precision, **options) for precision in ("fp8", "int4")]
    client.wait(submit(client, model, priority=0).id)
    assert [(job.precision, job.attempts) for job in map(client.job, (job.id for job in jobs))] == [
        ("fp8", 0),
        ("int4", 0),
    ]
    assert json.loads(cli("jobs", "show", jobs[0].id, "--json", "--server", fleet.url).stdout)["precision"] == "fp8"

    client.cancel(jobs[0].id)
    for command in (["list"], ["show", jobs[0].id], ["cancel", jobs[1].id]):
        done = fleet.run("jobs", *command, PYTHONPATH=python_path(release))
        assert done.returncode == 0 and any(job.id in done.stdout for job in jobs), done.stderr


def test_todays_client_and_worker_build_through_a_released_gateway(release, tmp_path):
    with Redis() as redis, Fleet(tmp_path, broker_url=redis.url) as fleet:
        fleet.gateway(PYTHONPATH=python_path(release))
        fleet.worker(PYTHONPATH=str(release))
        client, model = fleet.client(), scripted_model(tmp_path / "model")
        assert_built_once(client, submit(client, model), model)
        assert len(model.starts()) == 1  # so the release's plug-in ran in today's worker
        flags = ["--precision", "fp16", "--keep-fp32", "MatMul_0"]
        done = fleet.run(*compile_arguments(model, tmp_path / "m.tgz", *flags))
        assert "MatMul_0 (MatMul)" in done.stderr  # from the bundle, since this gateway's jobs do not say
        with pytest.raises(InputError, match="workspace"):
            submit(client, model, arch_spec="rtx", workspace="1GiB")
        save_onnx(parse_model("g (float[4] x) => (float[?] y) { y = Det(x) }"), tmp_path / "det.onnx")
        with pytest.raises(BuildError, match="TensorRT has no Det"):
            client.compile(tmp_path / "det.onnx", arch_spec="rtx")
