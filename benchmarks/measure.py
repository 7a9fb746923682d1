"""What every benchmark shares: rows of ratios, taken side by side by the median of alternating runs."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class Row:
    """`value` is the figure that is held against `at_most` and `at_least`; `detail` gives what it was made from."""

    work: str
    against: str
    value: float
    detail: str = ""
    at_most: float | None = None
    at_least: float | None = None
    unit: str = "x"

    @property
    def holds(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        return not too_high and (self.at_least is None or self.value >= self.at_least)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def alternate(*contenders: Callable[[], float], rounds: int, warm_up: int = 1) -> list[float]:
    """The median of what each contender returns, running them in turn so that drift hits all alike."""
    figures = [[contender() for contender in contenders] for _ in range(warm_up + rounds)]
    return [statistics.median(column) for column in zip(*figures[warm_up:], strict=True)]


def race(*calls: Callable[[], object], rounds: int, warm_up: int = 1) -> list[float]:
    """`alternate`, for the seconds that each call takes."""
    return alternate(*(partial(seconds, call) for call in calls), rounds=rounds, warm_up=warm_up)
