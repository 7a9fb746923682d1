import fcntl
import hashlib
import shutil
import subprocess

import pytest

from tests.deploy.files import ROOT, Checkout
from tests.support.tools import PREFIX, need

PINS = ROOT / "deploy/constraints-py310.txt"


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "checkout")


@pytest.fixture(scope="session")
def python310(tmp_path_factory):
    """An environment with the worker and runtime installed from this checkout, as on a Jetson.

    It is kept between runs, so that only the project is installed again until the pins or its dependencies change.
    """
    key = hashlib.sha256(PINS.read_bytes() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()[:12]
    python = need("python3.10")
    folder = PREFIX.with_name("enginesmith-test-python310") / key
    folder.parent.mkdir(exist_ok=True)
    with (folder.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for other in folder.parent.glob("*/installed"):
            if other.parent != folder:
                shutil.rmtree(other.parent)
        if not (folder / "installed").exists():
            subprocess.run([python, "-m", "venv", "--clear", folder], check=True)
        # cuda-bindings is all that the tensorrt extra installs on a Jetson.
        install = ["install", "--quiet", "--no-compile", "--constraint", PINS, f"{ROOT}[worker]", "cuda-bindings"]
        subprocess.run([folder / "bin/pip", *install], check=True)
        (folder / "installed").touch()
        yield folder
