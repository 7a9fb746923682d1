"""Small models with their signatures, and bundles packed from them without a builder."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from enginesmith_shared.formats.graph_signature import declared_shape, dtype_name, output_spec
from enginesmith_shared.formats.manifest import BuiltBy, Manifest
from enginesmith_shared.formats.onnx_files import save_onnx
from enginesmith_shared.formats.ranges import Range, Relation, ValueRange
from enginesmith_shared.formats.signature import Capacity, Check, InputSpec, OutputSpec, Signature, StateLink
from tests.support.models import parse_model
from tests.support.packing import write_bundle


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
        if value.name not in {each.input for each in fields.get("capacities", ())}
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


def decoding(past=(0, 63), **fields):
    """A decoder step. Each token joins `cache`; `total` sums what the mask keeps; a token over 100 fails a check.

    Profile 0 is for prefill and profile 1 for decode.
    """
    text = """g (float[B, S] tokens, float[B, T] mask, float[B, P] cache_in)
        => (float[B] total, float[B, T] cache, int64[2] largest) {
        cache = Concat <axis = 1> (cache_in, tokens)
        kept = Mul(cache, mask)
        total = ReduceSum <keepdims = 0> (kept, one)
        peak = ReduceMax <keepdims = 0> (tokens)
        whole = Cast <to = 7> (peak)
        listed = Reshape(whole, one)
        largest = Concat <axis = 0> (listed, hundred)
    }"""
    return make_model(
        text,
        {"B": (1, 4), "S": (2, 16), "P": past, "T": (2, 64)},
        {"B": (1, 4), "S": (1, 1), "P": past, "T": (1, 64)},
        weights={"one": np.array([1]), "hundred": np.array([100])},
        outputs=(OutputSpec(name="total", dtype="float32"), OutputSpec(name="cache", dtype="float32")),
        checks=(Check(output="largest", kind="value", message="token {count} is over {limit}", hint="pass less"),),
        relations={"T": Relation(terms={"P": 1, "S": 1})},
        state=(StateLink(input="cache_in", output="cache"),),
        **fields,
    )


def filtering(ceiling=4096):
    """Two layers with hidden capacities: the first keeps the values of `x` over 0, the second those of them over 1."""
    layer = """
        over{n} = Greater({x}, floor{n})
        ones{n} = Cast <to = 7> (over{n})
        count{n} = ReduceSum(ones{n})
        limit{n} = Shape(room{n})
        check{n} = Concat <axis = 0> (count{n}, limit{n})
        running{n} = CumSum(ones{n}, axis)
        place{n} = Sub(running{n}, one)
        bounded{n} = Min(place{n}, limit{n})
        slot{n} = Where(over{n}, bounded{n}, limit{n})
        size{n} = Add(limit{n}, one)
        blank{n} = Expand(floor0, size{n})
        spread{n} = ScatterElements(blank{n}, slot{n}, {x})
        {y} = Slice(spread{n}, zero, limit{n})"""
    text = f"""g (float[N] x, int32[R0] room0, int32[R1] room1)
        => (float[R1] kept, int64[1] count1, int64[2] check0, int64[2] check1) {{
        {layer.format(n=0, x="x", y="positive")} {layer.format(n=1, x="positive", y="kept")}
    }}"""
    floors = {f"floor{n}": np.full(1, n, np.float32) for n in (0, 1)}
    return make_model(
        text,
        {"N": (1, 8192)},
        weights={**floors, "axis": np.array(0), "zero": np.array([0]), "one": np.array([1])},
        outputs=(OutputSpec(name="kept", dtype="float32", rows_from="count1"),),
        checks=tuple(
            Check(output=f"check{n}", kind="capacity", message=f"layer {n}: {{count}} of {{limit}}", hint="raise it")
            for n in (0, 1)
        ),
        capacities=(
            Capacity(input="room0", check="check0", opt=100, max=ceiling, symbol="N", lines=((0.5, 0), (0.1, 400))),
            Capacity(input="room1", check="check1", opt=50, max=ceiling),
        ),
    )


def frame(size, kept):
    """An input of `filtering` of which both layers keep `kept` values: 2, 3, 4 and so on."""
    return np.concatenate([np.full(size - kept, -1), np.arange(2, kept + 2)]).astype(np.float32)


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
