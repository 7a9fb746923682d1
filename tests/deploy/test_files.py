"""What can be checked of the deployment without a Docker engine or a running systemd."""

import json
import re
import shutil
import stat
import subprocess
import sys
import zipfile

import pytest
import tomllib

from tests.deploy.files import ROOT, UNIT, dockerfile_of, settings_in

SECRETS = ["POSTGRES_PASSWORD", "REDIS_PASSWORD", "MINIO_PASSWORD"]
OURS = ["gateway", "cpu-worker", "gpu-worker"]


@pytest.fixture
def services(checkout):
    checkout.make_secrets()
    return checkout.services("--profile", "gpu")


def test_secrets_are_random_private_and_never_replaced(checkout):
    assert checkout.make_secrets().returncode == 0
    first = settings_in(checkout.env_file)
    assert list(first) == SECRETS
    assert len({password for password in first.values() if re.fullmatch("[0-9a-f]{48}", password)}) == 3
    assert stat.S_IMODE(checkout.env_file.stat().st_mode) == 0o600
    again = checkout.make_secrets()
    assert (again.returncode, settings_in(checkout.env_file)) == (2, first)
    assert "hint: " in again.stderr


@pytest.mark.parametrize("empty", SECRETS)
def test_no_secret_has_a_default(checkout, empty):
    for name in SECRETS:
        checkout.add_setting(name, "" if name == empty else "chosen")
    done = checkout.config()
    assert done.returncode != 0
    assert empty in done.stderr and "run deploy/secrets.sh" in done.stderr


def test_the_gpu_worker_is_behind_its_profile(checkout, services):
    assert set(checkout.services()) == set(services) - {"gpu-worker"} == {*OURS[:2], "redis", "postgres", "minio"}
    (device,) = services["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["device_ids"]) == ("nvidia", ["0"])


def test_ports_open_on_loopback_and_nothing_runs_as_root(services):
    for name, service in services.items():
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}, name
        assert (service.get("user") or dockerfile_of(service)["USER"]) not in ("root", "0"), name


def test_workers_have_no_way_to_the_database_or_the_store(checkout, services):
    secrets = settings_in(checkout.env_file)
    for worker in (services["cpu-worker"], services["gpu-worker"]):
        assert [name for name in SECRETS if secrets[name] in json.dumps(worker)] == ["REDIS_PASSWORD"]
        assert not set(worker["networks"]) & set(services["postgres"]["networks"])


@pytest.mark.parametrize("name", OURS)
def test_an_image_has_the_command_and_the_extras_that_compose_counts_on(services, name):
    service = services[name]
    assert json.loads(dockerfile_of(service)["CMD"]) == service["command"]
    text = (ROOT / service["build"]["dockerfile"]).read_text()
    for argument, value in service["build"].get("args", {}).items():
        assert re.search(rf'^ARG {argument}="?{re.escape(value)}"?$', text, re.MULTILINE)
        text = text.replace(f"${{{argument}}}", value)
    extra = re.search(r"/source\[(.*?)\]", text)[1]
    assert extra in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extra == {"serve": "server", "worker": "worker"}[service["command"][1]]


def test_the_files_that_an_image_is_given_make_a_wheel(tmp_path):
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    context = tmp_path / "context"
    context.mkdir()
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, context], check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {"enginesmith_server/dashboard/static/index.html", "enginesmith_worker/jobs/build/bundle.py"} <= set(names)
    assert (context / "constraints.txt").exists()


def test_systemd_accepts_the_unit(tmp_path):
    analyze = shutil.which("systemd-analyze") or pytest.skip("systemd is not installed")
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/enginesmith", sys.prefix))
    done = subprocess.run([analyze, "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and UNIT.name not in done.stderr, done.stderr


def test_every_default_is_tensorrt_for_cuda_12(services):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert services["gpu-worker"]["build"]["args"]["TENSORRT"].startswith("tensorrt-cu12")
    for extra, cuda in [("tensorrt", 12), ("rtx", 12), ("tensorrt-cu13", 13), ("rtx-cu13", 13)]:
        assert re.match(rf"tensorrt(-rtx)?-cu{cuda}>", extras[extra][-1])
