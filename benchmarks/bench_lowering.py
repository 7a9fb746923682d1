"""What the sort and the scatter-add cost TensorRT for RTX to build and to hold, beside ResNet-50's build."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser

from benchmarks.bench_memory import MODELS, prepared
from benchmarks.measure import Row, race
from enginesmith import prepare
from enginesmith_shared.options import BuildOptions
from enginesmith_worker.jobs.build.request import BuildRequest
from tests.support.packing import build_bundle

ROWS, SEGMENTS = 300_000, 40_000
GRAPHS = {
    "a scatter-add of rows by 16": f"""(float[N, 16] x, int64[N, 1] at) => (float[{SEGMENTS}, 16] y) {{
        shape = Constant<value_ints=[{SEGMENTS}, 16]>() zeros = ConstantOfShape(shape)
        y = ScatterND<reduction="add">(zeros, at, x) }}""",
    "a sort of floats": "(float[N] x) => (float[N] y, int64[N] order) { k = Shape(x) y, order = TopK(x, k) }",
}


def stamped(text: str, rows: int, folder: Path) -> Path:
    folder.mkdir()
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> g {text}')
    onnx.save(model, folder / "source.onnx")
    rng = np.random.default_rng(0)
    inputs = {"x": rng.random(1000, np.float32)}
    if len(model.graph.input) > 1:
        inputs = {"x": rng.random((1000, 16), np.float32), "at": rng.integers(SEGMENTS, size=(1000, 1))}
    np.savez(folder / "source.npz", **inputs)
    outputs = (folder / name for name in ("model.onnx", "model.npz", "reference.npz"))
    ranges = [f"{name}:0=1..{rows}@N" for name in inputs]
    return prepare(folder / "source.onnx", *outputs, npz=folder / "source.npz", dynamic_dim=ranges).onnx


def activations(model: Path) -> int:
    """Build with no npz, so that no graph check is timed."""
    request = BuildRequest(onnx=model, npz=None, options=BuildOptions(target="rtx"), output=model.with_suffix(".tgz"))
    return build_bundle(request, lambda stage: None).manifest.builder_memory.activations


def rows(folder: Path) -> Iterator[Row]:
    resnet, _ = prepared(MODELS["ResNet-50"], folder)
    for number, (name, text) in enumerate(GRAPHS.items()):
        small, large = (stamped(text, count, folder / f"{number}-{count}") for count in (ROWS // 10, ROWS))
        ours, theirs = race(partial(activations, large), partial(activations, resnet), rounds=3)
        tenth, whole = activations(small), activations(large)
        work = f"{name}, up to {ROWS:,}"
        yield Row(f"Build of {work}", "ResNet-50's", ours / theirs, f"{ours:.2f} s, {theirs:.2f} s", at_most=5)
        yield Row(f"Activations of {work}", "", whole / 1e6, at_most=100, unit=" MB")
        yield Row(
            "The same", "a tenth of the rows", whole / tenth, f"{whole / 1e6:.1f} MB, {tenth / 1e6:.1f} MB", at_most=12
        )
