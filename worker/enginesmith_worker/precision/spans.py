"""How large and how small each fp32 tensor gets, over all the samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginesmith_shared.formats.samples import Sample
from enginesmith_shared.graph.writer import INT64, Tensor
from enginesmith_worker.precision.instrument import instrumented


@dataclass(frozen=True)
class Span:
    peak: float = 0.0
    """The largest magnitude in any sample. Infinite if one held an infinity, which hides the finite values."""
    smallest_peak: float = math.inf
    """The peak of the sample in which it is smallest, but not zero."""
    shape: tuple[int, ...] = ()
    """In the sample in which it has the most elements."""

    def including(self, peak: float, shape: tuple[int, ...]) -> Span:
        return Span(
            max(self.peak, peak), min(self.smallest_peak, peak or math.inf), max(shape, self.shape, key=math.prod)
        )


Spans = dict[str, Span]
"""By value name. A tensor that was empty in every sample has none."""


def measure_spans(model: ir.Model, samples: Sequence[Sample], scratch: Path) -> Spans:
    """Needs types on the values. Covers the main graph's inputs and node outputs."""
    spans: Spans = {}
    with instrumented(model, _extremes, scratch) as read:
        for sample in samples:
            for name, (low, high, shape) in read(sample).items():
                if shape.all():
                    peak = math.inf if np.isnan([low, high]).any() else float(max(-low, high))
                    spans[name] = spans.get(name, Span()).including(peak, tuple(shape.tolist()))
    return spans


def constant_span(tensor: ir.TensorProtocol) -> Span:
    """Of the finite values: every float type holds an infinity exactly."""
    array = tensor.numpy()
    peak = max(-array.min(initial=0), array.max(initial=0))
    if not np.isfinite(peak):
        peak = np.abs(array[np.isfinite(array)]).max(initial=0)
    return Span().including(float(peak), array.shape)


def _extremes(tensor: Tensor) -> list[Tensor]:
    if not is_fp32(tensor.value):
        return []
    return [tensor.op("ReduceMin", keepdims=0), tensor.op("ReduceMax", keepdims=0), tensor.op("Shape", dtype=INT64)]


def is_fp32(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == ir.DataType.FLOAT
