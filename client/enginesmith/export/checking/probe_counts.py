"""Integer inputs that count rows of another: offsets, running totals, lengths that add up, and placeholder ids."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from enginesmith.export.ranges.axes import Sizes, sizes_in
from enginesmith_shared.formats.npz import Array, Arrays
from enginesmith_shared.formats.samples import Sample
from enginesmith_shared.formats.signature import InputSpec, Signature

_LAST_GROUP_AT_MOST = 4
"""How many times the largest other group the rows after the last offset may be."""
_IDS_TRIED, _SCALING_AXES = 2, 2


def regrouped(spec: InputSpec, frames: Sequence[Sample], signature: Signature, sizes: Sizes) -> Array | None:
    """For a vector that divides a free axis into groups in every frame, one that does so at `sizes`."""
    if len(spec.shape) != 1 or np.dtype(spec.dtype).kind not in "iu" or spec.values:
        return None
    sizes = signature.following(sizes)
    (length,) = signature.shapes_for(sizes)[spec.name]
    vectors = [frame.inputs[spec.name].astype(np.int64) for frame in frames]
    is_named = "offset" in spec.name.lower()
    for symbol, layout in itertools.product(sizes, ("bounds", "ends", "lengths", "starts")):
        totals = [signature.sizes_of(frame.shapes)[symbol] for frame in frames]
        groups = [_groups(layout, *each, is_named) for each in zip(vectors, totals, strict=True)]
        if symbol == spec.shape[0] or any(each is None for each in groups):
            continue
        bounds = _bounds(
            max((each for each in groups if each is not None), key=len), length - (layout == "bounds"), sizes[symbol]
        )
        layouts = {"bounds": bounds, "ends": bounds[1:], "lengths": np.diff(bounds), "starts": bounds[:-1]}
        return layouts[layout][:length].astype(spec.dtype)
    return None


def _groups(layout: str, vector: Array, total: int, is_named: bool) -> Array | None:
    """The groups' lengths, if the vector has that layout.

    Unless it is named as offsets are, its groups must look real: sorted labels, for one, repeat too often.
    """
    if not vector.size or (layout == "bounds" and vector.size < 2):
        return None
    edges = vector.cumsum() if layout == "lengths" else vector
    edges = np.append(edges, total) if layout == "starts" else edges if layout == "bounds" else np.append(0, edges)
    lengths = np.diff(edges)
    if edges[0] != 0 or edges[-1] != total or lengths.min() < 0:
        return None
    is_even = layout != "starts" or lengths[-1] <= _LAST_GROUP_AT_MOST * lengths[:-1].max(initial=0)
    return lengths if is_named or (is_even and 2 * np.count_nonzero(lengths) >= len(lengths)) else None


def _bounds(lengths: Array, count: int, total: int) -> Array:
    """The edges of `count` groups of `total` rows, in the proportions of `lengths`. None is empty unless it must be."""
    least = int(lengths.min() > 0 and total >= count)
    shares = np.concatenate([[0], np.resize(lengths, count).cumsum()])
    bounds: Array = shares * (total - least * count) // max(shares[-1], 1) + least * np.arange(count + 1)
    bounds[-1] = total if count else 0
    return bounds


@dataclass(frozen=True)
class Placeholder:
    """An id that stands for rows of another input, as an image's tokens do in a prompt, so its count is not free."""

    input: str
    id: int
    filler: int
    count: int
    """In the example."""

    def variants(self, inputs: Arrays, signature: Signature, sizes: Sizes) -> Iterator[Arrays | None]:
        """`inputs` with the example's count, then with that scaled by other axes. None where it cannot be held."""
        example = sizes_in(signature)
        moved = [symbol for symbol, size in sizes.items() if size != example[symbol] and example[symbol]]
        groups = (each for number in range(_SCALING_AXES + 1) for each in itertools.combinations(moved, number))
        ratios = ((math.prod(sizes[s] for s in each), math.prod(example[s] for s in each)) for each in groups)
        for count in dict.fromkeys(self.count * new // old for new, old in ratios if self.count * new % old == 0):
            ids = inputs[self.input]
            yield inputs | {self.input: self._with_count(ids, count)} if count <= ids.size else None

    def _with_count(self, ids: Array, count: int) -> Array:
        """Shared evenly between the items of a batch, each with one run of them in its middle."""
        rows = np.where(ids == self.id, self.filler, ids).astype(ids.dtype).reshape(-1, ids.shape[-1])
        for number, row in enumerate(rows):
            share = (count + number) // len(rows)
            start = (len(row) - share) // 2
            row[start : start + share] = self.id
        return rows.reshape(ids.shape)


def find_placeholder(example: Arrays, runs: Callable[[Arrays], bool]) -> Placeholder | None:
    """A frequent id of which the model refuses to take one more, though it takes another id in the same place."""
    for name, ids in example.items():
        values, counts = np.unique(ids, return_counts=True) if ids.dtype.kind in "iu" and ids.ndim else ((), ())
        for index in np.argsort(-np.asarray(counts), kind="stable")[:_IDS_TRIED] if len(values) > 2 else ():
            others = np.delete(values, index)
            more, control = ids.copy(), ids.copy()
            place = np.flatnonzero(ids == others[0])[0]
            more.flat[place], control.flat[place] = values[index], others[-1]
            if not runs(example | {name: more}) and runs(example | {name: control}):
                return Placeholder(name, int(values[index]), int(others[0]), int(counts[index]))
    return None
