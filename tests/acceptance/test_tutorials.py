"""The first tutorial from each kind of install, and the manual's links."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fleet import compile_arguments
from tests.support.models import prepare_points
from tests.support.servers import free_port
from tests.support.tutorials import ROOT, follow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def pip(python, *arguments):
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--quiet", *arguments], check=True)


@pytest.fixture
def python(tmp_path):
    """The interpreter of a new, empty environment."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    return tmp_path / "venv/bin/python"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_first_model_from_the_wheel(tmp_path, python, wheel):
    """Our code comes from the wheel alone. Its dependencies are borrowed from this environment, to save time."""
    pip(python, "--no-deps", wheel)
    (packages,) = python.parents[1].glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    assert "PASSED" in follow("first-model.md", tmp_path, python)
    for shipped in ("enginesmith_server/dashboard/static/index.html", "enginesmith_runtime/cpp/CMakeLists.txt"):
        assert (packages / shipped).exists()


@pytest.mark.installs
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_first_model_from_a_clean_install(tmp_path, python, wheel, source):
    url = wheel.as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
    pip(python, "--constraint", ROOT / "constraints.txt", f"enginesmith[local] @ {url}")
    assert "PASSED" in follow("first-model.md", tmp_path, python)


@pytest.mark.installs
def test_the_base_install_is_thin_and_names_missing_extras(tmp_path, python, wheel):
    pip(python, wheel)
    installed = {path.name for path in python.parents[1].glob("lib/python*/site-packages/*")}
    assert not installed & {"torch", "tensorrt", "tensorrt_rtx", "fastapi", "celery", "onnxruntime"}
    prepare = ["prepare", ROOT / "examples/point_model.py", "--onnx-out=a", "--npz-out=b", "--reference-out=c"]
    compile = compile_arguments(prepare_points(tmp_path), "m.tgz")
    commands = {
        "torch": prepare,
        "local": compile,
        "server": ["serve", "--port", str(free_port())],
        "worker": ["worker"],
    }
    for extra, arguments in commands.items():
        done = subprocess.run([python, "-m", "enginesmith", *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, f"enginesmith[{extra}]" in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
