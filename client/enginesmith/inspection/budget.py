"""The largest sizes whose memory fits a budget. Memory is taken to grow with each size."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable

from enginesmith.inspection.report import MemoryBudget
from enginesmith_shared.formats.analysis import MemoryPlan
from enginesmith_shared.formats.ranges import Step
from enginesmith_shared.formats.signature import Signature

Sizes = dict[str, int]


class _Line:
    """The valid sizes from `low` to `high`. Each place moves the widest symbol by one, and the others in proportion."""

    def __init__(self, low: Sizes, high: Sizes, signature: Signature) -> None:
        self._low, self._high, self._signature = low, high, signature
        self.length = max([1, *(high[symbol] - size for symbol, size in low.items())])

    def sizes(self, place: int) -> Sizes:
        return self._signature.following({symbol: self._size(symbol, place) for symbol in self._low})

    def last_fit(self, peak_at: Callable[[int], int], budget: int) -> int | None:
        first_too_large = bisect.bisect_right(range(self.length + 1), budget, key=peak_at)
        return first_too_large - 1 if first_too_large else None

    def _size(self, symbol: str, place: int) -> int:
        low = self._low[symbol]
        size = low + (self._high[symbol] - low) * place // self.length
        step = self._signature.steps.get(symbol, Step())
        return next((valid for valid in range(size, low, -1) if valid in step), low)


def planned_budget(
    signature: Signature, plan: MemoryPlan, budget: int, peak_of: Callable[[Sizes], int]
) -> MemoryBudget:
    @functools.cache
    def remembered(sizes: tuple[tuple[str, int], ...]) -> int:
        return peak_of(dict(sizes))

    def largest(low: Sizes, high: Sizes) -> Sizes | None:
        line = _Line(low, high, signature)
        place = line.last_fit(lambda place: remembered(tuple(line.sizes(place).items())), budget)
        return None if place is None else line.sizes(place)

    if settled := _settled(plan, budget):
        return settled
    low, high = (plan.opt, plan.max) if plan.opt.peak <= budget else (plan.min, plan.opt)
    sizes = largest(low.sizes, high.sizes) or low.sizes
    alone: dict[str, int | None] = {}
    leaders = {symbol: least for symbol, least in plan.min.sizes.items() if symbol not in signature.relations}
    if len(leaders) > 1:
        for symbol, least in leaders.items():
            found = largest({**plan.max.sizes, symbol: least}, plan.max.sizes)
            alone[symbol] = found[symbol] if found else None
    peak = remembered(tuple(sizes.items()))
    return MemoryBudget(bytes=budget, sizes=sizes, peak=peak, whole_range_fits=False, alone=alone or None)


def interpolated_budget(signature: Signature, plan: MemoryPlan, budget: int) -> MemoryBudget:
    """With no graph to plan from, memory is taken to grow in a straight line between the recorded points."""
    if settled := _settled(plan, budget):
        return settled
    low, high = (plan.opt, plan.max) if plan.opt.peak <= budget else (plan.min, plan.opt)
    line = _Line(low.sizes, high.sizes, signature)

    def peak_at(place: int) -> int:
        return low.peak + (high.peak - low.peak) * place // line.length

    place = line.last_fit(peak_at, budget) or 0
    return MemoryBudget(
        bytes=budget, sizes=line.sizes(place), peak=peak_at(place), whole_range_fits=False, interpolated=True
    )


def _settled(plan: MemoryPlan, budget: int) -> MemoryBudget | None:
    """The answer where all of the range fits, or none of it."""
    if plan.min.peak > budget:
        return MemoryBudget(bytes=budget, sizes=None, peak=plan.min.peak, whole_range_fits=False)
    if max(plan.opt.peak, plan.max.peak) <= budget:
        return MemoryBudget(bytes=budget, sizes=plan.max.sizes, peak=plan.max.peak, whole_range_fits=True)
    return None
