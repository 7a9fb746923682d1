"""The sizes that a model's inputs may take, read from a file without loading an engine."""

from __future__ import annotations

from pathlib import Path

from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.bundle import is_bundle, read_manifest
from enginesmith_shared.formats.graph_signature import declared_shape, graph_inputs, resolve_model
from enginesmith_shared.formats.onnx_files import load_onnx
from enginesmith_shared.formats.signature import Signature, axis_label
from enginesmith_shared.formats.stamp import STAMP_KEY
from enginesmith_shared.system.files import StrPath, existing_file


def input_dims_range(path: StrPath, input: int | str, profile: int | None = None) -> list[tuple[int, int]]:
    """(min, max) for each dimension of an input of a bundle or an ONNX file; the two are equal for a fixed one.

    `input` is a position or a name. The answer covers all profiles unless `profile` picks one.
    """
    file = existing_file(path, "bundle or ONNX file")
    signature = read_manifest(file) if is_bundle(file) else _onnx_signature(file)
    return signature.input_dims_range(input, profile)


def _onnx_signature(file: Path) -> Signature:
    onnx_file = load_onnx(file, weights=False)
    if STAMP_KEY not in onnx_file.model.metadata_props:
        for index, value in enumerate(graph_inputs(onnx_file.model)):
            for dim, axis in enumerate(declared_shape(value) or ()):
                if not isinstance(axis, int):
                    raise InputError(
                        f"{axis_label(index, str(value.name), dim)} is symbolic ({axis or 'unnamed'}) and has no range",
                        "give it one with enginesmith prepare --dynamic-dim",
                    )
    return resolve_model(onnx_file, None).signature
