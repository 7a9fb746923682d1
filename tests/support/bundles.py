"""Bundles whose captures a test dictates, for testing what reads them."""

import shutil
import tempfile
from pathlib import Path

from enginesmith_shared.formats.captures import CaptureReport, Captures, LayerTime, SampleRun, write_captures
from enginesmith_shared.formats.graph_signature import resolve_model
from enginesmith_shared.formats.manifest import CAPTURES, BuiltBy, Manifest
from enginesmith_shared.formats.npz import digest_arrays
from enginesmith_shared.formats.onnx_files import load_onnx
from enginesmith_shared.system.timing import Latency
from tests.support.packing import write_bundle


def bundle_for(
    files, name="model.tgz", *, ms_per_row=0.1, device="test CPU", layer="MatMul_0", scale=1, into=CAPTURES, **manifest
):
    """A bundle for `prepare_points` files. Its outputs are the right ones times `scale`, in the folder `into`."""
    resolved = resolve_model(load_onnx(files.onnx), files.npz)
    runs = [
        SampleRun(
            label=sample.label,
            inputs_sha256=digest_arrays(sample.inputs),
            input_shapes=sample.shapes,
            latency_ms=Latency.of([ms_per_row * len(sample.inputs["points"])]) if ms_per_row else None,
        )
        for sample in resolved.samples
    ]
    layers = [LayerTime(name=layer, type="MatMul", ms=1, percent=100)]
    report = CaptureReport(backend="test backend", device=device, samples=runs, layers=layers)
    outputs = tuple({"scores": files.expected(**sample.inputs) * scale} for sample in resolved.samples)
    fields = {"target": "cpu", "precision": "fp32", "built_by": BuiltBy(backend="cpu", version="1", platform="test")}
    with tempfile.TemporaryDirectory() as staging:
        folder = Path(staging)
        shutil.copy(files.onnx, folder / "model.onnx")
        if into:
            write_captures(folder / into, Captures(report, outputs))
        path = files.onnx.with_name(name)
        write_bundle(path, folder, Manifest(**dict(resolved.stamp), engine="model.onnx", **fields | manifest))
    return path
