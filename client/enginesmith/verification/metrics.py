"""The user's own metrics. They run here, on the client, and are never uploaded."""

from __future__ import annotations

import inspect
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from enginesmith.user_code import reporting_errors, running_file
from enginesmith.verification.accuracy import Pair
from enginesmith.verification.limits import Limits, metric_limits
from enginesmith.verification.report import MetricResult
from enginesmith_shared.errors import InputError, did_you_mean
from enginesmith_shared.formats.npz import Arrays
from enginesmith_shared.system.files import existing_file

_CONTRACT = "define it as f(expected, actual), of two dicts of arrays, returning a number, a bool or a dict of those"
_CODE = "metric_error"


@dataclass(frozen=True)
class Metric:
    file: Path
    name: str


def parse_metric(text: str) -> Metric:
    file, _, name = (part.strip() for part in text.rpartition(":"))
    if not file or not name.isidentifier():
        raise InputError(f"--metric {text!r} is malformed", "write FILE.py:FUNCTION, such as metrics.py:mean_iou")
    return Metric(existing_file(file, "metric file"), name)


def run_metrics(metrics: Sequence[Metric], pairs: Sequence[Pair], limits: Limits) -> tuple[MetricResult, ...]:
    """Call each on the user's own frames. Probes are left out, since a task's measure means little on them."""
    frames = [pair for pair in pairs if not pair.expected.sample.probe and not pair.run.error]
    values: dict[str, dict[str, float | bool]] = {}
    for metric in dict.fromkeys(metrics):
        known = set(values)
        with _loaded(metric) as call:
            for pair in frames:
                for name, value in _named_values(metric, call(pair)):
                    if name in known:
                        raise InputError(f"two metrics are named {name}", "rename one of the functions")
                    values.setdefault(name, {})[pair.expected.sample.label] = value
    bounds = metric_limits(limits, values) if frames else {}
    held_out = {pair.expected.sample.label for pair in frames if pair.expected.sample.held_out}
    return tuple(_judged(name, by_sample, held_out, bounds.get(name, {})) for name, by_sample in values.items())


@contextmanager
def _loaded(metric: Metric) -> Iterator[Callable[[Pair], object]]:
    with running_file(metric.file, _CONTRACT, _CODE) as names:
        function: Any = names.get(metric.name)
        if not callable(function):
            raise InputError(
                f"{metric.file} has no function {metric.name}", did_you_mean(metric.name, names) + _CONTRACT
            )
        takes_inputs = "inputs" in inspect.signature(function).parameters

        def call(pair: Pair) -> object:
            sample = pair.expected.sample
            extra = {"inputs": _copied(sample.inputs)} if takes_inputs else {}
            with reporting_errors(f"the metric {metric.name} on the {sample.label}", _CONTRACT, _CODE):
                return function(_copied(pair.expected.outputs), _copied(pair.outputs), **extra)

        yield call


def _copied(arrays: Arrays) -> Arrays:
    return {name: array.copy() for name, array in arrays.items()}


def _named_values(metric: Metric, result: object) -> Iterator[tuple[str, float | bool]]:
    parts = {f"{metric.name}.{key}": each for key, each in result.items()} if isinstance(result, Mapping) else None
    for name, part in (parts or {metric.name: result}).items():
        array = np.asarray(None if isinstance(part, list | tuple) else part)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise InputError(f"the metric {name} gave a {type(part).__name__}", _CONTRACT, code=_CODE)
        yield name, bool(array.item()) if array.dtype.kind == "b" else float(array.item())


def _judged(
    name: str, by_sample: dict[str, float | bool], held_out: set[str], bounds: Mapping[str, float]
) -> MetricResult:
    """A bool must be true on every frame. A number is judged by its mean, over the held-out frames if there are any."""
    is_verdict = all(isinstance(each, bool) for each in by_sample.values())
    labels = [label for label in by_sample if is_verdict or label in held_out] or list(by_sample)
    values = [by_sample[label] for label in labels]
    mean = statistics.fmean(values) if all(map(math.isfinite, values)) else sum(values)
    frames = f"{len(labels)} {'held-out ' * (set(labels) <= held_out)}frame{'s' * (len(labels) != 1)}"
    passed: bool | None
    if is_verdict and not bounds:
        false = [label for label in labels if not by_sample[label]]
        passed, detail = not false, f"false on {', '.join(false)}" if false else f"true on {frames}"
    else:
        passed = bounds.get("min", -math.inf) <= mean <= bounds.get("max", math.inf) if bounds else None
        detail = f"{mean:.6g} over {frames}" + "".join(f", and the {key} is {limit:g}" for key, limit in bounds.items())
    return MetricResult(name=name, passed=passed, mean=mean, by_sample=by_sample, detail=detail)
