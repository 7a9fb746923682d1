"""Probes of values: the example with its masks, its floats or its stated inputs changed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from enginesmith_shared.formats.npz import Array
from enginesmith_shared.formats.samples import MASKED, Sample, value_samples
from enginesmith_shared.formats.signature import Signature

_SCALES = {"zeros": 0, "small values": 2**-10, "large values": 2**5}
_HIDING = -1e4
"""A float mask is added to scores, and hides with this value or a lower one."""

Mask = tuple[Array, Array]
"""The value that a mask mostly has, and its other value."""


@dataclass(frozen=True)
class ValueProbe:
    sample: Sample
    is_stored: bool
    """Whether it is an input that the model is likely to meet, and so one that every precision must get right."""


def value_probes(frames: Sequence[Sample], signature: Signature) -> Iterator[ValueProbe]:
    example = frames[0]
    yield from (ValueProbe(sample, is_stored=True) for sample in value_samples(example, signature))
    free = {
        spec.name: np.concatenate([frame.inputs[spec.name].ravel() for frame in frames])
        for spec in signature.inputs
        if not (spec.value_bounds or spec.values) and example.inputs[spec.name].size
    }

    def changed(label: str, names: Sequence[str], change: Callable[[str, Array], Array]) -> Sample:
        edited = {name: np.asarray(change(name, example.inputs[name]), example.inputs[name].dtype) for name in names}
        return Sample(label, example.inputs | edited, probe=True)

    masks = {
        name: mask for name, values in free.items() if example.inputs[name].ndim and (mask := _as_mask(name, values))
    }
    if masks:
        yield ValueProbe(changed(MASKED, list(masks), lambda name, each: _padded(each, masks[name])), is_stored=True)
        hidden = changed("all masked", list(masks), lambda name, each: np.full_like(each, masks[name][1]))
        yield ValueProbe(hidden, is_stored=False)
    # Whole numbers in a float are indices or counts, which scaling would make invalid.
    floats = [name for name, values in free.items() if name not in masks and not is_whole(values)]
    for label, scale in _SCALES.items() if floats else ():
        with np.errstate(over="ignore", invalid="ignore"):
            sample = changed(label, floats, lambda _, each: each * scale + 0.0)  # noqa: B023
        yield ValueProbe(sample, is_stored=False)


def is_whole(array: Array) -> bool:
    return array.dtype.kind != "f" or np.array_equal(array, np.round(array))


def _as_mask(name: str, values: Array) -> Mask | None:
    zeros = np.count_nonzero(values == 0)
    zero, other = np.zeros((), values.dtype), np.ones((), values.dtype)
    is_named = "mask" in name.lower()
    if values.dtype.kind == "f" and (values.min() <= _HIDING or (is_named and zeros == values.size)):
        hiding = values.min() or np.finfo(values.dtype).min
        return (zero, np.array(hiding)) if np.all((values == 0) | (values <= _HIDING)) else None
    if np.any((values != 0) & (values != 1)) or not (values.dtype.kind == "b" or is_named or zeros < values.size):
        return None
    return (zero, other) if zeros * 2 > values.size else (other, zero)


def _padded(array: Array, mask: Mask) -> Array:
    """Padding on the left of the first item, which hides whole rows under a causal mask, and over all of the last."""
    padded = array.copy()
    first = padded[0] if array.ndim > 1 else padded
    first[..., : array.shape[-1] // 2] = mask[1]
    if array.ndim > 1 and len(array) > 1:
        padded[-1] = mask[1]
    return padded
