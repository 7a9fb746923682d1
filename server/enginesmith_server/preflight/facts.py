"""What the gateway asks about a model, and what it is told."""

from __future__ import annotations

from pathlib import Path

from enginesmith_shared.formats.manifest import MemoryFigures
from enginesmith_shared.formats.records import Record
from enginesmith_shared.formats.signature import InputRange
from enginesmith_shared.protocol.rest import JobError
from enginesmith_shared.targets import Backend, Precision


class PreflightRequest(Record):
    onnx: Path
    npz: Path | None
    npz_left_out: bool
    """Whether the job has an npz that is too large to load here."""
    placeholder_files: tuple[str, ...]
    """External weight files that have their size but not their bytes."""
    estimate: bool
    precision: Precision
    backend: Backend


class ModelFacts(Record):
    """A fact that could not be had is absent, and the worker is left to find out."""

    inputs: tuple[InputRange, ...] = ()
    memory: MemoryFigures | None = None
    error: JobError | None = None
    """A fault in the files that any worker would meet too."""
