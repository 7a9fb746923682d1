"""The sparse operators for ONNX Runtime, which allows sizes that depend on the data.

There are no padding rows, and a map is the list of the pairs of rows that each tap joins, so no work is spent on
absent neighbours. Results, row order and the counts that are checked equal those of `padded`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from enginesmith_shared.graph.writer import INT32, INT64, Tensor
from enginesmith_shared.sparse.geometry import Grid, Window
from enginesmith_shared.sparse.lookup import Bordered, Table, decode, encode, inspect_voxels, key_type, propose


@dataclass(frozen=True)
class Pairs:
    """The int64 rows that one tap reads and writes. No row is written twice, so threads cannot race on a sum."""

    sources: Tensor
    targets: Tensor

    def reversed(self) -> Pairs:
        return Pairs(self.targets, self.sources)


@dataclass(frozen=True)
class PairMap:
    taps: list[Pairs | None]
    """None for a tap that joins every row to itself."""
    rows: Tensor
    """The number of output rows."""


def voxels(coords: Tensor, batch: Tensor, count: Tensor, *, grid: Grid) -> list[Tensor]:
    inside, outside, repeats = inspect_voxels(coords, batch, grid, None, _opaque_zero(coords))
    return [coords.where(inside.unsqueeze(1), 0), outside, repeats]


def neighbours(coords: Tensor, *, grid: Grid, window: Window) -> list[PairMap]:
    """Being neighbours is mutual, so only the taps before the centre are looked up."""
    space, half = Bordered(grid, window), window.taps // 2
    keys = space.keys(coords)
    found = Table(keys, space.size, _opaque_zero(coords)).find((keys + space.steps[:half, None]).reshape(-1))
    hits, targets, sizes = _hits(found > 0, coords.length(), half)
    before = _by_tap(found.pick(hits) - 1, targets, sizes, half)
    return [PairMap([*before, None, *(pairs.reversed() for pairs in reversed(before))], coords.length())]


def resample(coords: Tensor, capacity: Tensor, *, grid: Grid, window: Window, ordered: bool) -> list[Tensor | PairMap]:
    """Rows beyond `capacity` are computed too: it is the check on their number that refuses the frame."""
    taps = [coords.like(np.arange(size)[:, None]) for size in window.kernel]
    proposed = propose(coords, taps, window, grid).reshape(-1)
    hits, sources, sizes = _hits(proposed > -1, coords.length(), window.taps)
    keys = proposed.pick(hits)
    table = Table(keys, grid.cells, _opaque_zero(coords))
    owners = table.owners - 1
    first = table.ids.op("ScatterElements", owners, table.ids, axis=0, reduction="min").pick(owners)
    kept = first.equals(table.ids)
    targets = kept.cast(INT32).op("CumSum", coords.like(0), exclusive=1).pick(first - 1)
    cells = keys.pick(_non_zero(kept))
    links = PairMap([*_by_tap(sources, targets, sizes, window.taps)], cells.length())
    return [decode(cells, grid), links, cells.length()]


def invert(links: PairMap, coords: Tensor) -> list[PairMap]:
    return [PairMap([pairs and pairs.reversed() for pairs in links.taps], coords.length())]


def conv(features: Tensor, links: PairMap, weight: Tensor, bias: Tensor) -> list[Tensor]:
    taps = len(links.taps)
    weights = weight.writer.node("Split", [weight], [weight.dtype] * taps, {"axis": 0, "num_outputs": taps})
    if None in links.taps:
        total = features.op("Gemm", weights[links.taps.index(None)], bias)
    else:
        total = bias.op("Expand", links.rows.concat([1]))
    for pairs, tap_weight in zip(links.taps, weights, strict=True):
        if pairs:
            products = features.rows(pairs.sources).op("MatMul", tap_weight)
            total = total.op("ScatterND", pairs.targets.unsqueeze(1), products, reduction="add")
    return [total]


def max_pool(features: Tensor, links: PairMap) -> list[Tensor]:
    total = features.writer.full(links.rows.concat(features.length(1)), 0, features.dtype)
    for pairs in filter(None, links.taps):
        total = total.op("ScatterND", pairs.targets.unsqueeze(1), features.rows(pairs.sources), reduction="max")
    return [total]


def dense(features: Tensor, coords: Tensor, batch: Tensor, *, grid: Grid, channels_first: bool) -> list[Tensor]:
    writer, channels, volume = features.writer, features.length(1), math.prod(grid.shape)
    batch = batch + _opaque_zero(coords)
    if not channels_first:
        empty = writer.full(batch.concat(grid.shape, channels), 0, features.dtype)
        return [empty.op("ScatterND", coords.cast(INT64), features)]
    frame, cell = encode(coords, grid.extents, key_type(grid.cells)).cast(INT64).divmod(volume)
    places = (frame * channels * volume + cell) + (channels.arange().cast(INT64) * volume).unsqueeze(1)
    flat = writer.full(batch * channels * volume, 0, features.dtype)
    flat = flat.put(places.reshape(-1), features.op("Transpose").reshape(-1))
    return [flat.op("Reshape", batch.concat(channels, grid.shape))]


def _opaque_zero(coords: Tensor) -> Tensor:
    """A zero for sizes, so that megabytes of zeros are neither stored in the engine nor copied on each run."""
    return coords.slice(0, 0).reshape(-1).reduce("ReduceSum", 0, keep=True).cast(INT64)


def _non_zero(flags: Tensor) -> Tensor:
    return flags.op("NonZero", dtype=INT64).reshape(-1)


def _hits(flags: Tensor, rows: Tensor, taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """For [taps * rows] flags: where they are set, the row of each such place, and how many each tap has."""
    hits = _non_zero(flags)
    sizes = flags.cast(INT32).reshape(taps, -1).reduce("ReduceSum", 1).cast(INT64)
    return hits, hits.cast(INT32).op("Mod", rows.op("Max", rows.like([1])).cast(INT32)), sizes


def _by_tap(sources: Tensor, targets: Tensor, sizes: Tensor, taps: int) -> list[Pairs]:
    parts = (
        sizes.writer.node("Split", [rows.cast(INT64), sizes], [INT64] * taps, {"axis": 0})
        for rows in (sources, targets)
    )
    return [Pairs(*pair) for pair in zip(*parts, strict=True)]
