"""What the C++ runtime adds to a bare ONNX Runtime call, on MiniLM at 1 x 32. The race itself is in cpp/race.cpp."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench_engine import ROUNDS, build_minilm
from benchmarks.measure import Row
from enginesmith_shared.formats.bundle import unpack_bundle
from tests.cpp.native import SOURCE, build_project, call

TOKENS = 32


def rows(folder: Path) -> Iterator[Row]:
    build_project(Path(__file__).with_name("cpp"), folder / "build", enginesmith_DIR=SOURCE, CMAKE_BUILD_TYPE="Release")
    bundle = build_minilm(folder)
    onnx = folder / "unpacked" / unpack_bundle(bundle, folder / "unpacked").engine
    *seconds, version = call(folder / "build/race", bundle, onnx, TOKENS, ROUNDS).splitlines()[-1].split()
    ours, theirs = map(float, seconds)
    yield Row(
        "`Engine::run` with its shapes, data and output, MiniLM at 1 x 32, C++",
        f"a bare ONNX Runtime {version} call",
        ours / theirs,
        f"{ours * 1000:.3f} ms against {theirs * 1000:.3f} ms of CPU time, on 1 thread, median of {ROUNDS}",
        at_most=1.03,
    )
