"""Every error that Enginesmith raises on purpose, with its stable code and the command's exit code.

EnginesmithError
├── InputError                 2
│   ├── InvalidShapeError
│   ├── InvalidValueError
│   ├── ExportError
│   ├── FormatVersionError
│   ├── MissingExtraError
│   └── IncompatibleEngineError
├── BuildError                 1
├── ExecutionError             1
│   └── CapacityExceededError
└── ServiceError               4
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class EnginesmithError(Exception):
    """`message` names the cause, `hint` the remedy, and `code` is stable for programs to match on."""

    code = "error"
    exit_code = 1

    def __init__(self, message: str, hint: str | None = None, *, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        if code:
            self.code = code

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message

    def in_one_line(self) -> str:
        return f"{self.message}; {self.hint}" if self.hint else self.message


class InputError(EnginesmithError):
    """A file, flag or argument cannot be used as given."""

    code = "invalid_input"
    exit_code = 2


class InvalidShapeError(InputError, ValueError):
    """An array's rank, type or size is not one that the engine accepts."""

    code = "invalid_shape"


class InvalidValueError(InputError, ValueError):
    """An array has a valid shape but values the engine cannot take, such as a repeated voxel coordinate."""

    code = "invalid_value"


class ExportError(InputError):
    """The model cannot be exported so that it is right across its range."""

    code = "export_refused"


class FormatVersionError(InputError):
    """A stored file or database was written by a newer release."""

    code = "newer_format"


class MissingExtraError(InputError, ImportError):
    """An optional dependency is not installed."""

    code = "missing_extra"


class IncompatibleEngineError(InputError):
    """The engine was built for another TensorRT version, GPU or platform than this machine has."""

    code = "incompatible_engine"


class BuildError(EnginesmithError):
    """The builder refused the model, or the job ended without a bundle."""

    code = "build_failed"


class ExecutionError(EnginesmithError):
    """The engine failed while loading or running."""

    code = "execution_failed"


class CapacityExceededError(ExecutionError):
    """A sparse layer produced more voxels than it has rows for."""

    code = "capacity_exceeded"


class ServiceError(EnginesmithError):
    """The gateway is unreachable or refused the token."""

    code = "service_unavailable"
    exit_code = 4


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The opening of a hint that offers the nearest known word, or nothing when none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"did you mean {nearest[0]!r}? " if nearest else ""


def file_error(error: OSError) -> InputError:
    return InputError(str(error), "check the path, its permissions and the free space on its disk")
