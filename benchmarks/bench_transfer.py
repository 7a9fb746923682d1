"""The peak memory of the client and the gateway while they move a large model and its bundle. Needs Linux."""

from __future__ import annotations

import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import psutil

from benchmarks.measure import Row
from tests.support.fleet import ENGINESMITH, Fleet
from tests.support.servers import Redis

MB = 1_000_000
COLUMNS = 1000


def write_lookup_model(folder: Path, size: int) -> Path:
    """A lookup in a table of `size` bytes, which is random so that the bundle is as large."""
    rows = size // (4 * COLUMNS)
    graph = f"g (int64[1] row) => (float[1, {COLUMNS}] y) {{ y = Gather(table, row) }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {graph}')
    table = model.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[rows, COLUMNS])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    generator = np.random.default_rng(size)
    with (folder / "table.bin").open("wb") as file:
        for _ in range(rows // 1000):
            file.write(generator.random((1000, COLUMNS), np.float32))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def peak_bytes(pid: int) -> int:
    """The most that the process has had resident, or 0 once it has ended."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0


def peaks(folder: Path, size: int) -> tuple[int, int]:
    """Of the client, and of a fresh gateway together with the processes that it starts."""
    folder.mkdir()
    model, bundle = write_lookup_model(folder, size), folder / "model.tgz"
    with Redis() as redis, Fleet(folder, broker_url=redis.url, plugins=None) as fleet:
        gateway = psutil.Process(fleet.gateway().process.pid)
        fleet.worker("--target", "cpu")
        command = [*ENGINESMITH, "compile", "--arch-spec", "cpu", "--onnx", model, "--output", bundle]
        client_peak = 0
        with (
            (folder / "client.log").open("w") as log,
            subprocess.Popen([*command, "--server", fleet.url], stdout=log, stderr=log) as client,
        ):
            while client.poll() is None:
                client_peak = max(client_peak, peak_bytes(client.pid))
                time.sleep(0.01)
        assert client.returncode == 0, (folder / "client.log").read_text()
        assert bundle.stat().st_size > 0.8 * size
        return client_peak, sum(peak_bytes(each.pid) for each in [gateway, *gateway.children(recursive=True)])


def rows(folder: Path) -> Iterator[Row]:
    small, large = peaks(folder / "small", 20 * MB), peaks(folder / "large", 2000 * MB)
    for who, less, more in zip(("client", "gateway"), small, large, strict=True):
        work = f"Peak memory of the {who}, moving a 2 GB model and its bundle"
        figures = f"{more / MB:.0f} MB, {less / MB:.0f} MB"
        yield Row(work, "a 20 MB one", (more - less) / MB, figures, at_most=100, unit=" MB more")
