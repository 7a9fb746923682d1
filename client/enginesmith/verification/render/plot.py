"""The geometry of a small plot of samples against input size, for the HTML report to draw as SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from enginesmith.verification.report import SampleResult

WIDTH, HEIGHT = 480, 250
LEFT, RIGHT, TOP, BOTTOM = 58, 450, 22, 205
_LOG_SPREAD = 30


@dataclass(frozen=True)
class Mark:
    """A point, or a tick on an axis, in pixels."""

    x: float
    y: float
    text: str
    tip: str = ""
    passed: bool = True


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    points: list[Mark]
    x_ticks: list[Mark]
    y_ticks: list[Mark]
    limit: Mark | None


def plot(
    title: str, values: Sequence[tuple[SampleResult, float]], *, limit: float | None = None, log: bool = False
) -> Plot | None:
    """None unless there are two sizes to compare. With one free axis x is its size, else the count of input values."""
    symbols = list(values[0][0].sizes) if values else []
    sized = [(s.sizes[symbols[0]] if len(symbols) == 1 else s.elements, value, s) for s, value in values]
    if len({size for size, _, _ in sized}) < 2:
        return None
    x_ticks, x_of = _axis([size for size, _, _ in sized], LEFT, RIGHT)
    heights = [value for _, value in values] + ([limit] if limit else [])
    y_ticks, y_of = (_log_axis if log else _axis)(heights, BOTTOM, TOP)
    points: list[Mark] = []
    labelled_x = -math.inf
    for size, value, sample in sorted(sized, key=lambda each: each[:2]):
        has_room = x_of(size) - labelled_x > 44
        labelled_x = x_of(size) if has_room else labelled_x
        label = sample.label if has_room else ""
        points.append(Mark(x_of(size), y_of(value), label, f"{sample.where}: {value:.3g}", sample.passed))
    return Plot(
        title,
        symbols[0] if len(symbols) == 1 else "input values",
        points,
        [Mark(x_of(tick), BOTTOM, _short(tick)) for tick in x_ticks if tick == int(tick)],
        [Mark(LEFT, y_of(tick), f"{tick:.0e}" if log else _short(tick)) for tick in y_ticks],
        Mark(RIGHT, y_of(limit), "tolerance") if limit else None,
    )


def _axis(values: Sequence[float], start: float, end: float) -> tuple[list[float], Callable[[float], float]]:
    """Round ticks that take in `values`, and the pixel at which a value lies. Values far apart get a log scale."""
    if 0 < _LOG_SPREAD * min(values) < max(values):
        return _log_axis(values, start, end)
    largest = max(values) or 1
    power = 10 ** math.floor(math.log10(largest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if largest / (power * factor) <= 5)
    ticks = [step * count for count in range(math.ceil(largest / step) + 1)]
    return ticks, lambda value: round(start + (end - start) * value / ticks[-1], 1)


def _log_axis(values: Sequence[float], start: float, end: float) -> tuple[list[float], Callable[[float], float]]:
    """Zero is drawn at the foot of the axis."""
    powers = [math.log10(value) for value in values if value > 0] or [0.0]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    ticks = [10.0**power for power in range(low, high + 1, math.ceil((high - low) / 6))]
    return ticks, lambda v: round(start + (end - start) * (math.log10(v) - low if v > 0 else 0) / (high - low), 1)


def _short(number: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:g}{suffix}"
    return f"{number:g}"
