"""The gateway's settings. Each is read from `ENGINESMITH_` and its name in capitals."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from enginesmith_shared.errors import InputError
from enginesmith_shared.protocol.broker import MEMORY_BROKER
from enginesmith_shared.system import environment


@dataclass(frozen=True)
class Policy:
    """What is kept, and for how long. The database holds it, so that whatever opens it keeps the same."""

    retention_days: float = 30
    retention_bytes: int = 100 << 30
    retention_grace_seconds: float = 3600
    """A blob used this recently is kept however full the store is: someone is about to submit or download it."""
    min_free_bytes: int = 1 << 30
    max_queued_seconds: float = 7 * 86400


@dataclass(frozen=True)
class Settings:
    home: Path = field(default_factory=environment.home)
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

    # These change the `Policy` that the database holds. None leaves it as it is.
    retention_days: float | None = None
    retention_bytes: int | None = None
    retention_grace_seconds: float | None = None
    min_free_bytes: int | None = None
    max_queued_seconds: float | None = None

    own_token: str | None = field(default=None, repr=False)
    """A secret with every role that is never stored, for a worker or client in the gateway's own process."""
    embedded: bool = False
    """Whether the gateway serves its own process alone, perhaps beside others on the same home."""

    @classmethod
    def from_env(cls, **overrides: Any) -> Settings:
        """An override of None, like an empty variable, leaves the setting alone."""
        settings = cls(
            database_url=environment.text("DATABASE_URL"),
            store_url=environment.text("STORE_URL"),
            store_public_url=environment.text("STORE_PUBLIC_URL"),
            broker_url=environment.text("BROKER_URL") or cls.broker_url,
            lease_seconds=environment.seconds("LEASE_SECONDS", cls.lease_seconds),
            max_attempts=_count("MAX_ATTEMPTS", cls.max_attempts),
            max_upload_bytes=environment.size("MAX_UPLOAD_BYTES", cls.max_upload_bytes),
            max_unpacked_bytes=environment.size("MAX_UNPACKED_BYTES", cls.max_unpacked_bytes),
            max_request_bytes=environment.size("MAX_REQUEST_BYTES", cls.max_request_bytes),
            max_queued_jobs=_count("MAX_QUEUED_JOBS", cls.max_queued_jobs),
        )
        policy = {
            "retention_days": _positive("RETENTION_DAYS", Policy.retention_days),
            "retention_bytes": environment.size("RETENTION_BYTES", Policy.retention_bytes),
            "retention_grace_seconds": environment.seconds("RETENTION_GRACE_SECONDS", Policy.retention_grace_seconds),
            "min_free_bytes": environment.size("MIN_FREE_BYTES", Policy.min_free_bytes),
            "max_queued_seconds": environment.seconds("MAX_QUEUED_SECONDS", Policy.max_queued_seconds),
        }
        given: dict[str, Any] = {name: value for name, value in policy.items() if environment.text(name.upper())}
        settings = replace(settings, **given)
        return replace(settings, **{name: value for name, value in overrides.items() if value is not None})


def _count(name: str, default: int) -> int:
    return math.ceil(_positive(name, default))


def _positive(name: str, default: float) -> float:
    text = environment.text(name) or str(default)
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text) or not float(text):
        raise InputError(
            f"{environment.PREFIX}{name}: {text!r} is not a number above 0", f"write one such as {default}"
        )
    return float(text)
