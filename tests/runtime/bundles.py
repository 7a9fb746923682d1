"""Small models with their signatures, and bundles packed from them without a builder."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from enginesmith_shared.formats.bundle import write_bundle
from enginesmith_shared.formats.graph_signature import declared_shape, dtype_name, output_spec
from enginesmith_shared.formats.manifest import BuiltBy, Manifest
from enginesmith_shared.formats.onnx_files import save_onnx
from enginesmith_shared.formats.ranges import Range, ValueRange
from enginesmith_shared.formats.signature import Check, InputSpec, OutputSpec, Signature
from tests.support.models import parse_model


@dataclass
class Model:
    graph: ir.Model
    signature: Signature


def make_model(text, *profiles, weights=None, inputs=None, **fields):
    """A profile maps each symbol to (min, max). `inputs` adds fields to inputs by name, `fields` to the signature."""
    graph = parse_model(text, **(weights or {}))
    profiles = profiles or ({"N": (1, 64)},)
    specs = tuple(
        InputSpec(
            name=value.name,
            dtype=dtype_name(value),
            shape=declared_shape(value),
            example_shape=tuple(profiles[0][d][1] if isinstance(d, str) else d for d in declared_shape(value)),
            **(inputs or {}).get(value.name, {}),
        )
        for value in graph.graph.inputs
    )
    ranges = tuple({name: Range(min=low, max=high) for name, (low, high) in each.items()} for each in profiles)
    fields.setdefault("outputs", tuple(map(output_spec, graph.graph.outputs)))
    return Model(graph, Signature(inputs=specs, profiles=ranges, **fields))


def scaling(*profiles, **fields):
    """`scaled` is `points * gains`, and `total` is its sum."""
    text = """g (float[N, 4] points, float[N, 1] gains) => (float[N, 4] scaled, float total) {
        scaled = Mul(points, gains)
        total = ReduceSum <keepdims = 0> (scaled)
    }"""
    return make_model(text, *profiles, **fields)


def reshaping():
    """The values of `shape` set the output's shape, and `seen` is a shape tensor itself. All in range can run."""
    text = """g (float[12] x, int64[2] shape) => (float[A, B] y, int64[2] seen) {
        three = Constant<value_ints=[3]>()
        zero = Constant<value_ints=[0]>()
        one = Constant<value_ints=[1]>()
        rows = Gather(shape, zero)
        columns = Gather(shape, one)
        count = Mul(rows, columns)
        repeated = Tile(x, three)
        enough = Slice(repeated, zero, count)
        y = Reshape(enough, shape)
        seen = Shape(y)
    }"""
    return make_model(text, {}, inputs={"shape": {"values": ValueRange(min=(2, 2), opt=(3, 4), max=(6, 6))}})


def counting():
    """As a sparse layer does, it keeps as many rows as `x` has positive values, and has room for three."""
    text = """g (float[N] x) => (float[N] kept, int64[1] rows, int64[2] room) {
        kept = Neg(x)
        positive = Greater(x, zero)
        ones = Cast <to = 7> (positive)
        rows = ReduceSum(ones)
        room = Concat <axis = 0> (rows, three)
    }"""
    return make_model(
        text,
        weights={"zero": np.zeros(1, np.float32), "three": np.array([3])},
        outputs=(OutputSpec(name="kept", dtype="float32", rows_from="rows"),),
        checks=(Check(output="room", kind="capacity", message="{conv} made {count} of {limit}", hint="add room"),),
    )


def pack(path, model, built_by=None, *, plan=None, external=False):
    """A `cpu` bundle, or with `built_by` one whose engine is the bytes `plan`."""
    folder = path.with_suffix(".members")
    folder.mkdir()
    if built_by:
        engine, target = "model.engine", "rtx" if built_by.backend == "rtx" else "sm_89"
        (folder / engine).write_bytes(plan)
    else:
        engine, target, built_by = "model.onnx", "cpu", BuiltBy(backend="cpu", version="1.20.0", platform="any")
        save_onnx(model.graph, folder / engine, external=external)
    manifest = Manifest(
        **dict(model.signature), model_id="0" * 64, target=target, precision="fp32", built_by=built_by, engine=engine
    )
    write_bundle(path, folder, manifest)
    return path
