"""`--bands` and `--profile`: giving the engine several profiles, each tuned for a part of the range."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence

from enginesmith.export.ranges.axes import AxisNames, Sizes, sizes_in, step_of
from enginesmith.export.ranges.grammar import parse_range
from enginesmith.export.ranges.relations import tightened
from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.ranges import Range, Step
from enginesmith_shared.formats.samples import Sample
from enginesmith_shared.formats.signature import Signature, describe_sizes

GRAMMAR = "<symbol or input:dim>=<min>[..<opt>]..<max>,<min>[..<opt>]..<max>,..."
MAX_PROFILES = 32


def with_bands(names: AxisNames, flags: Sequence[str]) -> Signature:
    """The signature with a profile for each combination of bands."""
    signature = names.signature
    if not flags:
        return signature
    bands = {
        symbol: list(dict.fromkeys(each[symbol] for each in signature.profiles)) for symbol in signature.profiles[0]
    }
    split = set()
    for flag in flags:
        source = f"--bands {flag!r}"
        axis, equals, ranges = flag.rpartition("=")
        if not equals:
            raise InputError(f"{source} is malformed", f"write {GRAMMAR}, such as N=1..64..128,129..512..1024")
        symbol = _symbol_of(axis, names, source)
        if symbol in split:
            raise InputError(f"{source}: {names.label([symbol])} is split twice", "list all its bands in one flag")
        split.add(symbol)
        parts = [parse_range(text, source) for text in ranges.split(",")]
        bands[symbol] = _covering(parts, bands[symbol], step_of(signature, symbol), source)
    if (count := math.prod(map(len, bands.values()))) > MAX_PROFILES:
        raise InputError(f"the bands combine into {count} profiles", f"use at most {MAX_PROFILES}; each takes a build")
    profiles = tuple(dict(zip(bands, ranges, strict=True)) for ranges in itertools.product(*bands.values()))
    return tightened(signature.model_copy(update={"profiles": profiles}))


def with_profiles(names: AxisNames, flags: Sequence[str], frames: Sequence[Sample]) -> Signature:
    """The signature with one profile for each flag, in which an axis that is not named keeps its whole range."""
    signature = names.signature
    if not flags:
        return signature
    if len(flags) > MAX_PROFILES:
        raise InputError(f"there are {len(flags)} profiles", f"use at most {MAX_PROFILES}; each takes a build")
    whole = {symbol: signature.range_of(symbol) for symbol in signature.profiles[0]}
    pins = {symbol: bounds.opt for symbol, bounds in signature.profiles[0].items()}
    profiles = []
    for flag in flags:
        source, given = f"--profile {flag!r}", {}
        for part in flag.split(","):
            axis, equals, text = part.rpartition("=")
            if not equals:
                raise InputError(f"{source} is malformed", "give axes their ranges, such as S=1..128..512,P=0")
            symbol = _symbol_of(axis, names, source)
            if symbol in given:
                raise InputError(f"{source} names {names.label([symbol])} twice", "keep one")
            given[symbol] = part_range = parse_range(text if ".." in text else f"{text}..{text}", source)
            if part_range.min not in (bounds := whole[symbol]) or part_range.max not in bounds:
                raise InputError(
                    f"{source}: {part_range} is not inside {bounds.min}..{bounds.max}, the range of @{symbol}",
                    "narrow it, or widen that --dynamic-dim",
                )
        ranges = {symbol: Range(min=bounds.min, max=bounds.max) for symbol, bounds in whole.items()} | given
        profiles.append({symbol: _pinned(bounds, pins[symbol]) for symbol, bounds in ranges.items()})
    signature = tightened(signature.model_copy(update={"profiles": tuple(profiles)}))
    for frame in frames:
        if not has_profile(signature, sizes := sizes_in(signature, frame.shapes)):
            raise InputError(
                f"no --profile takes the {frame.label}, which has {describe_sizes(sizes)}",
                "give it the sizes of one profile, or add a profile",
            )
    return signature


def has_profile(signature: Signature, sizes: Sizes) -> bool:
    every = signature.following(sizes).items()
    return any(all(size in profile[symbol] for symbol, size in every) for profile in signature.profiles)


def _pinned(band: Range, pin: int | None) -> Range:
    """A size that is pinned for the whole range tunes the bands that it falls in."""
    return band.model_copy(update={"opt": pin}) if band.opt is None and pin is not None and pin in band else band


def _symbol_of(text: str, names: AxisNames, source: str) -> str:
    symbols = list(names.signature.profiles[0])
    ranks = {spec.name: len(spec.shape) for spec in names.signature.inputs}
    wanted = re.sub(r"\s*([-:+*])\s*", r"\1", text.strip()).removeprefix("@")
    for symbol in symbols:
        spellings = {
            f"{input}:{number}"
            for index, name, dim in names.places(symbol)
            for input, number in itertools.product((index, name), (dim, dim - ranks[name]))
        }
        if wanted == symbol or wanted in spellings:
            return symbol
    known = ", ".join(f"{names.flag(symbol)} (@{symbol})" for symbol in symbols) or "none"
    raise InputError(
        f"{source}: {wanted!r} is not a free axis", f"free it with --dynamic-dim; the free axes are {known}"
    )


def _covering(bands: list[Range], whole: Sequence[Range], step: Step, source: str) -> list[Range]:
    """Check that `bands` cover the sizes of `whole` that are on its step."""
    low, high = whole[0].min, whole[-1].max
    if (bands[0].min, step.nearest(bands[-1].max, bands[-1])) != (low, high):
        raise InputError(
            f"{source}: the bands run from {bands[0].min} to {bands[-1].max}, and the axis's range is {low}..{high}",
            "list bands from low to high that together cover the range",
        )
    for before, after in itertools.pairwise(bands):
        between = Range(min=before.max + 1, max=after.min - 1) if after.min > before.max + 1 else None
        has_gap = between is not None and step.nearest(between.min, between) in step
        if has_gap or after.min < before.max or after.max == before.max:
            raise InputError(
                f"{source}: the bands {before} and {after} {'leave a gap' if after.min > before.max else 'overlap'}",
                f"start the second at {before.max + 1}",
            )
    return [_pinned(band, whole[0].opt) for band in bands]
