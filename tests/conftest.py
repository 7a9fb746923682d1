import os

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for name in [name for name in os.environ if name.startswith("ENGINESMITH_")]:
    del os.environ[name]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def _fail_a_skip_in_ci(report):
    """In CI a skip would hide that nothing was tested. Only the tests that need a GPU may skip there."""
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"no test may skip in CI: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else _fail_a_skip_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_a_skip_in_ci((yield))


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ENGINESMITH_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture
def cli(capsys):
    """Run the command in this process, which saves importing PyTorch again."""
    from subprocess import CompletedProcess

    from enginesmith.cli import main

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(arg) for arg in args])
        return CompletedProcess(args, stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def postgres():
    from tests.support.servers import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def minio():
    from tests.support.servers import Minio

    with Minio() as server:
        yield server


@pytest.fixture
def redis():
    from tests.support.servers import Redis

    with Redis() as server:
        yield server
