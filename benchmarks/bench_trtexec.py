"""Our engines beside trtexec's, for whoever has a GPU. It has not run on one.

Both builders get the same graph and profile. trtexec then times both plans, so that one method measures both.
"""

from __future__ import annotations

import json
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import Row, alternate
from enginesmith import Client, prepare
from enginesmith_runtime.devices import find_gpus
from enginesmith_shared.formats.bundle import unpack_bundle
from enginesmith_shared.formats.manifest import BUILT_ONNX
from enginesmith_shared.formats.signature import Signature, describe_shape

ROUNDS = 3
POINTS = ("min", "opt", "max")


def trtexec(*flags: str) -> None:
    done = subprocess.run(["trtexec", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


def shapes_at(signature: Signature, point: str) -> str:
    shapes = signature.shapes_for(signature.sizes_at(point))
    return ",".join(f"{name}:{describe_shape(shape)}" for name, shape in shapes.items())


def compute_ms(plan: Path, shapes: str) -> float:
    times = plan.with_suffix(".json")
    trtexec(f"--loadEngine={plan}", f"--shapes={shapes}", f"--exportTimes={times}")
    return statistics.median(run["computeMs"] for run in json.loads(times.read_text()))


def rows(folder: Path) -> Iterator[Row]:
    gpus = find_gpus()
    if not gpus or not shutil.which("trtexec"):
        print("trtexec: not measured; it needs a GPU, the tensorrt extra, and trtexec on PATH", file=sys.stderr)
        return
    from examples import resnet50

    onnx, npz, bundle = folder / "model.onnx", folder / "model.npz", folder / "model.tgz"
    prepare(resnet50.__file__, onnx, npz, folder / "reference.npz", dynamic_dim=resnet50.DYNAMIC_DIMS)
    for precision in ("fp32", "fp16"):
        with Client() as client:
            client.compile(onnx, npz, arch_spec=f"sm_{gpus[0].sm}", precision=precision, output=bundle, keep_onnx=True)
        built = folder / precision
        manifest = unpack_bundle(bundle, built)
        plans = [built / manifest.engine, built / "trtexec.engine"]
        profile = [f"--{point}Shapes={shapes_at(manifest, point)}" for point in POINTS]
        trtexec(
            f"--onnx={built / BUILT_ONNX}", "--stronglyTyped", *profile, f"--saveEngine={plans[1]}", "--skipInference"
        )
        for point in POINTS:
            timers = [partial(compute_ms, plan, shapes_at(manifest, point)) for plan in plans]
            ours, theirs = alternate(*timers, rounds=ROUNDS, warm_up=0)
            detail = f"{ours:.3f} ms, {theirs:.3f} ms on {gpus[0].name}"
            yield Row(f"ResNet-50 in {precision} at {point}", "trtexec's engine", ours / theirs, detail)
