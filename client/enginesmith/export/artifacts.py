"""Writing the results of prepare: the stamp, the samples and the reference."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from enginesmith.export.checking.reference_runner import ReferenceRun
from enginesmith.export.checking.results import CheckedGraph
from enginesmith.export.sources.base import NO_REFERENCE, Source
from enginesmith_shared.formats.onnx_files import files_id
from enginesmith_shared.formats.reference import ReferenceSample
from enginesmith_shared.formats.samples import Sample
from enginesmith_shared.formats.signature import Signature
from enginesmith_shared.formats.stamp import Stamp, write_stamp
from enginesmith_shared.system.files import sha256_file
from enginesmith_shared.system.timing import Latency, time_on_host

_EXAMPLE_SECONDS, _PROBE_SECONDS = 0.2, 0.03


def append_stamp(path: Path, signature: Signature, model_id: str | None) -> Stamp:
    """Append the stamp to a saved ONNX file.

    Protobuf merges messages that follow one another, so the weights need not be written a second time.
    """
    weights = {file.name: sha256_file(file) for file in path.parent.iterdir() if file != path}
    stamp = Stamp(**dict(signature), model_id=model_id or files_id(sha256_file(path), weights))
    metadata: dict[str, str] = {}
    write_stamp(metadata, stamp)
    addition = onnx.ModelProto()
    onnx.helper.set_model_props(addition, metadata)
    with path.open("ab") as file:
        file.write(addition.SerializeToString())
    return stamp


def reference_samples(source: Source, checked: CheckedGraph) -> list[ReferenceSample]:
    return [
        ReferenceSample(
            _in_engine_types(each.sample, checked.signature),
            {} if source.backend == NO_REFERENCE else each.run.outputs,
            _latency(source, each.run, _PROBE_SECONDS if number else _EXAMPLE_SECONDS),
            each.ties,
        )
        for number, each in enumerate(checked.samples)
    ]


def _in_engine_types(sample: Sample, signature: Signature) -> Sample:
    return replace(
        sample, inputs={spec.name: np.asarray(sample.inputs[spec.name], spec.dtype) for spec in signature.inputs}
    )


def _latency(source: Source, answer: ReferenceRun, seconds: float) -> Latency:
    """Time the source model on one sample.

    A run that is too slow to repeat in `seconds` was timed once already, when it gave its answer.
    """
    if answer.seconds > seconds:
        return Latency.of([answer.seconds * 1000])
    return time_on_host(
        partial(source.run, answer.inputs), warm_up_seconds=0, seconds=seconds, min_runs=3, max_runs=100
    )
