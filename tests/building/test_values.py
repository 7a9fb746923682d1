"""What the precision rules make of values, and running a bundle's graph with a GPU's rounding."""

import numpy as np
import pytest

from enginesmith import Engine, InputError, InvalidShapeError, prepare
from enginesmith_shared.formats.samples import Sample, write_samples
from tests.building.helpers import TARGETS, Files, build, error_of, matrix, normal, save
from tests.support.models import parse_model, point_inputs, prepare_points


def simulated(bundle, **inputs):
    return list(Engine(bundle.path, simulate=True).run(inputs).values())


def test_an_angle_from_integers_stays_in_fp32_whatever_the_samples(tmp_path):
    text = """g (int64[8, 1] positions) => (float[8, 16] y) {
        p = Cast<to=1>(positions) angle = Mul(p, rates) s = Sin(angle) y = MatMul(s, w) }"""
    model = parse_model(text, rates=np.float32(100.0 ** -np.linspace(0, 1, 16)), w=matrix(16, 16))
    files, late = save(tmp_path, model, {"positions": np.arange(8)[:, None]}), np.arange(4001, 4009)[:, None]
    bundle = build(files, precision="fp16")
    assert error_of(files.expected(positions=late), simulated(bundle, positions=late)) < 2e-3
    assert "MatMul_3" not in bundle.kept


def test_a_difference_that_cancels_stays_in_fp32(tmp_path):
    text = """g (float[64, 16] points, float[64, 16] centres) => (float[64, 16] y) {
        offsets = Sub(points, centres) y = MatMul(offsets, w) }"""
    centres = 50 + normal(64, 16, scale=10)
    inputs = {"points": centres + normal(64, 16, scale=0.05, seed=1), "centres": centres}
    files = save(tmp_path, parse_model(text, w=matrix(16, 16)), inputs)
    bundle = build(files, precision="fp16")
    assert list(bundle.kept) == ["Sub_0"]
    assert error_of(files.expected(**inputs), simulated(bundle, **inputs)) < 2e-3


def squaring(tmp_path):
    text = "g (float[8, 16] x) => (float[8, 16] y) { s = Mul(x, x) r = Sqrt(s) y = MatMul(r, w) }"
    return save(tmp_path, parse_model(text, w=matrix(16, 16)), {"x": normal(8, 16)})


def test_stated_values_reach_the_rules(tmp_path):
    source, large = squaring(tmp_path), normal(8, 16, scale=200)
    assert not np.isfinite(simulated(build(source, precision="fp16"), x=large)).all()
    outputs = (tmp_path / name for name in ("m.onnx", "m.npz", "r.npz"))
    result = prepare(source.onnx, *outputs, npz=source.npz, input_values="x=-1000..1000")
    for npz in (result.npz, source.npz):
        bundle = build(Files(result.onnx, npz), precision="fp16")
        assert error_of(source.expected(x=large), simulated(bundle, x=large)) < 2e-3


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_held_out_frame_is_run_and_changes_nothing(tmp_path, precision):
    files = squaring(tmp_path)
    without = build(files, precision=precision).graph
    frames = [Sample("example", {"x": normal(8, 16)}), Sample("eval 1", {"x": normal(8, 16, scale=200)}, held_out=True)]
    write_samples(files.npz, frames)
    bundle = build(files, precision=precision)
    assert bundle.graph.graph == without.graph
    assert [run.label for run in bundle.captures().report.samples] == ["example", "eval 1"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_simulated_engine_rounds_and_checks_as_a_real_one(tmp_path, target):
    files, inputs = prepare_points(tmp_path), point_inputs(20)
    with Engine(build(files, target, "fp16").path, simulate=True) as engine:
        scores = engine.run(**inputs)["scores"]
        assert 1e-5 < error_of([files.expected(**inputs)], [scores]) < 2e-3
        assert np.array_equal(scores, scores.astype(np.float16))
        with pytest.raises(InvalidShapeError):
            engine.run(**point_inputs(65))


def test_simulating_needs_the_graph(tmp_path):
    with pytest.raises(InputError, match="--keep-onnx"):
        Engine(build(prepare_points(tmp_path), keep_onnx=False).path, simulate=True)
