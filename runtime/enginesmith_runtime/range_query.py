"""The sizes that a model's inputs may take, read from a file without loading an engine."""

from __future__ import annotations

from enginesmith_shared.bundle import is_bundle, read_manifest
from enginesmith_shared.files import StrPath, existing_file
from enginesmith_shared.graph_signature import resolve_model
from enginesmith_shared.onnx_files import load_onnx


def input_dims_range(path: StrPath, input: int | str, profile: int | None = None) -> list[tuple[int, int]]:
    """(min, max) for each dimension of an input of a bundle or an ONNX file; the two are equal for a fixed one.

    `input` is a position or a name. The answer covers all profiles unless `profile` picks one.
    """
    file = existing_file(path, "bundle or ONNX file")
    signature = (
        read_manifest(file) if is_bundle(file) else resolve_model(load_onnx(file, weights=False), None).signature
    )
    return signature.input_dims_range(input, profile)
