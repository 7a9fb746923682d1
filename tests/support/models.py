"""Small stamped models, made without PyTorch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx.parser
import onnx_ir as ir

from enginesmith_shared.formats.onnx_files import save_onnx
from enginesmith_shared.formats.ranges import Range
from enginesmith_shared.formats.reference import Reference, ReferenceSample, write_reference
from enginesmith_shared.formats.samples import Sample, write_samples
from enginesmith_shared.formats.signature import InputSpec, OutputSpec
from enginesmith_shared.formats.stamp import Stamp, write_stamp


@dataclass
class Prepared:
    onnx: Path
    npz: Path
    reference: Path
    weight: np.ndarray

    def expected(self, points, gains):
        return np.maximum(points @ self.weight, 0) * gains


def parse_model(text, opset=18, **weights):
    """A model from ONNX's text form, such as `g (float[N] x) => (float[N] y) { y = Relu(x) }`."""
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]>\n{text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    for number, node in enumerate(proto.graph.node):
        node.name = node.name or f"{node.op_type}_{number}"
    return ir.serde.deserialize_model(proto)


def point_inputs(rows, seed=0):
    rng = np.random.default_rng([seed, rows])
    return {"points": rng.standard_normal((rows, 4), np.float32), "gains": rng.random((rows, 1), np.float32)}


def prepare_points(folder, *, seed=0, metadata=None, profiles=None):
    """The three files that prepare writes, for `relu(points @ weight) * gains` over N=1..64 rows.

    `seed` changes the weights, and `metadata` is added to the ONNX's own.
    """
    folder.mkdir(parents=True, exist_ok=True)
    weight = np.random.default_rng(seed).standard_normal((4, 8), np.float32)
    model = parse_model(
        """points (float[N, 4] points, float[N, 1] gains) => (float[N, 8] scores) {
            projected = MatMul(points, weight)
            active = Relu(projected)
            scores = Mul(active, gains)
        }""",
        weight=weight,
    )
    stamp = Stamp(
        model_id=f"{seed:064x}",
        inputs=(
            InputSpec(name="points", dtype="float32", shape=("N", 4), example_shape=(8, 4)),
            InputSpec(name="gains", dtype="float32", shape=("N", 1), example_shape=(8, 1)),
        ),
        outputs=(OutputSpec(name="scores", dtype="float32", shape=("N", 8)),),
        profiles=profiles or ({"N": Range(min=1, max=64)},),
    )
    write_stamp(model.metadata_props, stamp)
    model.metadata_props.update(metadata or {})
    files = Prepared(folder / "model.onnx", folder / "model.npz", folder / "reference.npz", weight)
    samples = [
        Sample("example", point_inputs(8), also=("opt",)),
        *(Sample(label, point_inputs(rows), probe=True) for label, rows in [("min", 1), ("odd", 33), ("max", 64)]),
    ]
    answers = tuple(ReferenceSample(sample, {"scores": files.expected(**sample.inputs)}) for sample in samples)
    save_onnx(model, files.onnx)
    write_samples(files.npz, samples)
    write_reference(files.reference, Reference(stamp.model_id, "NumPy", "test CPU", answers))
    return files
