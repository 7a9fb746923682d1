"""Exporting a model and proving the result across its range.

1. Trace the model, and read the guards of the trace.
2. Run the source model at the ends of the range and at sizes that break a guard. Sizes that cannot run become a
   step or a refusal.
3. Convert the trace, and compare the graph with the source model at all those sizes.
4. Where they differ, trace once more at the size that differed: that side of a branch may be right for both.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from enginesmith.export import cleanup, source_lines
from enginesmith.export.checking import probe_inputs
from enginesmith.export.checking.branches import find_violations
from enginesmith.export.checking.checker import Checker, GraphMismatch
from enginesmith.export.checking.comparison import Comparison
from enginesmith.export.checking.limits import Limits
from enginesmith.export.checking.probe_sizes import Probe, corner_probes, stored_probes, sweep_probes
from enginesmith.export.checking.reference_runner import ReferenceRun, ReferenceRunner, Skipped
from enginesmith.export.checking.screening import screen
from enginesmith.export.ranges.axes import STATIC_WAY_OUT, AxisNames, Sizes, all_ranges
from enginesmith.export.sources.base import CannotRun, Trace
from enginesmith_shared.errors import CapacityExceededError, ExportError, InputError
from enginesmith_shared.formats.onnx_files import save_onnx
from enginesmith_shared.formats.samples import Sample
from enginesmith_shared.formats.signature import Signature, Step, describe_sizes

BRANCHES_KEY = "enginesmith.size_branches"
"""Set in the metadata of a graph whose source looked at sizes, so that its range cannot be widened without it."""
_SWEEP_SECONDS = 0.25
_LIFT_TRIES = 64


class _Unrunnable(Exception):
    def __init__(self, sizes: Sizes, error: CannotRun) -> None:
        self.sizes = sizes
        self.error = error


@dataclass(frozen=True)
class CheckedGraph:
    signature: Signature
    frames: list[ReferenceRun]
    probes: dict[str, ReferenceRun]
    """The stored points, by label."""
    sizes_checked: int
    guards_checked: int
    worst_rel_l2: float
    skipped: tuple[str, ...]
    notices: list[str]


class RangeCheck:
    def __init__(self, reference: ReferenceRunner, signature: Signature, path: Path) -> None:
        self._reference = reference
        self._source = reference.source
        self._signature = signature
        self._path = path
        self._example = signature.sizes_of(signature.example_shapes)
        self._frames = [self._run_frame(frame) for frame in self._source.frames]
        self._skipped: dict[object, str] = {}

    @property
    def _names(self) -> AxisNames:
        return AxisNames(self._signature, self._source.positions)

    def run(self) -> CheckedGraph:
        """Write the graph, with no stamp yet; raises `ExportError` if it cannot be made right."""
        self._calibrate()
        first = self._lifted(self._example)
        try:
            return self._attempt(first)
        except GraphMismatch as mismatch:
            if (second := self._lifted(mismatch.retry)) != first:
                with suppress(GraphMismatch, ExportError):
                    return self._attempt(second)
            raise mismatch.error from None

    def _run_frame(self, frame: Sample) -> ReferenceRun:
        try:
            answer = self._reference.run(frame.inputs)
        except CannotRun as error:
            raise InputError(f"the model fails on its {frame.label}: {error}", "mend those inputs") from error
        self._reference.remember(self._signature.sizes_of(frame.shapes), answer)
        return answer

    def _calibrate(self) -> None:
        if extension := self._source.extension:
            extension.study(self._source.run, self._source.frames, self._signature)
            samples = list(self._source.frames)
            for probe in (*stored_probes(self._signature), *corner_probes(self._signature)):
                with suppress(CannotRun, Skipped):
                    inputs = self._reference.answer(probe.sizes).inputs
                    if all(inputs is not sample.inputs for sample in samples):
                        samples.append(Sample(probe.label, inputs, probe=True))
            extension.calibrate(self._source.run, samples)

    def _lifted(self, sizes: Sizes) -> Sizes:
        """At size 0 or 1 PyTorch takes shortcuts that hold for no other size, so a trace is made at 2 or more."""
        for symbol, bounds in all_ranges(self._signature).items():
            if sizes[symbol] < 2 and bounds.min < bounds.max:
                larger = [*range(2, min(max(bounds.max, 2), _LIFT_TRIES) + 1), bounds.max]
                candidates = (sizes | {symbol: size} for size in larger)
                sizes = next((each for each in candidates if self._reference.failure(each) is None), sizes)
        return sizes

    def _attempt(self, sizes: Sizes) -> CheckedGraph:
        try:
            inputs = self._reference.answer(sizes).inputs
        except Skipped:
            inputs = probe_inputs.derive(self._source.frames, self._signature, sizes)
        trace = self._reference.trace = self._source.trace(inputs, self._names)
        self._settling(trace, lambda: self._answer_all(self._points()))
        self._refuse_frozen(trace)
        model, exported = trace.to_onnx(self._signature)
        self._refuse_frozen(trace)
        screen(model, self._names)
        notices = _narrowing_notices(exported, cleanup.narrow_float64(model))
        exported = cleanup.narrowed_signature(exported)
        stacks = cleanup.tidy(model)
        if any(guard.is_branch for guard in trace.guards()):
            model.metadata_props[BRANCHES_KEY] = "yes"
        save_onnx(model, self._path)
        with closing(Comparison(self._path, exported, stacks)) as comparison:
            checker = Checker(comparison, trace, self._reference, self._names)
            for frame, answer in zip(self._source.frames, self._frames, strict=True):
                checker.check_frame(frame.label, exported.sizes_of(frame.shapes), answer, was_narrowed=bool(notices))
            self._settling(trace, lambda: self._check_range(checker, trace))
        if comparison.near_ties:
            notices.append(
                f"a few values of {', '.join(sorted(comparison.near_ties))} differ from the model's, as near ties "
                "do; verify compares integers exactly, so consider returning the scores instead"
            )
        return CheckedGraph(
            exported.model_copy(update={"profiles": self._signature.profiles, "steps": self._signature.steps}),
            self._frames,
            {probe.label: answer for probe, answer in self._answers(self._stored_points())},
            len(checker.checked),
            len(trace.guards()),
            checker.worst_rel_l2,
            tuple(self._skipped.values()),
            notices,
        )

    def _settling(self, trace: Trace, check: Callable[[], None]) -> None:
        """Repeat `check` until the source model runs at every size that it asks for."""
        while True:
            self._skipped.clear()
            try:
                return check()
            except _Unrunnable as stop:
                frozen = any(map(trace.freezing, self._example))
                limits = Limits(self._reference, self._names, [] if frozen else trace.guards())
                self._signature = limits.exclude(stop.sizes, stop.error)

    def _stored_points(self) -> list[Probe]:
        """Where the max is beyond the budget, the largest size within it stands in."""
        points = stored_probes(self._signature)
        sizes, ranges = self._signature.sizes_at("max"), all_ranges(self._signature)
        while any(sizes[symbol] > self._example[symbol] for symbol in sizes) and not self._reference.affords(sizes):
            steps = {symbol: self._signature.steps.get(symbol, Step()) for symbol in sizes}
            halved = {s: steps[s].nearest(max(size // 2, self._example[s]), ranges[s]) for s, size in sizes.items()}
            sizes = self._example if halved == sizes else halved
        is_new = sizes not in (self._example, self._signature.sizes_at("max"))
        return [*points, Probe("large", sizes)] if is_new else points

    def _points(self) -> list[Probe]:
        """Small sizes first: they fail fastest, and their times foretell the large ones'."""
        points = [*self._stored_points(), *corner_probes(self._signature)]
        return sorted(points, key=lambda probe: probe_inputs.input_bytes(self._signature, probe.sizes))

    def _answers(self, points: list[Probe]) -> Iterator[tuple[Probe, ReferenceRun]]:
        for probe in points:
            try:
                yield probe, self._reference.answer(probe.sizes)
            except Skipped as reason:
                self._skip(probe, reason)
            except CannotRun as error:
                raise _Unrunnable(probe.sizes, error) from None

    def _answer_all(self, points: list[Probe]) -> None:
        list(self._answers(points))

    def _skip(self, probe: Probe, reason: object) -> None:
        text = f"the {probe.label} probe ({describe_sizes(probe.sizes)}) was skipped: {reason}"
        self._skipped.setdefault(self._reference.key(probe.sizes), text)

    def _check_range(self, checker: Checker, trace: Trace) -> None:
        for probe, answer in self._answers(self._points()):
            if self._reference.key(probe.sizes) not in checker.checked:
                checker.check(probe.sizes, answer)
        for violation in find_violations(trace, self._reference, self._names):
            if isinstance(violation, str):
                self._skipped[violation] = violation
                continue
            for _, answer in self._answers([violation.probe]):
                with suppress(CapacityExceededError):  # not calibrated on, and an engine raises just as loudly
                    checker.check_violation(violation, answer)
        self._sweep(checker, required=0 if trace.guards() else len(self._example))

    def _sweep(self, checker: Checker, required: int) -> None:
        """The example's neighbours come first. With no guards only they reveal a step, so then they are `required`."""
        deadline = time.perf_counter() + _SWEEP_SECONDS
        for number, probe in enumerate(sweep_probes(self._signature)):
            if number >= required:
                if time.perf_counter() > deadline:
                    return
                if self._reference.expected_seconds(probe.sizes) > _SWEEP_SECONDS / 4:
                    continue
            if self._reference.key(probe.sizes) not in checker.checked:
                try:
                    with suppress(Skipped, CapacityExceededError):
                        checker.check(probe.sizes, self._reference.answer(probe.sizes, keep=False))
                except CannotRun as error:
                    raise _Unrunnable(probe.sizes, error) from None

    def _refuse_frozen(self, trace: Trace) -> None:
        for symbol, bounds in all_ranges(self._signature).items():
            if guard := trace.freezing(symbol):
                error = ExportError(
                    f"{self._names.label([symbol])}: the export froze it at size {trace.sizes[symbol]}, so it would "
                    f"be wrong elsewhere in {bounds.min}..{bounds.max}{source_lines.where(guard.stack)}",
                    "keep that size in tensor operations, not in a Python loop, list, comparison or NumPy call, "
                    + STATIC_WAY_OUT,
                )
                odd = next(probe for probe in stored_probes(self._signature) if probe.label == "odd")
                raise GraphMismatch(error, odd.sizes)


def _narrowing_notices(signature: Signature, had_weights: bool) -> list[str]:
    parts = [f"input {spec.name}" for spec in signature.inputs if spec.dtype == "float64"]
    parts += [f"output {spec.name}" for spec in signature.outputs if spec.dtype == "float64"]
    parts += ["weights"] if had_weights else []
    if not parts:
        return []
    return [f"no target has float64, so these are narrowed to float32: {', '.join(parts)}; Engine casts such inputs"]
