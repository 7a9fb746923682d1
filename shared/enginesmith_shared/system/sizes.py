"""Byte counts as people write and read them."""

from __future__ import annotations

import re

from enginesmith_shared.errors import InputError

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?")


def parse_bytes(text: str, source: str) -> int:
    """`2GiB` is 2 * 1024**3 bytes, and `2GB` or `2G` is 2 * 1000**3. `source` is the flag or setting it came from."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise InputError(f"{source}: {text!r} is not a size", "write a number and a unit, such as 512MiB or 2GB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix) if prefix else 0))


def format_bytes(count: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count:.0f} B"
