"""What `Engine.run` adds to a bare ONNX Runtime call, on MiniLM at 1 x 32."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import Row, race
from enginesmith import Client, Engine, prepare
from enginesmith_shared.formats.bundle import unpack_bundle
from examples import minilm

# Two sessions with pools of their own would each slow the other's next call with threads that still spin.
THREADS = 1
ROUNDS = 800


def build_minilm(folder: Path) -> Path:
    onnx, npz, bundle = folder / "minilm.onnx", folder / "minilm.npz", folder / "minilm.tgz"
    prepare(
        minilm.__file__, onnx_out=onnx, npz_out=npz, reference_out=folder / "ref.npz", dynamic_dim=minilm.DYNAMIC_DIMS
    )
    with Client() as client:
        client.compile(onnx, npz, arch_spec="cpu", output=bundle, benchmark=False, profile_layers=False)
    return bundle


def rows(folder: Path) -> Iterator[Row]:
    import onnxruntime

    bundle = build_minilm(folder)
    manifest = unpack_bundle(bundle, folder / "unpacked")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    bare = onnxruntime.InferenceSession(folder / "unpacked" / manifest.engine, options, ["CPUExecutionProvider"])
    ids, mask = np.random.default_rng(0).integers(1000, 20000, (1, 32)), np.ones((1, 32), np.int64)
    call_bare = partial(bare.run, None, {"input_ids": ids, "attention_mask": mask})
    with Engine(bundle, threads=THREADS) as engine:
        np.testing.assert_array_equal(engine.run(ids, mask)["embedding"], call_bare()[0])
        ours, theirs = race(partial(engine.run, ids, mask), call_bare, rounds=ROUNDS, warm_up=50)
    yield Row(
        "`Engine.run`, MiniLM at 1 x 32, Python",
        "a bare ONNX Runtime call",
        ours / theirs,
        f"{ours * 1000:.3f} ms against {theirs * 1000:.3f} ms, on {THREADS} thread, median of {ROUNDS}",
        at_most=1.03,
    )
