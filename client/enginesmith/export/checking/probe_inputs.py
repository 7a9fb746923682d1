"""Probe inputs: the user's frames, cut or repeated to other sizes, so that their values stay valid."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from enginesmith.export.ranges.axes import Sizes
from enginesmith_shared.formats.npz import Array, Arrays
from enginesmith_shared.formats.samples import Sample
from enginesmith_shared.formats.signature import Signature

_NOISE_SCALE = 1000


def input_bytes(signature: Signature, sizes: Sizes) -> int:
    shapes = signature.shapes_for(sizes)
    return sum(math.prod(shapes[spec.name]) * np.dtype(spec.dtype).itemsize for spec in signature.inputs)


def derive(frames: Sequence[Sample], signature: Signature, sizes: Sizes) -> Arrays:
    """Inputs of `sizes`, from the frame that supplies most of their values."""
    shapes = signature.shapes_for(sizes)

    def supplied(frame: Sample) -> int:
        return sum(math.prod(map(min, shape, frame.shapes[name])) for name, shape in shapes.items())

    frame = max(frames, key=supplied)
    rng = np.random.default_rng([0, *sizes.values()])
    return {name: _resized(frame.inputs[name], shape, rng) for name, shape in shapes.items()}


def refit_indices(inputs: Arrays, frames: Sequence[Sample], signature: Signature, sizes: Sizes) -> Arrays | None:
    """Where integers may be indices into a free axis, or lengths along it, bring them within its new size."""
    refitted = dict(inputs)
    for name, array in inputs.items():
        if array.dtype.kind != "i" or not array.size:
            continue
        for symbol, size in sizes.items():
            room = min(signature.sizes_of(f.shapes)[symbol] - int(f.inputs[name].max(initial=0)) for f in frames)
            limit = size if room == 0 else size - 1
            if room >= 0 and 0 <= limit < refitted[name].max():
                refitted[name] = np.asarray(np.minimum(refitted[name], limit))
    return refitted if any(refitted[name] is not array for name, array in inputs.items()) else None


def large_noise(inputs: Arrays) -> Arrays:
    """Large noise in place of the floats. It tells apart two branches that agree on mild values, such as a clamp."""
    rng = np.random.default_rng(0)
    return {
        name: np.asarray(rng.standard_normal(array.shape) * _NOISE_SCALE, array.dtype) if _is_float(array) else array
        for name, array in inputs.items()
    }


def _is_float(array: Array) -> bool:
    return array.dtype.kind == "f"


def _resized(array: Array, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    if array.shape == shape:
        return array
    if not array.size:
        return rng.random(shape).astype(array.dtype) if _is_float(array) else np.zeros(shape, array.dtype)
    kept = tuple(slice(size) for size in map(min, shape, array.shape))
    padding = [(0, max(size - had, 0)) for size, had in zip(shape, array.shape, strict=True)]
    resized = np.array(np.pad(array[kept], padding, "wrap") if math.prod(shape) else np.zeros(shape, array.dtype))
    if resized.size > array[kept].size and _is_float(array) and not np.array_equal(array, np.round(array)):
        resized = _varied(resized, rng)
        resized[kept] = array[kept]
    return np.ascontiguousarray(resized)


def _varied(array: Array, rng: np.random.Generator) -> Array:
    """Perturb repeated floats a little.

    Exact copies would hide mixed-up rows, and tie in a sort. Signs, zeros and the span of values are kept.
    """
    factor = (1 - rng.random(array.shape, np.float32) / 10).astype(array.dtype)
    low, high = array.min(), array.max()
    varied = array * factor
    with np.errstate(over="ignore"):
        varied = np.where((varied < low) | (varied > high), array / factor, varied)
    return np.where((varied < low) | (varied > high), array, varied)
