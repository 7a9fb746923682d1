"""The self-test's model: a small layer over tied, free rows, with its answer computed in NumPy."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx.parser
import onnx_ir as ir

from enginesmith_shared.formats.npz import Arrays, digest_arrays
from enginesmith_shared.formats.onnx_files import save_onnx
from enginesmith_shared.formats.ranges import Range
from enginesmith_shared.formats.samples import EXAMPLE, Sample, write_samples
from enginesmith_shared.formats.signature import InputSpec, OutputSpec
from enginesmith_shared.formats.stamp import Stamp, write_stamp

MAX_ROWS = 256
_EXAMPLE_ROWS = 32
_WEIGHT = np.random.default_rng(0).standard_normal((4, 16), np.float32)
_GRAPH = """
<ir_version: 9, opset_import: ["" : 18]>
self_test (float[N, 4] points, float[N, 1] gains) => (float[N, 16] scores) {
    [project] projected = MatMul(points, weight)
    [squash] squashed = Tanh(projected)
    [scale] scores = Mul(squashed, gains)
}
"""


def make_inputs(rows: int, seed: int = 0) -> Arrays:
    random = np.random.default_rng([seed, rows])
    return {"points": random.standard_normal((rows, 4), np.float32), "gains": 1 + random.random((rows, 1), np.float32)}


def expected_outputs(inputs: Arrays) -> Arrays:
    return {"scores": np.tanh(inputs["points"] @ _WEIGHT) * inputs["gains"]}


def write_model(onnx_path: Path, npz_path: Path) -> None:
    """The range is split into two profiles, so that switching between them is tested too."""
    proto = onnx.parser.parse_model(_GRAPH)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(_WEIGHT, "weight"))
    model = ir.serde.deserialize_model(proto)
    stamp = Stamp(
        model_id=digest_arrays({"weight": _WEIGHT}),
        inputs=(
            InputSpec(name="points", dtype="float32", shape=("N", 4), example_shape=(_EXAMPLE_ROWS, 4)),
            InputSpec(name="gains", dtype="float32", shape=("N", 1), example_shape=(_EXAMPLE_ROWS, 1)),
        ),
        outputs=(OutputSpec(name="scores", dtype="float32", shape=("N", 16)),),
        profiles=({"N": Range(min=1, max=64)}, {"N": Range(min=65, max=MAX_ROWS)}),
    )
    write_stamp(model.metadata_props, stamp)
    save_onnx(model, onnx_path)
    write_samples(npz_path, [Sample(EXAMPLE, make_inputs(_EXAMPLE_ROWS))])
