"""A build's files and options."""

from __future__ import annotations

from pathlib import Path

from enginesmith_shared.formats.records import Record
from enginesmith_shared.options import BuildOptions


class BuildRequest(Record):
    onnx: Path
    """External weight files lie beside it, at the locations that it gives them."""
    npz: Path | None = None
    options: BuildOptions
    output: Path
    """The bundle, written whole or not at all. The build's scratch folder is made beside it."""
    timing_cache: Path | None = None
    """Read if it is there, and rewritten by a builder that times kernels."""
    gpu: int | None = None
    """The GPU that this job has to itself; None on a worker without one."""
