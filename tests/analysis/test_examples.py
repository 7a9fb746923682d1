"""Every tensor of each example has its inferred shape, in symbols and in numbers, at three sizes."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.bench_memory import prepared
from enginesmith.analysis import inspect
from enginesmith_shared.formats.onnx_files import load_onnx
from enginesmith_shared.formats.stamp import read_stamp
from tests.analysis.graphs import assert_shapes_are_real

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    "example",
    [
        "image_model.py",
        "point_model.py",
        pytest.param("resnet50.py", marks=pytest.mark.models),
        pytest.param("minilm.py", marks=pytest.mark.models),
    ],
)
def test_inferred_shapes_are_the_real_ones(example, tmp_path):
    pytest.importorskip("torch")
    onnx, _ = prepared(EXAMPLES / example, tmp_path)
    model = load_onnx(onnx).model
    stamp = read_stamp(model.metadata_props)

    def run_at(sizes):
        shapes = stamp.shapes_for(sizes)
        return sizes, {spec.name: np.ones(shapes[spec.name], spec.dtype) for spec in stamp.inputs}

    low, high = stamp.sizes_at("min"), stamp.sizes_at("max")
    odd = {symbol: size + (high[symbol] - size) // 3 | 1 for symbol, size in low.items()}
    assert_shapes_are_real(model, {spec.name: spec.shape for spec in stamp.inputs}, map(run_at, (low, odd, high)))

    report = inspect(onnx, arch_spec="rtx")
    assert (report.unsized, report.unsupported) == ((), ())
    assert all(None not in output.shape for output in report.outputs)
