"""Arrays in npz files: never unpickled, and byte for byte the same for the same content."""

from __future__ import annotations

import hashlib
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.records import R, Record, parse_record
from enginesmith_shared.system.files import StrPath, existing_file

Array = NDArray[Any]
Arrays = dict[str, Array]

RESERVED = "__enginesmith__/"
_INDEX = RESERVED + "index"
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, tokenize.TokenError,
    EOFError, MemoryError, OSError, RuntimeError, SyntaxError, ValueError,
)  # fmt: skip


def read_npz(path: StrPath, what: str, *, index_only: bool = False) -> Arrays:
    file = existing_file(path, what)
    try:
        with zipfile.ZipFile(file) as archive:
            names = [name for name in archive.namelist() if not index_only or name == f"{_INDEX}.npy"]
            return {name.removesuffix(".npy"): _read_member(archive, name) for name in names}
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"the {what} {file} holds Python objects, which are never unpickled", "save plain numeric arrays"
            ) from error
        raise InputError(
            f"the {what} {file} is cut off or is not an npz ({error})",
            "copy it again, or write it again with enginesmith prepare or numpy.savez",
        ) from error


def write_npz(path: Path, arrays: Mapping[str, Array], index: Record | None = None) -> None:
    """Write straight to `path`; callers stage it. `index` is stored as JSON under the reserved prefix."""
    if index is not None:
        arrays = {**arrays, _INDEX: np.frombuffer(index.model_dump_json().encode(), np.uint8)}
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array, order="C"), allow_pickle=False)


def read_index(arrays: Arrays, kind: type[R], source: str) -> R | None:
    if _INDEX not in arrays:
        return None
    return parse_record(kind, arrays[_INDEX].tobytes(), source, "run enginesmith prepare again")


def grouped(prefix: str, arrays: Mapping[str, Array]) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def group(arrays: Mapping[str, Array], prefix: str) -> Arrays:
    """Undo `grouped`. The empty prefix gives the arrays with plain names."""
    if not prefix:
        return {name: array for name, array in arrays.items() if not name.startswith(RESERVED)}
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def digest_arrays(arrays: Mapping[str, Array]) -> str:
    """A SHA-256 of names, types, shapes and values, whatever their order."""
    digest = hashlib.sha256()
    for name in sorted(arrays):
        array = np.asarray(arrays[name], order="C")
        digest.update(f"{name}\0{array.dtype.name}\0{list(array.shape)}\0".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _read_member(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        array: Array = np.lib.format.read_array(member, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
