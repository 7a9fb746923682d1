"""Running a Python file of the user's: a model file, or a file of metrics."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from enginesmith.export import source_lines
from enginesmith_shared.errors import EnginesmithError, InputError

_MODULE_NAME = "enginesmith_model_file"


@contextmanager
def running_file(path: Path, hint: str, code: str) -> Iterator[dict[str, Any]]:
    """Gives the file's globals. Inside the block its siblings can be imported, and what it prints goes to stderr."""
    with _importing_beside(path), redirect_stdout(sys.stderr):
        module = ModuleType(_MODULE_NAME)
        module.__file__ = str(path.resolve())
        sys.modules[_MODULE_NAME] = module  # dataclasses and transformers look their classes' module up
        with reporting_errors(f"loading {path}", hint, code):
            exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), module.__dict__)
        yield module.__dict__


@contextmanager
def reporting_errors(what: str, hint: str, code: str) -> Iterator[None]:
    """Turn an exception of the user's code into an `InputError` that shows its line."""
    try:
        yield
    except EnginesmithError:
        raise
    except (Exception, SystemExit) as error:
        place = source_lines.where(source_lines.error_stack(error))
        raise InputError(f"{what} failed: {source_lines.reason(error)}{place}", hint, code=code) from error


@contextmanager
def _importing_beside(path: Path) -> Iterator[None]:
    """Let the file import its siblings for the block.

    Siblings are forgotten afterwards, so that the next file can have others of the same names.
    """
    folder = path.resolve().parent
    known = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        for name in set(sys.modules) - known:
            top = folder / name.partition(".")[0]
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if name == _MODULE_NAME or file == f"{top}.py" or file.startswith(f"{top}{os.sep}"):
                del sys.modules[name]
        if str(folder) in sys.path:
            sys.path.remove(str(folder))
