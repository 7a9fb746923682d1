"""A build writes no weight that it leaves as it is."""

import numpy as np
import pytest

from enginesmith_shared.options import BuildOptions
from enginesmith_worker.jobs.build.bundle import build_members
from enginesmith_worker.jobs.build.request import BuildRequest
from tests.building.helpers import Bundle, error_of, matrix, needs_rtx, normal, outputs_of, save
from tests.support.models import parse_model


@needs_rtx
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(("precision", "written"), [("fp32", 0), ("fp16", 2 * 64 * 64)])
def test_the_builders_graph_points_into_the_upload(tmp_path, precision, written, external):
    text = "g (float[4, 64] x) => (float[4, 64] y) { a = MatMul(x, u) b = Add(a, bias) y = Gemm(b, v) }"
    model = parse_model(text, u=matrix(64, 64), v=matrix(64, 64, 1), bias=np.ones(64, np.float32))
    files = save(tmp_path / "inputs", model, {"x": (x := normal(4, 64))}, external=external)
    options = BuildOptions(target="rtx", precision=precision, keep_fp32=("Gemm",) if written else ())
    output = tmp_path / "bundle"
    report = build_members(BuildRequest(onnx=files.onnx, npz=files.npz, options=options, output=output), print)
    assert sum(file.stat().st_size for file in tmp_path.glob("*.data")) == written
    bundle = Bundle(None, output, report.manifest, [])
    assert error_of(files.expected(x=x), outputs_of(bundle)) < 2e-3
