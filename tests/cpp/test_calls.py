"""What only the C++ API has: state between calls, and memory that the caller owns."""

import numpy as np
import pytest

from tests.cpp.bundles import gives, packed, takes
from tests.cpp.native import NativeEngine, Refusal, call
from tests.support.models import point_inputs
from tests.support.tools import need


def refusal(action, *args):
    with pytest.raises(Refusal) as refused:
        action(*args)
    return str(refused.value)


def test_a_failed_open_closes_what_was_open(native, points, tmp_path):
    native.open(points.bundle).run(*point_inputs(4).values())
    assert "does not exist" in refusal(native.open, tmp_path / "absent.tgz")
    for words in [("run",), ("load",), ("range", "#0"), ("shape", "#0", 1), ("output", "#0", "unused")]:
        assert refusal(native.call, *words) == "ERROR_INVALID_INPUT: no bundle is open"


def test_a_run_names_what_is_not_set_yet(native, points):
    native.open(points.bundle)
    assert refusal(native.run) == "ERROR_INVALID_INPUT: input 0 (points) is missing"
    native.set_data("points", point_inputs(4)["points"])
    assert refusal(native.run) == "ERROR_INVALID_SHAPE: input 0 (points) has a free axis and no shape"
    assert "there are no outputs" in refusal(native.output, 0)


def test_an_ignored_refusal_never_runs_the_shape_before_it(native, points):
    inputs = point_inputs(4)
    native.open(points.bundle).run(*inputs.values())
    for shape in [(65, 4), (-4, 4), (2**62, 4)]:
        refused = refusal(native.set_shape, 0, shape)
        assert refusal(native.run) == refused
        assert "there are no outputs" in refusal(native.output, "scores")
    native.set_shape("points", (4, 4))
    np.testing.assert_allclose(native.run()["scores"], points.expected(**inputs), atol=1e-5)


@pytest.mark.parametrize("rows", [3, 5])
def test_data_must_be_as_long_as_its_shape(native, points, rows):
    native.open(points.bundle).run(*point_inputs(4).values())
    native.set_data(0, point_inputs(rows)["points"])
    assert f"has {rows * 16} bytes of data, and its shape [4, 4] needs 16 elements" in refusal(native.run)


def test_a_fixed_input_needs_no_shape_and_an_output_can_feed_the_next_run(native, tmp_path):
    text = "g (float[4096] x) => (float[4096] y) { t = Neg(x) y = Sub(x, t) }"
    native.open(packed(tmp_path, text, [takes("x", "float32", 4096)], [gives("y")]))
    native.set_data(0, np.arange(4096, dtype="float32"))
    for factor in (2, 4, 8):
        np.testing.assert_array_equal(native.run()["y"], np.arange(4096) * factor)
        native.call("feed-back", "y", "x")


def test_an_input_that_is_an_output_outlives_the_callers_buffer(native, tmp_path):
    text = "g (float[3] x) => (float[3] x, float[3] y) { y = Neg(x) }"
    native.open(packed(tmp_path, text, [takes("x", "float32", 3)], [gives("x"), gives("y")]))
    native.run(np.array([1, 2, 3], "float32"))
    native.call("free-inputs")
    assert native.output("x").tolist() == [1, 2, 3]


def test_a_failure_inside_the_model_is_a_status_and_the_engine_goes_on(native, tmp_path):
    text = "g (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"
    native.open(packed(tmp_path, text, [takes("x", "float32", 3), takes("i", "int64", 1)], [gives("y")]))
    x = np.array([1, 2, 3], "float32")
    assert refusal(native.run, x, np.array([9])).startswith("ERROR_EXECUTION_FAILED: ONNX Runtime could not run")
    assert native.run(x, np.array([2]))["y"].tolist() == [3]


def test_without_onnx_runtime_ranges_still_answer(native, points, tmp_path):
    native.open(points.bundle, 0, tmp_path / "absent.so")
    assert native.input_dims_range("gains") == [(1, 64), (1, 1)]
    assert refusal(native.call, "load").startswith("ERROR_MISSING_BACKEND: ONNX Runtime cannot be loaded")


def test_telemetry_is_off_before_the_library_loads(build, points, tmp_path, monkeypatch):
    source, library, seen = tmp_path / "witness.cpp", tmp_path / "witness.so", tmp_path / "seen"
    source.write_text(f"""
        #include <stdio.h>
        #include <stdlib.h>
        __attribute__((constructor)) static void witness() {{
            FILE* file = fopen("{seen}", "w");
            fprintf(file, "%s", getenv("ORT_DISABLE_TELEMETRY"));
            fclose(file);
        }}""")
    call(need("c++"), "-shared", "-fPIC", source, "-o", library)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    with NativeEngine(build.driver, tmp_path) as native:
        native.open(points.bundle, 0, library)
    assert seen.read_text() == "1"
