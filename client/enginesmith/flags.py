"""Repeatable flags, as Python callers give them."""

from __future__ import annotations

from collections.abc import Sequence


def listed(flags: str | Sequence[str]) -> Sequence[str]:
    return [flags] if isinstance(flags, str) else flags
