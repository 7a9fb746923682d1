"""Exporting a model and checking the result across its range.

1. Trace the model, and read the guards of the trace.
2. Run the source model at the ends of the range and at sizes that break a guard. Sizes that cannot run become a
   step or a refusal.
3. Convert the trace, and compare the graph with the source model at all those sizes.
4. Where they differ, trace once more at the size that differed: that side of a branch may be right for both.
"""

from __future__ import annotations

from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from enginesmith.export.checking.branches import find_violations
from enginesmith.export.checking.checker import Checker, GraphMismatch
from enginesmith.export.checking.comparison import Comparison
from enginesmith.export.checking.probe_plan import ProbePlan
from enginesmith.export.checking.probe_sizes import corner_probes, stored_probes
from enginesmith.export.checking.reference_runner import ReferenceRun, ReferenceRunner, Skipped
from enginesmith.export.exporter import export_graph
from enginesmith.export.ranges.axes import Sizes
from enginesmith.export.sources.base import CannotRun, Trace
from enginesmith_shared.errors import CapacityExceededError, ExportError
from enginesmith_shared.formats.samples import Sample
from enginesmith_shared.formats.signature import Signature


@dataclass(frozen=True)
class CheckedGraph:
    signature: Signature
    frames: list[ReferenceRun]
    probes: dict[str, ReferenceRun]
    """The stored probes, by label."""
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
        self._frames = [reference.run_frame(frame) for frame in self._source.frames]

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
        with closing(Comparison(exported.path, exported.signature, exported.stacks)) as comparison:
            checker = Checker(comparison, trace, self._reference, plan.names)
            for frame, run in zip(self._source.frames, self._frames, strict=True):
                frame_sizes = exported.signature.sizes_of(frame.shapes)
                checker.check_frame(frame.label, frame_sizes, run, was_narrowed=exported.was_narrowed)
            plan.until_runnable(trace, lambda: self._check_sizes(checker, trace))
        notices = list(exported.notices)
        if comparison.near_ties:
            notices.append(
                f"a few values of {', '.join(sorted(comparison.near_ties))} differ from the model's, as near ties "
                "do; verify compares integers exactly, so consider returning the scores instead"
            )
        ranges = plan.names.signature
        return CheckedGraph(
            exported.signature.model_copy(update={"profiles": ranges.profiles, "steps": ranges.steps}),
            self._frames,
            {probe.label: run for probe, run in plan.runs(plan.stored())},
            checker.sizes_checked,
            len(trace.guards()),
            checker.worst_rel_l2,
            plan.skipped,
            notices,
        )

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
