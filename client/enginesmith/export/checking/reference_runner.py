"""Running the source model at chosen sizes, within a budget of bytes and time."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from enginesmith.export.checking import probe_inputs
from enginesmith.export.checking.probe_counts import Placeholder, find_placeholder
from enginesmith.export.ranges.axes import AxisNames, Sizes, all_ranges, sizes_in
from enginesmith.export.sources.base import CannotRun, NoValidInputs, Source, TooLarge, Trace
from enginesmith_shared.errors import InputError, InvalidValueError
from enginesmith_shared.formats.npz import Arrays
from enginesmith_shared.formats.samples import Sample
from enginesmith_shared.formats.signature import Signature
from enginesmith_shared.system.sizes import format_bytes

_RELIABLE_SECONDS = 0.05
"""A shorter run is mostly overhead, and says little about how long a larger one takes."""


@dataclass(frozen=True)
class ProbeBudget:
    bytes: int
    """For the inputs of one probe, and for the largest tensor that it computes."""
    seconds: float
    """For the source model's runs on all probes together, in processor time, which other programs do not add to."""


@dataclass(frozen=True)
class ReferenceRun:
    inputs: Arrays
    outputs: Arrays
    seconds: float


class Skipped(Exception):
    """A probe was not run. The text says why."""


class ReferenceRunner:
    def __init__(self, source: Source, signature: Signature, budget: ProbeBudget) -> None:
        self.source = source
        self.latest_trace: Trace | None = None
        """It tells what a size will cost before it is run."""
        self._signature = signature
        self._symbols = list(all_ranges(signature))
        self._budget = budget
        self._spent = 0.0
        self._slowest: tuple[float, Sizes] | None = None
        self._results: dict[tuple[int, ...], ReferenceRun | CannotRun] = {}
        self._ran: set[tuple[int, ...]] = set()
        self.notices: dict[str, str] = {}
        """By the input that each is about."""

    def key(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[symbol] for symbol in self._symbols)

    def run(self, inputs: Arrays) -> ReferenceRun:
        start = time.perf_counter()
        outputs = self.source.run(inputs)
        return ReferenceRun(inputs, outputs, time.perf_counter() - start)

    def run_frame(self, frame: Sample, earlier: ReferenceRun | None = None) -> ReferenceRun:
        """Run one of the user's frames, which then stands for its sizes unless it is held out."""
        try:
            run = earlier or self.run(frame.inputs)
        except CannotRun as error:
            raise InputError(f"the model fails on its {frame.label}: {error}", "correct those inputs") from error
        if not frame.held_out:
            self._results.setdefault(self.key(sizes_in(self._signature, frame.shapes)), run)
        return run

    def run_values(self, probe: Sample) -> ReferenceRun:
        """Run a probe of values; raises `Skipped`."""
        self._check_time(sizes_in(self._signature, probe.shapes))
        start = time.thread_time()
        try:
            return self.run(probe.inputs)
        except (CannotRun, InvalidValueError) as error:
            raise Skipped(f"the model rejects it: {error}".partition("\n")[0]) from error
        finally:
            self._spent += time.thread_time() - start

    def trace(self, sizes: Sizes, names: AxisNames) -> Trace:
        try:
            inputs = self.answer(sizes).inputs
        except Skipped:
            inputs = probe_inputs.derive(self.source.frames, self._signature, sizes)
        self.latest_trace = self.source.trace(inputs, names)
        return self.latest_trace

    def inputs(self, sizes: Sizes) -> Arrays:
        """Raises `Skipped`."""
        shapes = self._signature.shapes_for(sizes)
        for sample in (*self.source.frames, *self.source.known_probes):
            if sample.shapes == shapes:
                return sample.inputs
        self._check_bytes(sizes)
        is_dense = not self.source.extension
        inputs: Arrays | None = probe_inputs.derive(self.source.frames, self._signature, sizes, new_values=is_dense)
        if inputs is not None and self.source.extension:
            inputs = self.source.extension.make_probe(shapes, inputs)
        if inputs is None:
            raise Skipped("no valid inputs of that size can be made from the frames")
        return inputs

    def answer(self, sizes: Sizes, *, keep: bool = True, required: bool = False) -> ReferenceRun:
        """What the source model gives at `sizes`; raises `CannotRun` or `Skipped`.

        A `required` run is made even if the time is spent.
        """
        key = self.key(sizes)
        result = self._results.get(key) or self._attempt(sizes, required)
        if keep or isinstance(result, CannotRun):
            self._results[key] = result
        if isinstance(result, CannotRun):
            raise result
        self._ran.add(key)
        return result

    def failure(self, sizes: Sizes) -> CannotRun | None:
        """Why the source model cannot run at `sizes`. A size beyond the budget has the benefit of the doubt."""
        try:
            if self.key(sizes) not in self._ran:
                self.answer(sizes, keep=False)
        except CannotRun as error:
            return error
        except Skipped:
            pass
        return None

    def _expected_seconds(self, sizes: Sizes) -> float:
        """Scaled from the slowest run so far."""
        if self._slowest is None:
            return 0
        seconds, slowest = self._slowest
        return seconds * self._work(sizes) / max(self._work(slowest), 1)

    def affords(self, sizes: Sizes) -> bool:
        """Whether `sizes` is within the budget of bytes, which unlike time is the same on every run."""
        return max(self._tensor_bytes(sizes)) <= self._budget.bytes

    def _check_time(self, sizes: Sizes) -> None:
        is_reliable = self._slowest is not None and self._slowest[0] >= _RELIABLE_SECONDS
        if self._spent + (self._expected_seconds(sizes) if is_reliable else 0) >= self._budget.seconds:
            raise Skipped(f"it would pass the budget of {self._budget.seconds:g} s (--probe-seconds)")

    def _attempt(self, sizes: Sizes, required: bool) -> ReferenceRun | CannotRun:
        self._check_bytes(sizes)
        if not required:
            self._check_time(sizes)
        inputs = self.inputs(sizes)
        start = time.thread_time()
        try:
            answer = self._run_refitting(inputs, sizes)
        except (TooLarge, NoValidInputs) as error:
            raise Skipped(str(error).partition("\n")[0]) from error
        except CannotRun as error:
            return type(error)(str(error))  # without its traceback, which would keep the tensors alive
        finally:
            seconds = time.thread_time() - start
            self._spent += seconds
        if self._slowest is None or self._work(sizes) > self._work(self._slowest[1]):
            self._slowest = seconds, sizes
        return answer

    def _run_refitting(self, inputs: Arrays, sizes: Sizes) -> ReferenceRun:
        """Run `inputs`. If the model rejects them, mend a placeholder's count, repeat values, or refit indices."""
        try:
            return self.run(inputs)
        except CannotRun as error:
            if self.source.extension or type(error) is not CannotRun:
                raise
            failure = error
        variants = list(self._placeholder.variants(inputs, self._signature, sizes)) if self._placeholder else []
        for variant in filter(None, variants):
            with suppress(CannotRun):
                return self.run(variant)
        if self._placeholder and None in variants:
            raise NoValidInputs(f"input {self._placeholder.input} is too short for its ids {self._placeholder.id}")
        repeated = probe_inputs.derive(self.source.frames, self._signature, sizes, new_values=False)
        if extended := [name for name, array in inputs.items() if not np.array_equal(array, repeated[name], True)]:
            with suppress(CannotRun):
                answer = self.run(repeated)
                reason = str(failure).partition("\n")[0]
                for name in extended:
                    self.notices.setdefault(
                        name,
                        f"the model rejects input {name} with new values up to {inputs[name].max()} ({reason}), so "
                        "probes repeat the frames' values there; --input-values states the greatest that it takes",
                    )
                return answer
        refitted = probe_inputs.refit_indices(repeated, self.source.frames, self._signature, sizes)
        if refitted is None:
            raise failure
        return self.run(refitted)

    @cached_property
    def _placeholder(self) -> Placeholder | None:
        def runs(inputs: Arrays) -> bool:
            with suppress(CannotRun):
                return bool(self.run(inputs))
            return False

        return find_placeholder(self.source.frames[0].inputs, runs)

    def _tensor_bytes(self, sizes: Sizes) -> list[int]:
        return [
            probe_inputs.input_bytes(self._signature, sizes),
            *(self.latest_trace.tensor_bytes(sizes) if self.latest_trace else ()),
        ]

    def _work(self, sizes: Sizes) -> int:
        return sum(self._tensor_bytes(sizes))

    def _check_bytes(self, sizes: Sizes) -> None:
        if (needed := max(self._tensor_bytes(sizes))) > self._budget.bytes:
            budget = format_bytes(self._budget.bytes)
            raise Skipped(f"it needs {format_bytes(needed)}, over the budget of {budget} (--probe-bytes)")
