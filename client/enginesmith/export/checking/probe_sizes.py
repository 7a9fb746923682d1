"""The sizes at which a range is probed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from enginesmith.export.ranges.axes import Sizes, all_ranges
from enginesmith_shared.formats.ranges import Range, Step
from enginesmith_shared.formats.signature import Signature

_ALL_CORNERS_UP_TO = 4
_SWEEP_SIZES = 256


@dataclass(frozen=True)
class Probe:
    label: str
    sizes: Sizes


def stored_probes(signature: Signature) -> list[Probe]:
    """The probes that go into the npz and the reference, and that verify therefore reports."""
    ranges = all_ranges(signature)
    if not ranges:
        return []
    probes = [Probe(probe, signature.sizes_at(probe)) for probe in ("min", "opt", "max")]
    probes.append(Probe("odd", odd_sizes(signature)))
    if len(signature.profiles) > 1:
        probes += [
            Probe(f"profile {number} {probe}", signature.sizes_at(probe, number))
            for number in range(len(signature.profiles))
            for probe in ("min", "opt", "max")
        ]
    return probes


def odd_sizes(signature: Signature) -> Sizes:
    example = signature.sizes_of(signature.example_shapes)
    odd: Sizes = {}
    for symbol, bounds in all_ranges(signature).items():
        odd[symbol] = _odd_size(bounds, signature.steps.get(symbol, Step()), {example[symbol], *odd.values()})
    return odd


def corner_probes(signature: Signature) -> list[Probe]:
    """Mixes of min and max, and sizes 1 and 2, at which broadcasting and squeezing change their meaning."""
    ranges = all_ranges(signature)
    low, high = signature.sizes_at("min"), signature.sizes_at("max")
    example = signature.sizes_of(signature.example_shapes)
    if len(ranges) <= _ALL_CORNERS_UP_TO:
        ends = itertools.product(*zip(low.values(), high.values(), strict=True))
        corners = [dict(zip(ranges, sizes, strict=True)) for sizes in ends]
    else:
        corners = [a | {symbol: b[symbol]} for symbol in ranges for a, b in ((low, high), (high, low))]
    corners += [
        example | {symbol: size}
        for symbol, bounds in ranges.items()
        for size in (1, 2)
        if size in bounds and size in signature.steps.get(symbol, Step())
    ]
    return [Probe("corner", sizes) for sizes in corners] if ranges else []


def sweep_probes(signature: Signature) -> Iterator[Probe]:
    """More sizes, the most telling first: the example's neighbours, then small ones and random ones in turn."""
    ranges = all_ranges(signature)
    example = signature.sizes_of(signature.example_shapes)
    rng = np.random.default_rng(0)

    def probe(sizes: Sizes) -> Probe:
        steps = {symbol: signature.steps.get(symbol, Step()) for symbol in sizes}
        return Probe("sweep", example | {s: steps[s].nearest(size, ranges[s]) for s, size in sizes.items()})

    for symbol in ranges:
        yield probe({symbol: example[symbol] + (1 if example[symbol] < ranges[symbol].max else -1)})
    for number in range(_SWEEP_SIZES if ranges else 0):
        yield from (probe({symbol: bounds.min + number}) for symbol, bounds in ranges.items())
        yield probe({symbol: _log_uniform(bounds, rng.random()) for symbol, bounds in ranges.items()})


def _log_uniform(bounds: Range, fraction: float) -> int:
    low, high = math.log1p(bounds.min), math.log1p(bounds.max)
    return round(math.expm1(low + fraction * (high - low)))


def _odd_size(bounds: Range, step: Step, avoid: set[int]) -> int:
    """An awkward size strictly inside the range if it has one. The geometric middle keeps it cheap to run."""
    middle = _log_uniform(bounds, 0.5)
    near = {step.nearest(middle + distance * step.step, bounds) for distance in range(-8, 9)}
    plain = {bounds.min, bounds.opt, bounds.max, *avoid}
    return min(sorted(near), key=lambda size: (size in plain, size // step.step % 2 == 0, abs(size - middle)))
