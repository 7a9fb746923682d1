"""Where int8 clips each activation: at the magnitude that gives it the least squared error."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir

from enginesmith_shared.errors import BuildError
from enginesmith_shared.formats.npz import Array
from enginesmith_shared.formats.samples import Sample
from enginesmith_shared.graph.opset import raise_opset
from enginesmith_shared.graph.writer import INT32, Tensor
from enginesmith_worker.precision.instrument import instrumented

_BINS, _LEVELS = 1024, 127


def least_error_clips(
    model: ir.Model,
    samples: Sequence[Sample],
    peaks: Mapping[str, float],
    scratch: Path,
    optional: Sequence[Sample] = (),
) -> dict[str, float]:
    """For each value in `peaks`, which holds its largest magnitude. The model may reject `optional` samples.

    Each sample asks for its own clip and the largest wins, so that a value that grows with the input's size is not
    clipped at the top of the range.
    """

    def histogram(tensor: Tensor) -> list[Tensor]:
        if (peak := peaks.get(str(tensor.value.name))) is None:
            return []
        flat = tensor.op("Reshape", tensor.writer.constant([-1])).op("Abs")
        bins = (flat * (_BINS / peak)).op("Ceil").cast(INT32)  # so only zeros, which are exact, fall in bin 0
        bins = bins.op("Clip", bins.like(0), bins.like(_BINS))
        return [bins.like(np.zeros(_BINS + 1)).op("ScatterElements", bins, bins * 0 + 1, reduction="add")]

    shares = dict.fromkeys(peaks, 0.0)
    with instrumented(_with_scatter_reductions(model), histogram, scratch) as read:
        for number, sample in enumerate((*samples, *optional)):
            with nullcontext() if number < len(samples) else suppress(BuildError):
                for name, (counts,) in read(sample).items():
                    shares[name] = max(shares[name], _best_share(counts[1:]))
    return {name: peak * (shares[name] or 1) for name, peak in peaks.items()}


def _with_scatter_reductions(model: ir.Model) -> ir.Model:
    model = model.clone()
    raise_opset(model, 16)
    return model


def _best_share(counts: Array) -> float:
    """The clip, over the peak. A value below it has a mean squared error of a twelfth of the step's square."""
    if not counts.any():
        return 0
    edges = np.arange(1, _BINS + 1) / _BINS
    above = [(counts * edges**power)[::-1].cumsum()[::-1] for power in range(3)]
    clipping = above[2] - 2 * edges * above[1] + edges**2 * above[0]
    errors = clipping + counts.cumsum() * (edges / _LEVELS) ** 2 / 12
    return float(edges[errors.argmin()])
