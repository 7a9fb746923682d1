"""The memory plan at max, against what TensorRT for RTX logs when it builds the same model."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Row
from enginesmith import prepare
from enginesmith_shared.formats.manifest import Manifest
from enginesmith_shared.options import BuildOptions
from enginesmith_shared.precisions import Precision
from enginesmith_worker.jobs.build.request import BuildRequest
from tests.support.packing import build_bundle

ROOT = Path(__file__).parents[1]
MODELS = {
    "ResNet-50": ROOT / "examples" / "resnet50.py",
    "MiniLM-L6": ROOT / "examples" / "minilm.py",
    "ViT-S/16": ROOT / "benchmarks" / "vision_transformer.py",
    "Lidar backbone": ROOT / "examples" / "lidar" / "model.py",
}


def prepared(model_file: Path, folder: Path) -> tuple[Path, Path]:
    """The ONNX and the npz of a model file, across the ranges that it names."""
    onnx, npz = folder / "model.onnx", folder / "model.npz"
    sys.path.insert(0, os.fspath(model_file.parent))
    try:
        ranges = runpy.run_path(os.fspath(model_file))["DYNAMIC_DIMS"]
    finally:
        sys.path.pop(0)
    prepare(model_file, onnx, npz, folder / "reference.npz", dynamic_dim=ranges)
    return onnx, npz


def built(onnx: Path, npz: Path, precision: Precision, folder: Path) -> Manifest:
    options = BuildOptions(target="rtx", precision=precision, benchmark=False, profile_layers=False)
    request = BuildRequest(onnx=onnx, npz=npz, options=options, output=folder / "model.tgz")
    return build_bundle(request, lambda stage: None).manifest


def compare(name: str, manifest: Manifest) -> Iterator[Row]:
    """TensorRT's figure has the scratch in it, and not the inputs and outputs."""
    plan, logged = manifest.memory_plan.max, manifest.builder_memory
    working = plan.activations - plan.io + plan.scratch
    yield Row(
        f"Planned activations and scratch, {name}, {manifest.precision}",
        "TensorRT for RTX's log",
        working / logged.activations,
        f"{working / 1e6:.1f} MB against {logged.activations / 1e6:.1f} MB; inputs and outputs {plan.io / 1e6:.1f} MB",
        at_least=round(1 / 1.5, 3),
        at_most=1.5,
    )
    yield Row(
        f"Planned weights, {name}, {manifest.precision}",
        "TensorRT for RTX's log",
        plan.weights / logged.weights,
        f"{plan.weights / 1e6:.2f} MB against {logged.weights / 1e6:.2f} MB",
        at_least=0.9,
        at_most=1.1,
    )


def rows(folder: Path) -> Iterator[Row]:
    for name, model_file in MODELS.items():
        onnx, npz = prepared(model_file, folder)
        for precision in ("fp32", "fp16"):
            yield from compare(name, built(onnx, npz, precision, folder))
