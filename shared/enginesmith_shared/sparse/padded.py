"""The sparse operators with every size fixed by the input's size. This is the graph that TensorRT gets.

Rows are padded to a capacity. Real rows come first, and a padding row has batch index -1. A map is int32
[output rows, taps] and holds the id of the input row under each tap. No real row's map names a padding row, so it
does not matter what the features of a padding row hold.
"""

from __future__ import annotations

import math

import numpy as np

from enginesmith_shared.graph.writer import INT32, INT64, Tensor
from enginesmith_shared.sparse.geometry import Axis, Grid, Window, strides_of
from enginesmith_shared.sparse.lookup import (
    Bordered,
    Table,
    decode,
    encode,
    inspect_voxels,
    key_type,
    outer_sum,
    prefix_sum,
    propose,
)


def voxels(coords: Tensor, batch: Tensor, count: Tensor, *, grid: Grid) -> list[Tensor]:
    """Admit the first `count` coordinates. Gives them, the number outside the grid and the number of repeats.

    Rows outside the grid become padding, so that nothing faults before the two numbers are read.
    """
    real = coords.length().arange() < count.cast(INT32)
    inside, outside, repeats = inspect_voxels(coords, batch, grid, real, None)
    return [coords.where(inside.unsqueeze(1), _padding_row(grid)), outside, repeats]


def neighbours(coords: Tensor, *, grid: Grid, window: Window) -> list[Tensor]:
    """The map of a submanifold layer."""
    space = Bordered(grid, window)
    keys = space.keys(coords).where(_is_real(coords), space.spare)
    wanted = (keys.unsqueeze(1) + space.steps).reshape(-1)
    return [Table(keys, space.size).find(wanted).reshape(-1, window.taps)]


def resample(coords: Tensor, capacity: Tensor, *, grid: Grid, window: Window, ordered: bool) -> list[Tensor]:
    """The coordinates in `grid` that a strided layer gives, its map, and their number, which may exceed `capacity`.

    Each voxel proposes the cells it reaches, and the proposal that a table keeps for a cell becomes its row.
    """
    limit = capacity.cast(INT32)
    taps = [_taps_to_try(coords.column(index + 1), axis) for index, axis in enumerate(window.axes())]
    proposed = propose(coords, taps, window, grid)
    shape = proposed.op("Shape", dtype=INT64)
    keys = proposed.reshape(-1)
    valid = keys > -1
    table = Table(keys.where(valid, grid.cells), grid.cells + 1)
    kept = valid & table.owners.equals(table.ids)
    rows = prefix_sum(kept.cast(INT32)).pick(table.owners - 1)
    rows = rows.where(valid & (rows < limit), limit)  # one spare row takes the rest

    tap = outer_sum([each * stride for each, stride in zip(taps, strides_of(window.kernel), strict=True)])
    tap = tap.op("Expand", shape).reshape(-1).where(rows < limit, 0)
    source = coords.length().arange(1).op("Expand", shape).reshape(-1)
    links = _scattered(capacity * window.taps, rows * window.taps + tap, source).reshape(-1, window.taps)
    cells = _scattered(capacity, rows, keys, fill=-1)
    if ordered:
        order = _first_touch_order(links, coords.length(), window.taps)
        links, cells = links.rows(order), cells.pick(order)
    return [decode(cells, grid).where((cells > -1).unsqueeze(1), _padding_row(grid)), links, kept.count()]


def invert(links: Tensor, coords: Tensor) -> list[Tensor]:
    """The map that leads back from a strided layer's output to its input, which had `coords`."""
    ids = links.length().arange(1).unsqueeze(1).op("Expand", links.op("Shape", dtype=INT64))
    return [_scattered(coords.length() + 1, links, ids, links.length(1)).slice(1)]


def conv(features: Tensor, links: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """`weight` is [taps * input channels, output channels]."""
    return [_by_id(features, links).op("Flatten", axis=1).op("MatMul", weight) + bias]


def max_pool(features: Tensor, links: Tensor) -> list[Tensor]:
    """As in spconv, the maximum starts from zero."""
    return [_by_id(features, links).reduce("ReduceMax", 1).op("Relu")]


def dense(features: Tensor, coords: Tensor, batch: Tensor, *, grid: Grid, channels_first: bool) -> list[Tensor]:
    cells = batch * math.prod(grid.shape)
    keys = encode(coords, grid.extents, key_type(grid.cells))
    keys = keys.where(_is_real(coords), cells.cast(keys.dtype))
    ids = _scattered(cells, keys, coords.length().arange(1))
    result = _by_id(features, ids.reshape(-1, *grid.shape))
    rank = len(grid.extents)
    return [result.op("Transpose", perm=[0, rank, *range(1, rank)]) if channels_first else result]


def _scattered(length: Tensor, indices: Tensor, updates: Tensor, *width: Tensor, fill: int = 0) -> Tensor:
    """`length` rows of `fill` with the updates put in, except those whose index is `length`.

    They are cut from a longer table: TensorRT refuses more indices than rows, and would store a table of a fixed
    length among the weights.
    """
    shape = (length + 1 + indices.length()).concat(*width)
    return indices.writer.full(shape, fill, updates.dtype).put(indices, updates).slice(0, length)


def _padding_row(grid: Grid) -> list[int]:
    return [-1] + [0] * len(grid.shape)


def _is_real(coords: Tensor) -> Tensor:
    return coords.column(0) > -1


def _by_id(features: Tensor, ids: Tensor) -> Tensor:
    """The rows with these ids, and zeros for id 0."""
    return features.op("Pad", features.writer.constant([1, 0, 0, 0])).rows(ids)


def _taps_to_try(position: Tensor, axis: Axis) -> Tensor:
    """Only every `period`-th tap can apply to a voxel, which for a kernel of 3 and a stride of 2 leaves 8 of 27."""
    later = position.like(np.arange(axis.fan_out)[:, None] * axis.period)
    if axis.transposed or axis.stride == 1:
        return later
    _, remainder = (position + axis.padding).divmod(axis.stride)
    return position.like(axis.first_taps()).pick(remainder) + later


def _first_touch_order(links: Tensor, sources: Tensor, taps: int) -> Tensor:
    """The permutation into spconv's order on a CPU: by the first tap that reaches a row, then by that tap's voxel.

    Without it the order depends on which proposal wins, and on a GPU that varies from run to run.
    """
    writer, count = links.writer, sources.cast(INT32)
    nowhere = count * taps
    first = (links + count * np.arange(taps) - 1).where(links > 0, nowhere).reduce("ReduceMin", 1)
    touched = writer.full(sources * taps + 1).put(first, writer.full(links.length(), 1))
    places = links.length().arange()
    return places.put(prefix_sum(touched).pick(first).where(first < nowhere, places), places)
