"""Graphs that are saved only to be run on the CPU."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from enginesmith_shared.formats.onnx_files import save_mapped


@contextmanager
def saved_in(scratch: Path, model: ir.Model) -> Iterator[Path]:
    """The model's file, for the block. It lies in `scratch` itself, so that it can point at the weights below it."""
    path = scratch / f"{secrets.token_hex(8)}.onnx"
    try:
        save_mapped(model, path)
        yield path
    finally:
        for file in scratch.glob(f"{path.name}*"):
            file.unlink()
