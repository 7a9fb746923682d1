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
    """The folder to make, of the bundle's members. Scratch files go beside it, and the caller removes both.

    Weights that lie below its parent are not copied.
    """
    timing_cache: Path | None = None
    """Read if it is there, and rewritten by a builder that times kernels."""
    gpu: int | None = None
    """The GPU that this job has to itself; None on a worker without one."""
    plugins: tuple[Path, ...] = ()
    """The files of `options.plugin`. They are loaded, so `run_build` gives only those that the operator permits."""
