"""How many rows each strided layer gets, as a function of the number of voxels that the model is given."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from enginesmith_shared.formats.npz import Array
from enginesmith_shared.graph.writer import Tensor
from enginesmith_shared.sparse.geometry import Grid, Window, strides_of

DEFAULT_HEADROOM = 1.25
MARGIN, SPARE_ROWS = 1.25, 32
"""What a dynamic build adds to the counts that it was calibrated on."""
_SCALE = 1024
_NEGLIGIBLE = 1.03

Chain = tuple[tuple[Window, Grid], ...]
"""The strided layers that lead from a list of voxels to a later one, each with its output grid."""
SizeAndCount = tuple[int, int]


@dataclass(frozen=True)
class Capacity:
    """The lowest of some lines, `voxels * slope // 1024 + intercept`."""

    lines: tuple[SizeAndCount, ...]

    def at(self, voxels: int) -> int:
        return min(voxels * slope // _SCALE + intercept for slope, intercept in self.lines)

    def write(self, voxels: Tensor) -> Tensor:
        """The same sum in the graph. It reads only a size, so TensorRT knows the result before it runs."""
        first, *others = (voxels * slope // _SCALE + intercept for slope, intercept in self.lines)
        for other in others:
            first = first.op("Min", other)
        return first


def worst_case(chain: Chain) -> Capacity:
    """The capacity that no frame can exceed.

    No frame exceeds this. One voxel's reach does not compound: it stays 8 cells for any run of halvings.
    """
    reach = 1
    for axes in zip(*(window.axes() for window, _ in chain), strict=True):
        cells = span = 1
        for axis in axes:
            span = axis.spread(span)
            cells = min(cells * axis.fan_out, span)
        reach *= cells
    return Capacity(((reach * _SCALE, 1), (0, chain[-1][1].cells)))


class Calibration:
    """The counts that one list of voxels leads to, over the samples and over thinned copies of them."""

    def __init__(self, frames: Sequence[Array], *, thin: bool) -> None:
        self._frames = [each for frame in frames for each in (_thinned(frame) if thin else [frame])]
        self._reached: dict[Chain, list[Array]] = {(): self._frames}

    def largest(self, chain: Chain) -> int:
        return max(map(len, self._after(chain)))

    def fixed(self, chain: Chain, headroom: float) -> Capacity:
        return Capacity(((0, max(1, math.ceil(self.largest(chain) * headroom))), *worst_case(chain).lines))

    def concave(self, chain: Chain) -> Capacity:
        """Fit a concave bound to the counts.

        A strided layer grows a thin frame far more than a full one, so no single ratio holds for both.
        """
        hull = _upper_hull([(0, 0), *zip(map(len, self._frames), map(len, self._after(chain)), strict=True)])
        lines = []
        for (left, low), (right, high) in itertools.pairwise(hull):
            slope = max(0.0, (high - low) / (right - left))
            lines.append((math.ceil(MARGIN * slope * _SCALE), math.ceil(MARGIN * (low - slope * left)) + SPARE_ROWS))
            if not slope:
                break
        return Capacity((*_fewest(lines, [voxels for voxels, _ in hull]), *worst_case(chain).lines))

    def _after(self, chain: Chain) -> list[Array]:
        if chain not in self._reached:
            self._reached[chain] = [reached_cells(coords, *chain[-1]) for coords in self._after(chain[:-1])]
        return self._reached[chain]


def reached_cells(coords: Array, window: Window, grid: Grid) -> Array:
    """The coordinates that a strided layer gives, in key order. A kernel is a box, so it is applied axis by axis."""
    cells = coords.astype(np.int64)
    for column, (axis, size) in enumerate(zip(window.axes(), grid.shape, strict=True), start=1):
        shifts = np.arange(axis.kernel)[:, None] * axis.dilation - axis.padding
        if axis.transposed:
            moved = cells[:, column] * axis.stride + shifts
            remainder = np.zeros_like(moved)
        else:
            moved, remainder = np.divmod(cells[:, column] - shifts, axis.stride)
        applies = (remainder == 0) & (moved >= 0) & (moved < size)
        cells = cells[applies.nonzero()[1]]
        cells[:, column] = moved[applies]
    _, first = np.unique(cells @ strides_of(grid.extents), return_index=True)
    return cells[first].astype(np.int32)


def _thinned(coords: Array) -> Iterator[Array]:
    coords = np.random.default_rng(len(coords)).permutation(coords)
    yield coords
    while len(coords) > SPARE_ROWS:
        coords = coords[: len(coords) // 2]
        yield coords


def _fewest(lines: Sequence[SizeAndCount], sizes: Sequence[int]) -> list[SizeAndCount]:
    """Drop the lines that barely lower the bound.

    Each line costs nodes in the graph, and leaving one out can only raise the bound.
    """
    full, kept = Capacity(tuple(lines)), list(lines)
    for line in lines[:-1]:
        others = [other for other in kept if other is not line]
        if all(Capacity(tuple(others)).at(size) <= _NEGLIGIBLE * full.at(size) + SPARE_ROWS for size in sizes):
            kept = others
    return kept


def _upper_hull(points: Sequence[SizeAndCount]) -> list[SizeAndCount]:
    hull: list[SizeAndCount] = []
    for x, y in dict(sorted(points)).items():
        while len(hull) > 1:
            (x0, y0), (x1, y1) = hull[-2:]
            if (y1 - y0) * (x - x0) > (y - y0) * (x1 - x0):
                break
            hull.pop()
        hull.append((x, y))
    return hull
