"""enginesmith-run."""

import subprocess

import numpy as np
import pytest

from tests.cpp.bundles import gives, packed, profile, takes
from tests.support.models import point_inputs


@pytest.fixture
def tool(build, tmp_path):
    for name, array in point_inputs(5).items():
        np.save(tmp_path / f"{name}.npy", array)
    return lambda *args: subprocess.run([build.tool, *args], cwd=tmp_path, capture_output=True, text=True)


@pytest.mark.parametrize("stored", [np.array, np.asfortranarray, lambda array: array.astype(">f4")])
def test_inputs_by_position_and_name_however_they_are_stored(tool, points, tmp_path, stored):
    inputs = point_inputs(5)
    np.save(tmp_path / "points.npy", stored(inputs["points"]))
    done = tool(points.bundle, "gains=gains.npy", "points.npy", "--output-dir", "new/out", "--threads=1")
    assert (done.returncode, done.stdout, done.stderr) == (0, "scores float32 [5, 8]\n", "")
    np.testing.assert_allclose(np.load(tmp_path / "new/out/scores.npy"), points.expected(**inputs), atol=1e-5)


def test_ranges(tool, tmp_path):
    inputs, profiles = [takes("x", "int64", "N", 2)], [profile(N=(1, 8)), profile(N=(9, 20))]
    text = "g (int64[N, 2] x) => (int64[N, 2] y) { y = Neg(x) }"
    assert tool(packed(tmp_path, text, inputs, [gives("y", "int64")], profiles=profiles), "--ranges").stdout == (
        "x int64 [(1, 20), (2, 2)]\n  profile 0 [(1, 8), (2, 2)]\n  profile 1 [(9, 20), (2, 2)]\n"
    )


def test_an_outputs_name_acts_neither_as_a_path_nor_on_the_terminal(tool, tmp_path):
    name = "../\x1b[2J"
    text = f'g (float[5, 1] x) => (float[5, 1] "{name}") {{ "{name}" = Neg(x) }}'
    done = tool(
        packed(tmp_path, text, [takes("x", "float32", 5, 1)], [gives(name)]), "gains.npy", "--output-dir", "out"
    )
    assert done.stdout == "../\\x1b[2J float32 [5, 1]\n"
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["..%2F%1B[2J.npy"]


@pytest.mark.parametrize(
    ("args", "text"),
    [
        (["points.npy"], "the input gains is missing"),
        (["points.npy", "gains.npy", "gains.npy"], "too many inputs"),
        (["points.npy", "points=points.npy"], "points is given twice"),
        (["gains.npy", "points.npy"], "ERROR_INVALID_SHAPE: input 0 (points), axis 0:1: size 1"),
        (["points.npy", "absent.npy"], "cannot read absent.npy"),
        (["--threads", "many"], "takes a whole number"),
        (["--colour"], "unknown option"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(tool, points, tmp_path, args, text):
    done = tool(points.bundle, "--output-dir", "out", *args)
    assert (done.returncode, done.stdout) == (2, "")
    assert text in done.stderr and "hint: " in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda data: data[:-1], "length does not match"),
        (lambda data: data[:20], "header is cut off"),
        (lambda data: b"", "not a .npy file"),
        (lambda data: data.replace(b"<f4", b"|O8"), "not a plain number"),
        (lambda data: data.replace(b"(5, 1)", b"(x, 1)"), "not a list of sizes"),
        (lambda data: data.replace(b"(5, 1), ", b"(-5,-1),"), "length does not match"),
        (lambda data: data.replace(b"shape", b"shove"), "has no shape"),
    ],
)
def test_a_damaged_npy_is_refused(tool, points, tmp_path, change, text):
    file = tmp_path / "gains.npy"
    file.write_bytes(change(file.read_bytes()))
    done = tool(points.bundle, "points.npy", "gains.npy")
    assert done.returncode == 2
    assert "cannot read gains.npy" in done.stderr and text in done.stderr
