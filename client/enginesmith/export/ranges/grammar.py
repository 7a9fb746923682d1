"""The `--dynamic-dim` grammar."""

from __future__ import annotations

import re
from dataclasses import dataclass

from enginesmith.export.ranges.relations import parse_relation
from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.ranges import MAX_SIZE, Range

GRAMMAR = "<input>:<dim>=<min>[..<opt>]..<max>[/<step>][@<symbol>]"
_FLAG = re.compile(
    r"(?P<input>.+?)\s*:\s*(?P<dim>-?[0-9]{1,9})\s*=(?P<range>[^@=/]*)(?:/(?P<step>[^@]*))?(?:@\s*(?P<symbol>.*))?"
)
_MAX_STEP = 1 << 20
_SIZE = re.compile(r"[0-9]{1,30}(?:_[0-9]{3}){0,9}")


@dataclass(frozen=True)
class DynamicDim:
    """One `--dynamic-dim` flag. A negative `dim` counts from the last axis, and `input` may have wildcards."""

    input: int | str
    dim: int
    range: Range
    symbol: str | None = None
    """A name, or a relation such as `P+S`."""
    step: int = 1

    def __str__(self) -> str:
        step = f"/{self.step}" if self.step > 1 else ""
        return f"{self.input}:{self.dim}={self.range}{step}" + (f"@{self.symbol}" if self.symbol else "")


def parse_range(text: str, source: str) -> Range:
    """Read `<min>[..<opt>]..<max>`; `source` is the flag that errors quote."""
    parts = [part.strip() for part in text.split("..")]
    if len(parts) not in (2, 3) or not all(_SIZE.fullmatch(part) for part in parts):
        raise InputError(
            f"{source}: {text.strip()!r} is not a range",
            "write whole numbers as <min>..<max> or <min>..<opt>..<max>, such as 1..4000..20000",
        )
    sizes = [int(part) for part in parts]
    if sizes != sorted(sizes):
        ordered = "..".join(map(str, sorted(sizes)))
        raise InputError(f"{source}: the range is not ordered", f"write it from low to high, such as {ordered}")
    if sizes[-1] > MAX_SIZE:
        raise InputError(f"{source}: {sizes[-1]} is too large for an axis", f"keep the max at or below {MAX_SIZE}")
    return Range(min=sizes[0], opt=sizes[1] if len(sizes) == 3 else None, max=sizes[-1])


def parse_dynamic_dim(text: str) -> DynamicDim:
    source = f"--dynamic-dim {text!r}"
    match = _FLAG.fullmatch(text.strip())
    if not match:
        raise InputError(f"{source} is malformed", f"write {GRAMMAR}, such as 0:0=1..20000@N")
    symbol, step = match["symbol"], (match["step"] or "1").strip()
    if symbol is not None:
        if (relation := parse_relation(symbol)) is None:
            raise InputError(
                f"{source}: {symbol!r} is not a valid symbol",
                "use letters, digits and _, and do not start with a digit; or follow others, as in @P+S, @2*H or @N-1",
            )
        symbol = str(relation)
    if match["step"] == "" or not _SIZE.fullmatch(step) or not 1 <= int(step) <= _MAX_STEP:
        raise InputError(
            f"{source}: {match['step']!r} is not a step", f"write a whole number up to {_MAX_STEP}, as in 64..1024/32"
        )
    input = int(match["input"]) if re.fullmatch(r"[0-9]{1,9}", match["input"]) else match["input"]
    return DynamicDim(input, int(match["dim"]), parse_range(match["range"], source), symbol, int(step))
