"""The lidar example at full size, built for ONNX Runtime and for TensorRT."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import torch

from enginesmith import Engine
from enginesmith.export.sources.model_file import open_model_file
from enginesmith_shared.analysis.support.check import check_support
from enginesmith_shared.formats.bundle import unpack_bundle
from enginesmith_shared.formats.onnx_files import load_onnx
from enginesmith_shared.targets import parse_target
from examples.lidar.sweeps import generate_sweep, voxelize
from tests.sparse.harness import build, flat, plain_spconv
from tests.support.tutorials import follow

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")

MODEL = Path(__file__).parents[2] / "examples" / "lidar" / "model.py"
# Each is in the operator table of TensorRT 10, for the types given, and none has a size that depends on data.
FLOATS_ONLY = {"Conv", "MatMul"}
ANY_TYPE = {
    "Add", "And", "Cast", "Concat", "Constant", "ConstantOfShape", "Div", "Equal", "Expand", "Flatten", "Gather",
    "GatherElements", "Greater", "Identity", "Less", "Min", "Mul", "Not", "Pad", "Range", "ReduceMin", "ReduceSum",
    "Relu", "Reshape", "ScatterElements", "Shape", "Slice", "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where",
}  # fmt: skip


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """The files that the manual's four steps leave."""
    folder = tmp_path_factory.mktemp("lidar")
    (folder / "examples").symlink_to(MODEL.parents[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINESMITH_HOME", str(folder / "home"))
        printed = follow("sparse.md", folder)
    return SimpleNamespace(onnx=folder / "build/lidar.onnx", bundle=folder / "build/lidar.tgz", printed=printed)


def test_the_manuals_steps_end_with_4217_voxels(prepared):
    assert "PASSED" in prepared.printed
    assert prepared.printed.endswith("(1, 3, 200, 176)\n")


def test_the_cpu_engine_matches_spconv_on_a_sweep_it_has_not_seen(prepared):
    arrays = voxelize(generate_sweep(11), 4217)
    with open_model_file(MODEL) as file, plain_spconv(file.module):
        expected = flat(file.module(*map(torch.from_numpy, arrays)))
    with Engine(prepared.bundle, threads=1) as engine:
        assert engine.input_dims_range("coords") == [(1, 20000), (4, 4)]
        for got, want in zip(engine.run(*arrays).values(), expected, strict=True):
            assert np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_it_builds_for_rtx_from_operators_that_tensorrt_10_3_has(prepared, tmp_path, precision):
    pytest.importorskip("tensorrt_rtx")
    (tmp_path / "bundle").mkdir()
    unpack_bundle(build(prepared, tmp_path, "rtx", precision), tmp_path / "bundle")
    model = load_onnx(tmp_path / "bundle" / "built.onnx").model
    assert not model.functions
    assert {(node.domain, node.op_type) for node in model.graph} <= {("", name) for name in FLOATS_ONLY | ANY_TYPE}
    assert not check_support(model, parse_target("orin-trt10.3"), precision).findings
    weights = {node.inputs[1].dtype for node in model.graph if node.op_type in FLOATS_ONLY}
    assert weights == {ir.DataType.FLOAT16 if precision == "fp16" else ir.DataType.FLOAT}
