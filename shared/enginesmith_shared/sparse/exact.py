"""The exact layout, for ONNX Runtime, which allows sizes that depend on the data.

There are no padding rows, and a map is the list of the pairs of rows that each tap joins, so no work is spent on
absent neighbours. Results, row order and the counts that are checked equal those of `padded`.
"""

from __future__ import annotations

from dataclasses import dataclass

from enginesmith_shared.graph.writer import INT32, INT64, Tensor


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


def opaque_zero(coords: Tensor) -> Tensor:
    """A zero for sizes, so that megabytes of zeros are neither stored in the engine nor copied on each run."""
    return coords.slice(0, 0).reshape(-1).reduce("ReduceSum", 0, keep=True).cast(INT64)


def non_zero(flags: Tensor) -> Tensor:
    return flags.op("NonZero", dtype=INT64).reshape(-1)


def find_hits(flags: Tensor, rows: Tensor, taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """For [taps * rows] flags: where they are set, the row of each such place, and how many each tap has."""
    hits = non_zero(flags)
    sizes = flags.cast(INT32).reshape(taps, -1).reduce("ReduceSum", 1).cast(INT64)
    return hits, hits.cast(INT32).op("Mod", rows.op("Max", rows.like([1])).cast(INT32)), sizes


def by_tap(sources: Tensor, targets: Tensor, sizes: Tensor, taps: int) -> list[Pairs]:
    parts = (
        sizes.writer.node("Split", [rows.cast(INT64), sizes], [INT64] * taps, {"axis": 0})
        for rows in (sources, targets)
    )
    return [Pairs(*pair) for pair in zip(*parts, strict=True)]
