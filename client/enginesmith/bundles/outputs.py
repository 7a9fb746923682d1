"""The files that these commands write."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.npz import Arrays, write_npz
from enginesmith_shared.system.files import StrPath, whole_file


def require_writable(output: StrPath, others: Iterable[StrPath | None]) -> None:
    """Refuse a path that cannot be written, or that is one of the command's other files."""
    target = Path(output).expanduser().resolve()
    if any(each and Path(each).expanduser().resolve() == target for each in others):
        raise InputError(f"the output {output} is also another of the command's files", "give it a name of its own")
    with whole_file(output):
        pass


def save_outputs(path: StrPath, outputs: Arrays) -> None:
    """An npz has no name for bfloat16, so that is widened, which loses nothing."""
    plain = {name: a.astype(np.float32) if a.dtype.name == "bfloat16" else a for name, a in outputs.items()}
    with whole_file(path) as staged:
        write_npz(staged, plain)
