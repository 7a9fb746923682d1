"""Exporting a model and checking the result across its range.

1. Trace the model, and read the guards of the trace.
2. Run the source model at the ends of the range and at sizes that break a guard. Sizes that cannot run become a
   step or a refusal.
3. Convert the trace, and compare the graph with the source model at all those sizes.
4. Where they differ, trace once more at the size that differed: that side of a branch may be right for both.
5. Compare them on other values, and find the ties of each sample that is stored.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from enginesmith.export.checking.branches import find_violations
from enginesmith.export.checking.checker import Checker, GraphMismatch
from enginesmith.export.checking.comparison import Comparison
from enginesmith.export.checking.empty_sides import check_empty_sides
from enginesmith.export.checking.probe_plan import ProbePlan
from enginesmith.export.checking.probe_sizes import corner_probes, stored_probes
from enginesmith.export.checking.probe_values import value_probes
from enginesmith.export.checking.reference_runner import ReferenceRun, ReferenceRunner, Skipped
from enginesmith.export.exporter import export_graph
from enginesmith.export.ranges.axes import Sizes
from enginesmith.export.sources.base import CannotRun, Trace
from enginesmith_shared.errors import CapacityExceededError, ExportError
from enginesmith_shared.formats.samples import Sample
from enginesmith_shared.formats.signature import Signature
from enginesmith_shared.precisions import Precision
from enginesmith_shared.scoring import Ties


@dataclass(frozen=True)
class CheckedSample:
    sample: Sample
    run: ReferenceRun
    ties: dict[Precision, Ties]


@dataclass(frozen=True)
class CheckedGraph:
    signature: Signature
    samples: list[CheckedSample]
    """Those to store, the example first."""
    sizes_checked: int
    guards_checked: int
    worst_rel_l2: float
    skipped: tuple[str, ...]
    notices: list[str]


class RangeCheck:
    def __init__(self, reference: ReferenceRunner, signature: Signature, path: Path) -> None:
        self._reference = reference
        self._source = reference.source
        self._plan = ProbePlan(reference, signature)
        self._path = path
        self._frames = [(each, reference.run_frame(each)) for each in (*self._source.frames, *self._source.held_out)]

    def run(self) -> CheckedGraph:
        """Write the graph, with no stamp yet; raises `ExportError` if it cannot be made right."""
        self._calibrate()
        first = self._plan.trace_sizes()
        try:
            return self._attempt(first)
        except GraphMismatch as mismatch:
            if (second := self._plan.trace_sizes(mismatch.retry)) != first:
                with suppress(GraphMismatch, ExportError):
                    return self._attempt(second)
            raise mismatch.error from None

    def _calibrate(self) -> None:
        if extension := self._source.extension:
            signature = self._plan.names.signature
            extension.study(self._source.run, self._source.frames, signature)
            samples = list(self._source.frames)
            for probe in (*stored_probes(signature), *corner_probes(signature)):
                with suppress(CannotRun, Skipped):
                    inputs = self._reference.answer(probe.sizes).inputs
                    if all(inputs is not sample.inputs for sample in samples):
                        samples.append(Sample(probe.label, inputs, probe=True))
            extension.calibrate(self._source.run, samples)

    def _attempt(self, sizes: Sizes) -> CheckedGraph:
        plan = self._plan
        trace = self._reference.trace(sizes, plan.names)
        plan.until_runnable(trace, lambda: list(plan.runs(plan.fixed())))
        exported = export_graph(trace, plan.names, self._path)
        with closing(Comparison(exported)) as comparison:
            checker = Checker(comparison, exported, trace, self._reference, plan.names)
            for frame, run in self._frames:
                # Capacities were not calibrated on a held-out frame. If it overflows, verify says so.
                with suppress(CapacityExceededError) if frame.held_out else nullcontext():
                    checker.check_frame(frame.label, exported.signature.sizes_of(frame.shapes), run)
            if tests := trace.empty_tests():
                check_empty_sides(tests, self._reference, comparison, plan.names.signature)
            plan.until_runnable(trace, lambda: self._check_sizes(checker, trace))
            samples = [*self._with_stored_probes(), *self._check_values(checker)]
            checked = [CheckedSample(sample, run, comparison.ties(run)) for sample, run in samples]
        ranges = plan.names.signature
        return CheckedGraph(
            exported.signature.model_copy(update={"profiles": ranges.profiles, "steps": ranges.steps}),
            checked,
            checker.sizes_checked,
            len(trace.guards()),
            checker.worst_rel_l2,
            plan.skipped,
            [*exported.notices, *self._reference.notices.values()],
        )

    def _with_stored_probes(self) -> list[tuple[Sample, ReferenceRun]]:
        """The frames, then the probes. A point that has an earlier sample's shapes is listed under its `also`."""
        samples = [(replace(frame, also=()), run) for frame, run in self._frames]
        for point, run in self._plan.runs(self._plan.stored()):
            probe = Sample(point.label, run.inputs, probe=True)
            for number, (known, its_run) in enumerate(samples):
                if known.shapes == probe.shapes and not known.held_out:
                    samples[number] = replace(known, also=(*known.also, probe.label)), its_run
                    break
            else:
                samples.append((probe, run))
        return samples

    def _check_values(self, checker: Checker) -> Iterator[tuple[Sample, ReferenceRun]]:
        """Gives the probes to store."""
        for probe in value_probes(self._source.frames, self._plan.names.signature):
            try:
                run = self._reference.run_values(probe.sample)
                if _has_non_finite(run) and not _has_non_finite(self._frames[0][1]):
                    raise Skipped("the model itself gives NaN or infinity there")
                checker.check_values(probe.sample.label, run)
            except Skipped as reason:
                self._plan.note_skipped(f"the {probe.sample.label} probe was skipped: {reason}")
                continue
            if probe.is_stored:
                yield probe.sample, run

    def _check_sizes(self, checker: Checker, trace: Trace) -> None:
        plan = self._plan
        for probe, run in plan.runs(plan.fixed()):
            if not checker.is_checked(probe.sizes):
                checker.check(probe.sizes, run)
        # The probes below were not calibrated on. Where one overflows, an engine raises just as this graph does.
        for violation in find_violations(trace, self._reference, plan.names):
            if isinstance(violation, str):
                plan.note_skipped(violation)
                continue
            for _, run in plan.runs([violation.probe], required=True):
                with suppress(CapacityExceededError):
                    checker.check_violation(violation, run)
        for probe, run in plan.sweep(trace, checker.is_checked):
            with suppress(CapacityExceededError):
                checker.check(probe.sizes, run)


def _has_non_finite(run: ReferenceRun) -> bool:
    return not all(np.isfinite(array).all() for array in run.outputs.values())
