"""The ways into the CMake package, each with the manual's own program."""

import re
import subprocess
import sys
import zipfile

import pytest

from tests.cpp.native import ROOT, SOURCE, build_project, call, configure
from tests.support.tools import need


@pytest.fixture
def project(tmp_path):
    page = (ROOT / "docs/cpp.md").read_text()
    folder = tmp_path / "my project"
    folder.mkdir()
    for language, name in [("cpp", "main.cpp"), ("cmake", "CMakeLists.txt")]:
        (folder / name).write_text(re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1])
    return folder


def test_cmake_dir_in_a_checkout(cli):
    done = cli("cmake-dir")
    assert (done.returncode, done.stdout) == (0, f"{SOURCE}\n")


def test_find_package_after_installing(build, project, points, tmp_path):
    call(need("cmake"), "--install", build.folder, "--prefix", tmp_path / "prefix")
    build_project(project, project / "build", tmp_path / "prefix", **build.settings)
    ranges, result = call(project / "build/app", points.bundle).splitlines()
    shape, first = result.split(", from ")
    assert (ranges, shape) == ("takes 1..64 points", "gives [42, 8]")
    assert float(first) == pytest.approx(points.expected([[0.5] * 4], 2)[0, 0], rel=1e-4)
    assert "Example:" in call(tmp_path / "prefix/bin/enginesmith-run", "--help")


def test_add_subdirectory_on_the_wheels_source_with_no_backend(project, points, tmp_path):
    call(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    command = [sys.executable, "-m", "enginesmith", "cmake-dir"]
    folder = subprocess.run(command, cwd=site, capture_output=True, text=True).stdout.strip()
    assert folder == str(site / "enginesmith_runtime/cpp")

    lists = project / "CMakeLists.txt"
    lists.write_text(re.sub(r"find_package\(.*\)", f'add_subdirectory("{folder}" enginesmith)', lists.read_text()))
    build_project(project, project / "build", ENGINESMITH_WITH_ONNXRUNTIME="OFF", ENGINESMITH_WITH_TENSORRT="OFF")
    done = subprocess.run([project / "build/app", points.bundle], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "takes 1..64 points\n")
    assert done.stderr.startswith("ERROR_MISSING_BACKEND: the engine needs the cpu backend")


def test_a_backend_that_is_asked_for_must_be_there(tmp_path):
    with pytest.raises(AssertionError, match="ENGINESMITH_WITH_TENSORRT_RTX is on, but"):
        configure(SOURCE, tmp_path, ENGINESMITH_WITH_TENSORRT_RTX="ON", CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit="ON")
