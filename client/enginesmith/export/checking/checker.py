"""Comparing one exported graph with the source model, and saying why it is wrong where it is."""

from __future__ import annotations

from contextlib import suppress

from enginesmith.export import source_lines
from enginesmith.export.checking import probe_inputs
from enginesmith.export.checking.branches import GuardViolation
from enginesmith.export.checking.comparison import Comparison, Difference
from enginesmith.export.checking.guards import Guard, first_broken
from enginesmith.export.checking.reference_runner import ReferenceRun, ReferenceRunner, Skipped
from enginesmith.export.ranges.axes import STATIC_WAY_OUT, AxisNames, Sizes
from enginesmith.export.sources.base import CannotRun, Trace
from enginesmith_shared.errors import ExportError, InvalidValueError


class GraphMismatch(Exception):
    """This trace is not right across the range, though one made at `retry` might be."""

    def __init__(self, error: ExportError, retry: Sizes) -> None:
        self.error = error
        self.retry = retry


class Checker:
    def __init__(self, comparison: Comparison, trace: Trace, reference: ReferenceRunner, names: AxisNames) -> None:
        self._comparison = comparison
        self._trace = trace
        self._reference = reference
        self._names = names
        self._guards = trace.guards()
        self._branches = [guard for guard in self._guards if guard.is_branch]
        self._rounding = 0.0
        """The largest error where no branch is in question."""
        self.worst_rel_l2 = 0.0
        self._checked: set[tuple[int, ...]] = set()

    @property
    def sizes_checked(self) -> int:
        return len(self._checked)

    def is_checked(self, sizes: Sizes) -> bool:
        return self._reference.key(sizes) in self._checked

    def check_frame(self, label: str, sizes: Sizes, answer: ReferenceRun, *, was_narrowed: bool) -> None:
        """Compare the graph with the model on one of the user's frames.

        At the very sizes that were traced, a difference is no fault of the range.
        """
        if sizes != self._trace.sizes:
            self.check(sizes, answer)
        elif difference := self._difference(sizes, answer):
            raise ExportError(
                f"the exported graph differs from the model on its {label}: {difference.text}"
                + source_lines.where(difference.stack or self._trace.suspect()),
                "the model needs float64, which no target has; rescale it so that float32 will do"
                if was_narrowed
                else "look for NumPy, .item() or state in forward(), or an operator whose ONNX form differs",
            )

    def check(self, sizes: Sizes, answer: ReferenceRun) -> None:
        """Compare the graph with the model at `sizes`; raises `GraphMismatch`."""
        if difference := self._difference(sizes, answer):
            guard = first_broken(self._branches, sizes) or first_broken(self._guards, sizes)
            raise self._mismatch(sizes, answer, difference, guard)

    def check_violation(self, violation: GuardViolation, answer: ReferenceRun) -> None:
        """Compare them at sizes that break a guard.

        Beyond a branch, any error well above rounding means other maths.
        """
        sizes = violation.probe.sizes
        if not violation.guard.is_branch and self.is_checked(sizes):
            return
        difference = self._comparison.difference(answer, self._rounding if violation.guard.is_branch else None)
        if not difference and violation.own_code:
            difference = self._difference_on_noise(answer)
        if difference:
            raise self._mismatch(sizes, answer, difference, violation.guard)
        self._checked.add(self._reference.key(sizes))

    def _difference(self, sizes: Sizes, answer: ReferenceRun) -> Difference | None:
        difference = self._comparison.difference(answer)
        if not difference:
            self._checked.add(self._reference.key(sizes))
            self.worst_rel_l2 = max(self.worst_rel_l2, self._comparison.last_rel_l2)
            if not first_broken(self._branches, sizes):
                self._rounding = max(self._rounding, self._comparison.last_rel_l2)
        return difference

    def _difference_on_noise(self, answer: ReferenceRun) -> Difference | None:
        """Compare them on large noise.

        It counts only if the same noise makes no difference at the traced sizes.
        """
        with suppress(CannotRun, Skipped, InvalidValueError):
            if difference := self._comparison.difference(self._reference.run(probe_inputs.large_noise(answer.inputs))):
                control = self._reference.run(
                    probe_inputs.large_noise(self._reference.answer(self._trace.sizes).inputs)
                )
                if not self._comparison.difference(control):
                    return Difference(f"on large values, {difference.text}")
        return None

    def _mismatch(
        self, sizes: Sizes, answer: ReferenceRun, difference: Difference, guard: Guard | None
    ) -> GraphMismatch:
        names = self._names
        symbols = guard.symbols if guard else self._culprits(sizes)
        message = (
            f"{names.label(symbols)}: at {names.at(sizes, symbols)} the exported graph is wrong ({difference.text})"
        )
        remedy = "compute both cases and choose with torch.where, or prepare one range for each case"
        if guard and guard.is_rounding:
            message += "; a size is rounded from a float, which in a graph is float32 and falls the other way there"
            message += source_lines.where(guard.stack or self._trace.suspect())
            remedy = "compute that size with integers, as in n * 7 // 10, and give interpolate a size and no factor"
        elif guard:
            case = guard.describe({symbol: names.in_python(symbol) for symbol in symbols})
            message += f"; the export kept only the case {case}{source_lines.where(guard.stack)}"
        else:
            fork = self._reference.source.fork(self._reference.inputs(self._trace.sizes), answer.inputs)
            message += source_lines.where(fork or difference.stack or self._trace.suspect())
            if any(sizes[symbol] == 0 for symbol in symbols):
                remedy = "start the range at 1, and treat an empty input outside the model"
            elif not fork:
                remedy = "narrow the range, or make that code mean the same at every size"
        return GraphMismatch(ExportError(message, f"{remedy}, {STATIC_WAY_OUT}"), sizes)

    def _culprits(self, sizes: Sizes) -> list[str]:
        """The one axis that is enough to make the graph wrong, or else all that differ from the traced sizes."""
        traced = self._trace.sizes
        moved = [symbol for symbol, size in sizes.items() if size != traced[symbol]] or list(sizes)
        for symbol in moved:
            with suppress(CannotRun, Skipped):
                if self._comparison.difference(self._reference.answer(traced | {symbol: sizes[symbol]}, keep=False)):
                    return [symbol]
        return moved
