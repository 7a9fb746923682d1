"""Choosing the room for each tensor whose rows depend on the data. `runtime/cpp/src/capacities.cpp` does the same."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from enginesmith_shared.formats.signature import Capacity, Signature

Produced = TypeVar("Produced", bound=Mapping[str, Any])

_HEADROOM = 1.05
_SLACK = 1.25
"""The last frame's room is kept while it is at most this many times what is needed, so that shapes repeat."""
_SIZES_PER_DOUBLING = 16
_LEAST_STEP = 16


class _Frame(NamedTuple):
    """What one frame showed of one capacity."""

    guess: float
    rows: int
    room: int


class Capacities:
    """Feeds a graph's hidden inputs, and remembers the last frame's counts. Threads may share one."""

    def __init__(self, signature: Signature) -> None:
        order = [check.output for check in signature.checks]
        self._capacities = sorted(signature.capacities, key=lambda each: order.index(each.check))
        self._axes = {axis: (spec.name, dim) for spec in signature.inputs for dim, axis in enumerate(spec.shape)}
        self._last: Sequence[_Frame | None] = [None] * len(self._capacities)

    def settle(
        self, feeds: Mapping[str, Any], run: Callable[[dict[str, Any]], Produced]
    ) -> tuple[dict[str, Any], Produced]:
        """`feeds` with hidden inputs that give the frame enough room, and what `run` produced from them.

        `run` must return at least each `Capacity.check`. No check is raised here: beyond a ceiling, it still fails.
        """
        roomy: dict[str, Any] | None = self.expected(feeds)
        while roomy is not None:
            fed, produced = roomy, run(roomy)
            roomy = self.after(fed, produced)
        return fed, produced

    def expected(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """`feeds` with the room that the frame is expected to need. It is enough for the frame that ran last."""
        rooms = []
        for each, last in zip(self._capacities, self._last, strict=True):
            rows = self._guess(each, feeds)
            if last is None:
                rooms.append(_rounded(each, rows))
                continue
            rows = last.rows * (rows / last.guess)
            room = _rounded(each, rows * _HEADROOM)
            rooms.append(last.room if rows <= last.room <= max(room, rows * _SLACK) else room)
        return self._with(feeds, rooms)

    def after(self, fed: Mapping[str, Any], produced: Mapping[str, Any]) -> dict[str, Any] | None:
        """The feeds for running an overflowed frame again; None when it fitted, or more room cannot be had."""
        frames = [
            _Frame(self._guess(each, fed), int(produced[each.check].flat[0]), len(fed[each.input]))
            for each in self._capacities
        ]
        pairs = list(zip(self._capacities, frames, strict=True))
        if not any(frame.room < min(frame.rows, each.max) for each, frame in pairs):
            self._last = frames
            return None
        rooms, shortfall = [], 1.0
        for each, frame in pairs:
            rows = frame.rows * shortfall  # rows that an earlier tensor dropped are missing from this count
            rooms.append(frame.room if rows <= frame.room else _rounded(each, rows * _HEADROOM))
            shortfall = max(shortfall, min(rows, each.max) / frame.room)
        return self._with(fed, rooms)

    def _guess(self, capacity: Capacity, feeds: Mapping[str, Any]) -> float:
        if not capacity.lines or capacity.symbol not in self._axes:
            return capacity.opt
        name, dim = self._axes[capacity.symbol]
        size: int = feeds[name].shape[dim]
        return max(1.0, min(slope * size + intercept for slope, intercept in capacity.lines))

    def _with(self, feeds: Mapping[str, Any], rooms: Sequence[int]) -> dict[str, Any]:
        hidden = {each.input: np.zeros(room, np.int32) for each, room in zip(self._capacities, rooms, strict=True)}
        return {**feeds, **hidden}


def _rounded(capacity: Capacity, rows: float) -> int:
    """Up to one of a few sizes, and no further than the ceiling."""
    whole = max(1, math.ceil(min(rows, capacity.max)))
    step = max(_LEAST_STEP, (1 << whole.bit_length() - 1) // _SIZES_PER_DOUBLING)
    return min(math.ceil(whole / step) * step, capacity.max)
