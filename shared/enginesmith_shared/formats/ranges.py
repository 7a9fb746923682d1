"""The sizes that a free axis may take: its range, its step, and its relation to other axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

from pydantic import Field, PositiveInt, model_validator

from enginesmith_shared.formats.records import Record

MAX_SIZE = 2**31 - 1


class Range(Record):
    """The sizes one symbol may take. `opt` is set only where the user pinned the tuned size."""

    min: int = Field(ge=0)
    opt: int | None = None
    max: int = Field(le=MAX_SIZE)

    @model_validator(mode="after")
    def _ordered(self) -> Range:
        if not self.min <= (self.min if self.opt is None else self.opt) <= self.max:
            raise ValueError(f"the range {self} is not ordered")
        return self

    def __contains__(self, size: int) -> bool:
        return self.min <= size <= self.max

    def __str__(self) -> str:
        return "..".join(str(size) for size in (self.min, self.opt, self.max) if size is not None)


class Step(Record):
    """Only sizes that leave one of `remainders` when divided by `step` can run."""

    step: int = Field(default=1, ge=1)
    remainders: tuple[int, ...] = Field(default=(0,), min_length=1)

    def __contains__(self, size: int) -> bool:
        return size % self.step in self.remainders

    def __str__(self) -> str:
        if self.remainders == (0,):
            return f"multiples of {self.step}"
        runs = [list(run) for _, run in itertools.groupby(enumerate(self.remainders), lambda pair: pair[1] - pair[0])]
        parts = (
            f"{run[0][1]} to {run[-1][1]}" if len(run) > 2 else " or ".join(str(each) for _, each in run)
            for run in runs
        )
        return f"sizes that leave {' or '.join(parts)} when divided by {self.step}"

    def __and__(self, other: Step) -> Step:
        """The sizes that both take, of which there must be some."""
        period = math.lcm(self.step, other.step)
        sizes = (size for start in self.remainders for size in range(start, period, self.step))
        return Step(step=period, remainders=tuple(sorted(size for size in sizes if size in other)))

    def nearest(self, size: int, within: Range) -> int:
        """The valid size in `within` that is closest to `size`."""
        size = min(max(size, within.min), within.max)
        near = [
            other
            for left in self.remainders
            for below in [size - (size - left) % self.step]
            for other in (below, below + self.step)
            if other in within
        ]
        return min(near, key=lambda other: (abs(other - size), other), default=size)


class Relation(Record):
    """A size that follows others: the sum of each symbol times its factor, plus a constant."""

    terms: dict[str, PositiveInt] = Field(min_length=1)
    constant: int = 0

    def of(self, sizes: Mapping[str, int]) -> int:
        return sum(factor * sizes[symbol] for symbol, factor in self.terms.items()) + self.constant

    def __str__(self) -> str:
        terms = "+".join(symbol if factor == 1 else f"{factor}*{symbol}" for symbol, factor in self.terms.items())
        return f"{terms}{self.constant:+}" if self.constant else terms


class ValueRange(Record):
    """Bounds, element by element, on an integer input whose values set a shape."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


class Dim(Record):
    """One axis of one input. All three sizes are equal for a fixed axis, which has no symbol."""

    min: int
    opt: int
    max: int
    symbol: str | None = None
    step: Step | None = None
    follows: str | None = None
    """Its relation to other symbols, such as `P+S`."""


class InputRange(Record):
    """An input as `inspect` and a job's JSON show it."""

    name: str
    dtype: str
    dims: tuple[Dim, ...]
