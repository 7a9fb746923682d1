"""`--bands`: splitting an axis's range so that the engine has one profile for each part."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence

from enginesmith.export.ranges.axes import AxisNames
from enginesmith.export.ranges.grammar import parse_range
from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.ranges import Range, Step
from enginesmith_shared.formats.signature import Signature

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
        bands[symbol] = _covering(parts, bands[symbol], source)
    if (count := math.prod(map(len, bands.values()))) > MAX_PROFILES:
        raise InputError(f"the bands combine into {count} profiles", f"use at most {MAX_PROFILES}; each takes a build")
    profiles = tuple(dict(zip(bands, ranges, strict=True)) for ranges in itertools.product(*bands.values()))
    return signature.model_copy(update={"profiles": profiles})


def with_step(signature: Signature, symbol: str, step: Step, label: str) -> Signature:
    """Record `step`, and move the edges between bands onto sizes that can run."""
    profiles = []
    for profile in signature.profiles:
        band = profile[symbol]
        low, high = step.nearest(band.min, band), step.nearest(band.max, band)
        if low not in step:
            raise InputError(f"{label}: no size in the band {band} can run", f"the model takes only {step}")
        if band.opt is not None and band.opt not in step:
            raise InputError(
                f"{label}: the tuned size {band.opt} cannot run; the model takes only {step}",
                f"tune for a size that can, such as {step.nearest(band.opt, band)}",
            )
        profiles.append(profile | {symbol: Range(min=low, opt=band.opt, max=high)})
    return signature.model_copy(update={"profiles": tuple(profiles), "steps": signature.steps | {symbol: step}})


def _symbol_of(text: str, names: AxisNames, source: str) -> str:
    symbols = list(names.signature.profiles[0])
    ranks = {spec.name: len(spec.shape) for spec in names.signature.inputs}
    wanted = re.sub(r"\s*:\s*", ":", text.strip()).removeprefix("@")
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


def _covering(bands: list[Range], whole: Sequence[Range], source: str) -> list[Range]:
    """Check that `bands` cover `whole`. A size pinned for the whole range tunes the band that it falls in."""
    low, high = whole[0].min, whole[-1].max
    if (bands[0].min, bands[-1].max) != (low, high):
        raise InputError(
            f"{source}: the bands run from {bands[0].min} to {bands[-1].max}, and the axis's range is {low}..{high}",
            "list bands from low to high that together cover the range",
        )
    for before, after in itertools.pairwise(bands):
        if after.min - before.max not in (0, 1) or after.max == before.max:
            raise InputError(
                f"{source}: the bands {before} and {after} {'leave a gap' if after.min > before.max else 'overlap'}",
                f"start the second at {before.max + 1}",
            )
    pin = whole[0].opt
    return [
        band.model_copy(update={"opt": pin}) if band.opt is None and pin is not None and pin in band else band
        for band in bands
    ]
