"""Packing and unpacking bundles: gzip tars that open with `manifest.json`."""

from __future__ import annotations

import hashlib
import io
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from isal import igzip, isal_zlib

from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.manifest import MANIFEST, Manifest, Member
from enginesmith_shared.formats.records import parse_record
from enginesmith_shared.system.files import CHUNK_BYTES, StrPath, existing_file, inside, sha256_file, whole_file

_MAX_MANIFEST_BYTES = 16 << 20
_REMEDY = "download it again, or compile again"


def write_bundle(path: StrPath, folder: Path, manifest: Manifest) -> Manifest:
    """Pack every file below `folder`, and return `manifest` with their hashes."""
    files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    files.pop(MANIFEST, None)
    members = {name: Member(sha256=sha256_file(file), size=file.stat().st_size) for name, file in files.items()}
    manifest = manifest.model_copy(update={"members": members})
    text = manifest.model_dump_json(indent=2).encode()
    # Weights barely compress, so the fastest level loses nothing.
    with (
        whole_file(path) as staged,
        igzip.IGzipFile(staged, "wb", compresslevel=1, mtime=0) as stream,
        tarfile.TarFile(fileobj=stream, mode="w", copybufsize=CHUNK_BYTES) as archive,
    ):
        _add(archive, MANIFEST, len(text), io.BytesIO(text))
        for name, file in files.items():
            with file.open("rb") as content:
                _add(archive, name, members[name].size, content)
    return manifest


def read_manifest(path: StrPath) -> Manifest:
    """Read the manifest alone, without unpacking or checking the rest."""
    with _open(path) as (_, manifest):
        return manifest


def unpack_bundle(path: StrPath, folder: Path | None, wanted: Callable[[str], bool] = lambda name: True) -> Manifest:
    """Check every member against the manifest, and write the `wanted` ones below `folder`, if one is given."""
    with _open(path) as (archive, manifest):
        missing = set(manifest.members)
        while entry := archive.next():
            name = entry.name.removeprefix("./")
            if entry.isdir():
                continue
            if not entry.isfile() or name not in missing:
                raise InputError(f"the bundle {path} holds {name!r}, which its manifest does not list", _REMEDY)
            missing.remove(name)
            target = inside(folder, name, f"the bundle {path}") if folder and wanted(name) else None
            member = manifest.members[name]
            if entry.size != member.size or _copy(archive, entry, target) != member.sha256:
                raise InputError(f"the bundle {path} is damaged: {name} does not match its SHA-256", _REMEDY)
        if absent := missing | ({manifest.engine} - set(manifest.members)):
            raise InputError(f"the bundle {path} is cut off: it lacks {', '.join(sorted(absent))}", _REMEDY)
        while archive.fileobj.read(CHUNK_BYTES):  # reach gzip's own length and checksum
            pass
    return manifest


def is_bundle(path: Path) -> bool:
    """Whether the file starts as a gzip stream does."""
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def _add(archive: tarfile.TarFile, name: str, size: int, content: IO[bytes]) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = size
    archive.addfile(entry, content)


@contextmanager
def _open(path: StrPath) -> Iterator[tuple[tarfile.TarFile, Manifest]]:
    file = existing_file(path, "bundle")
    try:
        with igzip.IGzipFile(file, "rb") as stream, tarfile.TarFile(fileobj=stream) as archive:
            first = archive.next()
            is_manifest = first and first.isfile() and first.name.removeprefix("./") == MANIFEST
            content = archive.extractfile(first) if first and is_manifest else None
            if content is None:
                raise InputError(
                    f"{file} is not a bundle: it does not start with {MANIFEST}", "pass the file that compile wrote"
                )
            yield archive, parse_record(Manifest, content.read(_MAX_MANIFEST_BYTES), f"the bundle {file}", _REMEDY)
    except (tarfile.TarError, igzip.BadGzipFile, isal_zlib.error, zlib.error, EOFError) as error:  # type: ignore[misc]
        raise InputError(f"{file} is cut off or is not a bundle ({error})", _REMEDY) from error


def _copy(archive: tarfile.TarFile, entry: tarfile.TarInfo, target: Path | None) -> str:
    content = archive.extractfile(entry)
    assert content is not None
    digest = hashlib.sha256()
    if target:
        target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") if target else io.BytesIO() as output:
        while chunk := content.read(CHUNK_BYTES):
            digest.update(chunk)
            if target:
                output.write(chunk)
    return digest.hexdigest()
