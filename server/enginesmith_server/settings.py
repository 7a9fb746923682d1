"""The gateway's settings. Each is read from `ENGINESMITH_` and its name in capitals."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from enginesmith_shared.doorbell import MEMORY_BROKER
from enginesmith_shared.errors import InputError
from enginesmith_shared.sizes import parse_bytes


@dataclass(frozen=True)
class Settings:
    home: Path = field(default_factory=lambda: Path.home() / ".enginesmith")
    """Holds the SQLite database and the blobs, unless the next two send them elsewhere."""
    database_url: str | None = field(default=None, repr=False)
    store_url: str | None = None
    store_public_url: str | None = None
    """The S3 endpoint as clients and workers reach it, where that differs from how the gateway does."""
    broker_url: str = field(default=MEMORY_BROKER, repr=False)

    lease_seconds: float = 30
    max_attempts: int = 3

    max_upload_bytes: int = 64 << 30
    max_unpacked_bytes: int = 32 << 30
    max_request_bytes: int = 16 << 20
    max_queued_jobs: int = 10_000

    retention_days: float = 30
    retention_bytes: int = 100 << 30
    retention_grace_seconds: float = 3600
    """A blob used this recently is kept whatever the size limit says: someone is about to submit or download it."""

    own_token: str | None = field(default=None, repr=False)
    """A secret with every role that is never stored, for a worker or client in the gateway's own process."""
    embedded: bool = False
    """Whether the gateway serves its own process alone, perhaps beside others on the same home."""

    @classmethod
    def from_env(cls, **overrides: Any) -> Settings:
        """An override of None, like an empty variable, leaves the setting alone."""
        values = {name: value for name, value in overrides.items() if value is not None}
        for name, parse in _PARSERS.items():
            variable = f"ENGINESMITH_{name.upper()}"
            if name not in values and (text := os.environ.get(variable, "").strip()):
                values[name] = parse(text, variable)
        return cls(**values)


def _text(text: str, variable: str) -> str:
    return text


def _folder(text: str, variable: str) -> Path:
    return Path(text).expanduser().absolute()


def _number(text: str, variable: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < 1e9:
        raise InputError(f"{variable}: {text!r} is not a positive number", "write one such as 30, with no unit")
    return number


def _count(text: str, variable: str) -> int:
    return math.ceil(_number(text, variable))


_PARSERS: dict[str, Callable[[str, str], object]] = {
    "home": _folder,
    "database_url": _text,
    "store_url": _text,
    "store_public_url": _text,
    "broker_url": _text,
    "lease_seconds": _number,
    "max_attempts": _count,
    "max_upload_bytes": parse_bytes,
    "max_unpacked_bytes": parse_bytes,
    "max_request_bytes": parse_bytes,
    "max_queued_jobs": _count,
    "retention_days": _number,
    "retention_bytes": parse_bytes,
    "retention_grace_seconds": _number,
}
