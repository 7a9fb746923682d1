"""The reference file: what the source model gives for every sample, and how long it takes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.npz import RESERVED, Arrays, group, grouped, read_index, read_npz, write_npz
from enginesmith_shared.formats.records import Record
from enginesmith_shared.formats.samples import Sample, SampleEntry, sample_prefix
from enginesmith_shared.system.files import StrPath
from enginesmith_shared.system.timing import Latency


@dataclass(frozen=True)
class ReferenceSample:
    sample: Sample
    """Exactly as in the samples npz. Kept here so that verify can run an engine that the worker could not."""
    outputs: Arrays
    latency: Latency | None = None


@dataclass(frozen=True)
class Reference:
    model_id: str
    backend: str
    """What computed it, such as `PyTorch 2.13.0`."""
    device: str
    samples: tuple[ReferenceSample, ...]
    """The example first."""
    skipped: tuple[str, ...] = ()
    """A sentence for each probe that prepare left out."""


class _Entry(SampleEntry):
    latency: Latency | None = None


class _Index(Record):
    format_version: int = 1
    model_id: str | None = None  # absent from a samples npz, which tells the two apart
    backend: str = ""
    device: str = ""
    samples: tuple[_Entry, ...] = Field(min_length=1)
    skipped: tuple[str, ...] = ()


def _inputs_prefix(number: int) -> str:
    return f"{RESERVED}inputs/{number}/"


def write_reference(path: Path, reference: Reference) -> None:
    arrays: Arrays = {}
    entries = []
    for number, each in enumerate(reference.samples):
        sample = each.sample
        arrays |= grouped(sample_prefix(number), each.outputs) | grouped(_inputs_prefix(number), sample.inputs)
        entries.append(_Entry(label=sample.label, also=sample.also, probe=sample.probe, latency=each.latency))
    index = _Index(
        model_id=reference.model_id,
        backend=reference.backend,
        device=reference.device,
        samples=tuple(entries),
        skipped=reference.skipped,
    )
    write_npz(path, arrays, index)


def read_reference(path: StrPath) -> Reference:
    arrays = read_npz(path, "reference")
    index = read_index(arrays, _Index, f"the reference {path}")
    if index is None or index.model_id is None:
        raise InputError(f"{path} is not a reference file", "pass the file that prepare wrote to --reference-out")
    samples = tuple(
        ReferenceSample(
            Sample(entry.label, group(arrays, _inputs_prefix(number)), entry.also, entry.probe),
            group(arrays, sample_prefix(number)),
            entry.latency,
        )
        for number, entry in enumerate(index.samples)
    )
    return Reference(index.model_id, index.backend, index.device, samples, index.skipped)
