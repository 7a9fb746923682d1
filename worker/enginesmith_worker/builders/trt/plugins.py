"""The libraries of TensorRT plugins that this worker's operator lets it load."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from enginesmith_shared.errors import BuildError, InputError
from enginesmith_shared.protocol.features import features, remedy_for
from enginesmith_shared.system import environment
from enginesmith_shared.system.files import existing_file, sha256_file


def permitted_libraries() -> dict[str, Path | None]:
    """By SHA-256: the installed file, or None for one that is allowed by its hash and comes with the job."""
    found: dict[str, Path | None] = {}
    for entry in environment.names("TENSORRT_PLUGINS"):
        path = Path(entry).expanduser()
        if re.fullmatch("[0-9a-fA-F]{64}", entry):
            found.setdefault(entry.lower(), None)
        elif not path.is_absolute():
            raise InputError(
                f"ENGINESMITH_TENSORRT_PLUGINS has {entry!r}, which is neither a SHA-256 nor an absolute path",
                "give each library's, or folder's, whole path",
            )
        else:
            files = filter(Path.is_file, sorted(path.glob("*.so*"))) if path.is_dir() else [path]
            found |= {sha256_file(existing_file(file, "plugin library")): file for file in files}
    return found


def permitted_files(uploads: Mapping[str, Path | None]) -> tuple[Path, ...]:
    """The file to load for each library of a job, which gives its own copy by SHA-256 if it has one."""
    permitted = permitted_libraries() if uploads else {}
    files = []
    for sha256, upload in uploads.items():
        file = (permitted[sha256] or upload) if sha256 in permitted else None
        if file is None or sha256_file(file) != sha256:
            raise BuildError(
                f"this worker may not load the plugin library {sha256}, or does not have it",
                remedy_for(features("plugin", [sha256])),
                code="unsupported_option",
            )
        files.append(file)
    return tuple(files)
