"""The free axes as the user named them: the signature they give, and how messages speak of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from enginesmith.export.ranges.grammar import FreeAxes
from enginesmith_shared.formats.ranges import Range
from enginesmith_shared.formats.samples import Sample
from enginesmith_shared.formats.signature import InputSpec, Signature, axis_label

Sizes = dict[str, int]
"""A size for each symbol."""

STATIC_WAY_OUT = "or leave out --dynamic-dim for that axis, and build statically at the size you deploy"


def draft_signature(axes: FreeAxes, example: Sample) -> Signature:
    """The inputs and ranges, in the source model's types. The outputs are known only after the export."""
    inputs = tuple(
        InputSpec(name=name, dtype=array.dtype.name, shape=axes.shapes[name], example_shape=array.shape)
        for name, array in example.inputs.items()
    )
    return Signature(inputs=inputs, outputs=(), profiles=(axes.ranges,))


def all_ranges(signature: Signature) -> dict[str, Range]:
    """Each symbol's bounds over all profiles, with its tuned size."""
    return {symbol: signature.range_of(symbol) for symbol in signature.profiles[0]}


@dataclass(frozen=True)
class AxisNames:
    signature: Signature
    positions: Sequence[str]
    """The name at each position that a flag can give. Unlike the signature, it counts non-tensor arguments."""

    def places(self, symbol: str) -> list[tuple[int, str, int]]:
        return [
            (self.positions.index(spec.name), spec.name, dim)
            for spec in self.signature.inputs
            for dim, axis in enumerate(spec.shape)
            if axis == symbol
        ]

    def flag(self, symbol: str) -> str:
        """The first axis with this symbol, as `input:dim`."""
        index, _, dim = self.places(symbol)[0]
        return f"{index}:{dim}"

    def in_python(self, symbol: str) -> str:
        _, name, dim = self.places(symbol)[0]
        return f"{name}.shape[{dim}]"

    def label(self, symbols: Iterable[str]) -> str:
        labels = []
        for symbol in symbols:
            first, *tied = self.places(symbol)
            others = ", ".join(f"{index}:{dim}" for index, _, dim in tied)
            labels.append(axis_label(*first) + (f" (tied to {others})" if tied else ""))
        return " and ".join(labels)

    def at(self, sizes: Mapping[str, int], symbols: Sequence[str]) -> str:
        """The sizes of `symbols`, then those of the other free axes."""
        text = ("size " if len(symbols) == 1 else "sizes ") + " and ".join(str(sizes[symbol]) for symbol in symbols)
        others = ", ".join(f"{self.flag(symbol)} at {size}" for symbol, size in sizes.items() if symbol not in symbols)
        return f"{text} (with {others})" if others else text
