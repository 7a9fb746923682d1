"""Sample inputs: the example, further frames, and the probes that cover the range."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.npz import RESERVED, Array, Arrays, group, grouped, read_index, read_npz, write_npz
from enginesmith_shared.formats.records import Record
from enginesmith_shared.formats.signature import InputSpec, Signature
from enginesmith_shared.precisions import PRECISIONS, Precision
from enginesmith_shared.system.files import StrPath

EXAMPLE, MASKED = "example", "masked"


@dataclass(frozen=True)
class Sample:
    label: str
    """`example`, `frame 1`, ..., `min`, `opt`, `max`, `odd`, or another probe's name. Unique within a file."""
    inputs: Arrays
    also: tuple[str, ...] = ()
    """Further points of the range that this sample stands for, as `opt` does for an example of the tuned size."""
    probe: bool = False
    """Whether prepare derived it, rather than the user supplying it."""
    held_out: bool = False
    """Whether it is only for scoring, and hidden from calibration and from the precision rules."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.inputs.items()}

    @property
    def element_count(self) -> int:
        return sum(array.size for array in self.inputs.values())


class SampleEntry(Record):
    label: str
    also: tuple[str, ...] = ()
    probe: bool = False
    held_out: bool = False


class _Index(Record):
    format_version: int = 2
    """Version 2 has held-out samples, which a reader of version 1 would calibrate on."""
    samples: tuple[SampleEntry, ...] = (SampleEntry(label=EXAMPLE),)


def sample_prefix(number: int) -> str:
    """The prefix of a sample's keys in an npz.

    The example's arrays have plain names, so that a hand-made npz is a valid file with one sample.
    """
    return f"{RESERVED}{number}/" if number else ""


def write_samples(path: Path, samples: Sequence[Sample]) -> None:
    arrays: Arrays = {}
    for number, sample in enumerate(samples):
        arrays |= grouped(sample_prefix(number), sample.inputs)
    entries = tuple(
        SampleEntry(label=each.label, also=each.also, probe=each.probe, held_out=each.held_out) for each in samples
    )
    write_npz(path, arrays, _Index(format_version=2 if any(each.held_out for each in samples) else 1, samples=entries))


def read_samples(path: StrPath, names: Sequence[str], *, values: bool = True) -> list[Sample]:
    """The samples of an npz, the example first, each keyed and ordered by `names`, the model's inputs.

    The keys are checked before any array is loaded. Without `values` none is: each has only its type and shape.
    """
    outline = read_npz(path, "npz", values=False)
    index = read_index(outline, _Index, f"the npz {path}") or _Index()

    def samples_of(arrays: Arrays) -> list[Sample]:
        return [
            Sample(inputs=_by_name(group(arrays, sample_prefix(number)), names, path), **dict(entry))
            for number, entry in enumerate(index.samples)
        ]

    samples = samples_of(outline)
    return samples_of(read_npz(path, "npz")) if values else samples


def samples_version(path: StrPath) -> int:
    """An npz's format version, without loading its arrays."""
    index = read_index(read_npz(path, "npz", values=False), _Index, f"the npz {path}")
    return index.format_version if index else 1


def value_samples(example: Sample, signature: Signature) -> list[Sample]:
    """The example with each input that has stated bounds at its least, at its greatest, and spread between them."""
    stated = [(spec.name, spec.value_bounds) for spec in signature.inputs if spec.value_bounds]

    def filled(label: str, start: float, stop: float) -> Sample:
        inputs = dict(example.inputs)
        for name, (low, high) in stated:
            like = inputs[name]
            shares = np.random.default_rng(0).permutation(np.linspace(start, stop, like.size)).reshape(like.shape)
            between = np.where((shares > 0) & (shares < 1), low + shares * (high - low), 0).astype(like.dtype)
            ends = np.where(shares < 1, np.array(low, like.dtype), np.array(high, like.dtype))
            inputs[name] = np.where((shares > 0) & (shares < 1), between, ends)
        return Sample(label, inputs, probe=True)

    kinds = [("least values", 0, 0), ("greatest values", 1, 1), ("spread values", 0, 1)]
    is_spread = any(example.inputs[name].size > 1 for name, _ in stated)
    return [filled(*each) for each in kinds[: 2 + is_spread]] if stated else []


def samples_for(precision: Precision, samples: Sequence[Sample]) -> list[Sample]:
    """Those that a build in this precision is planned and scored on.

    The masked probe looks for overflow and NaN. Quantising leaves masks in fp32, and fits its scales to real data.
    """
    return [
        each for each in samples if not (each.probe and each.label == MASKED and PRECISIONS[precision].is_quantised)
    ]


def fit_samples(samples: Sequence[Sample], signature: Signature) -> list[Sample]:
    """The samples in the types that the model takes; raises `InputError` for one that does not fit."""
    fitted = []
    for sample in samples:
        try:
            signature.check_shapes(sample.shapes)
            inputs = {spec.name: _as_type(sample.inputs[spec.name], spec) for spec in signature.inputs}
        except InputError as error:
            raise InputError(
                f"the npz does not fit the model: in its {sample.label}, {error.message}", error.hint
            ) from error
        fitted.append(replace(sample, inputs=inputs))
    return fitted


def _by_name(arrays: Arrays, names: Sequence[str], path: StrPath) -> Arrays:
    for keys in (names, [f"arr_{index}" for index in range(len(names))]):
        if set(keys) == set(arrays):
            return {name: arrays[key] for name, key in zip(names, keys, strict=True)}
    raise InputError(
        f"the npz {path} does not fit the model: it holds {', '.join(arrays) or 'nothing'}, "
        f"and the model takes {', '.join(names) or 'nothing'}",
        "save one array for each input, keyed by its name or in input order",
    )


def _as_type(array: Array, spec: InputSpec) -> Array:
    if array.dtype.name not in (spec.dtype, spec.cast_from):
        raise InputError(
            f"input {spec.name} is {array.dtype.name}, and the model takes {spec.dtype}",
            f"convert it with .astype('{spec.dtype}') before saving",
        )
    if array.size > 1 and not any(array.strides):  # one value repeated, as in a sample that was read without values
        return np.broadcast_to(array.flat[0].astype(spec.dtype), array.shape)
    return array.astype(np.dtype(spec.dtype), copy=False)
