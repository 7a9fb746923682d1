"""The `--dynamic-dim` grammar, and how its flags become input shapes and a profile."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.ranges import MAX_SIZE, Range
from enginesmith_shared.formats.signature import Shapes, axis_label, input_index

GRAMMAR = "<input>:<dim>=<min>[..<opt>]..<max>[@<symbol>]"
_FLAG = re.compile(r"(?P<input>.+?)\s*:\s*(?P<dim>-?[0-9]{1,9})\s*=(?P<range>[^@=]*)(?:@\s*(?P<symbol>.*))?")
_SIZE = re.compile(r"[0-9]{1,30}(?:_[0-9]{3}){0,9}")
_SYMBOL = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True)
class DynamicDim:
    """One `--dynamic-dim` flag. A negative `dim` counts from the last axis."""

    input: int | str
    dim: int
    range: Range
    symbol: str | None = None

    def __str__(self) -> str:
        return f"{self.input}:{self.dim}={self.range}" + (f"@{self.symbol}" if self.symbol else "")


@dataclass(frozen=True)
class FreeAxes:
    """Flags resolved against a model: each input's shape with symbols on its free axes, and each symbol's range."""

    shapes: dict[str, tuple[int | str, ...]]
    ranges: dict[str, Range]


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
    symbol = match["symbol"]
    if symbol is not None and not _SYMBOL.fullmatch(symbol):
        raise InputError(
            f"{source}: {symbol!r} is not a valid symbol", "use letters, digits and _, and do not start with a digit"
        )
    input = int(match["input"]) if re.fullmatch(r"[0-9]{1,9}", match["input"]) else match["input"]
    return DynamicDim(input, int(match["dim"]), parse_range(match["range"], source), symbol)


def resolve_dims(dims: Sequence[DynamicDim], frames: Sequence[Shapes], labels: Sequence[str] = ()) -> FreeAxes:
    """Match flags to the inputs, and check every frame against them. `frames[0]` is the example, in input order."""
    names = list(frames[0])
    shapes: dict[str, list[int | str]] = {name: list(shape) for name, shape in frames[0].items()}
    ranges: dict[str, Range] = {}
    taken = {flag.symbol for flag in dims}
    for flag in dims:
        index, dim = _locate(flag, frames[0])
        name = names[index]
        where = axis_label(index, name, dim)
        if isinstance(shapes[name][dim], str):
            raise InputError(f"{where} is named by two --dynamic-dim flags", "keep one of them")
        symbol = flag.symbol or _unique_symbol(name, dim, taken)
        shapes[name][dim] = symbol
        ranges[symbol] = _merge(where, symbol, ranges.get(symbol, flag.range), flag.range)
    axes = FreeAxes({name: tuple(shape) for name, shape in shapes.items()}, ranges)
    for number, frame in enumerate(frames):
        label = labels[number] if labels else f"frame {number}"
        _check_frame(axes, frame, label if number else "the example")
    return axes


def _locate(flag: DynamicDim, example: Shapes) -> tuple[int, int]:
    names = list(example)
    try:
        index = input_index(names, flag.input)
    except InputError as error:
        raise InputError(f"--dynamic-dim '{flag}': {error.message}", error.hint) from None
    shape = example[names[index]]
    if not -len(shape) <= flag.dim < len(shape):
        raise InputError(
            f"{axis_label(index, names[index], flag.dim)} does not exist: the input has shape {list(shape)}",
            f"its axes are 0..{len(shape) - 1}" if shape else "a scalar has no axis to free",
        )
    return index, flag.dim % len(shape)


def _unique_symbol(name: str, dim: int, taken: set[str | None]) -> str:
    symbol = re.sub(r"^(?=\d)|\W", "_", f"{name}_{dim}", flags=re.ASCII)
    while symbol in taken:
        symbol += "_"
    taken.add(symbol)
    return symbol


def _merge(where: str, symbol: str, known: Range, new: Range) -> Range:
    if (known.min, known.max) != (new.min, new.max):
        raise InputError(
            f"{where}: the symbol @{symbol} has two ranges, {known} and {new}",
            "give tied axes the same range, or give them different symbols",
        )
    if None not in (known.opt, new.opt) and known.opt != new.opt:
        raise InputError(
            f"{where}: the symbol @{symbol} has two tuned sizes, {known.opt} and {new.opt}",
            "pin one of them; a pin applies to every axis that shares its symbol",
        )
    return new if known.opt is None else known


def _check_frame(axes: FreeAxes, frame: Shapes, which: str) -> None:
    sizes: dict[str, int] = {}
    for index, (name, expected) in enumerate(axes.shapes.items()):
        if len(frame[name]) != len(expected):
            raise InputError(
                f"input {index} ({name}): {which} has rank {len(frame[name])}, and the example {len(expected)}",
                "give every frame the same rank",
            )
        for dim, (axis, size) in enumerate(zip(expected, frame[name], strict=True)):
            found = f"{axis_label(index, name, dim)}: {which} has size {size}"
            if isinstance(axis, int):
                if size != axis:
                    raise InputError(
                        f"{found}, but the axis is fixed at the example's {axis}",
                        f"free it with --dynamic-dim '{index}:{dim}={min(size, axis)}..{max(size, axis)}'",
                    )
            elif size not in (bounds := axes.ranges[axis]):
                raise InputError(
                    f"{found}, outside the range {bounds.min}..{bounds.max}",
                    f"widen the range, or give {which} a size inside it",
                )
            elif sizes.setdefault(axis, size) != size:
                raise InputError(
                    f"{found}, but another axis named @{axis} has size {sizes[axis]}",
                    "axes that share a symbol must be equal; give them different symbols to vary them apart",
                )
