"""How long the command takes to start."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measure import Row, race


def rows(folder: Path) -> Iterator[Row]:
    commands = [[Path(sys.executable).with_name("enginesmith"), "--help"], [sys.executable, "-c", "import typer"]]
    calls = [partial(subprocess.run, command, check=True, capture_output=True, cwd=folder) for command in commands]
    ours, typer = race(*calls, rounds=31, warm_up=3)
    detail = f"{ours * 1000:.0f} ms, {typer * 1000:.0f} ms"
    yield Row("`enginesmith --help`", '`python -c "import typer"`', ours / typer, detail, at_most=1.5)
