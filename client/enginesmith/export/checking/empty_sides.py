"""Checking the graph on the side of `if no rows:` that the trace did not take."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from enginesmith.export import source_lines
from enginesmith.export.checking.comparison import Comparison
from enginesmith.export.checking.probe_values import is_whole, value_probes
from enginesmith.export.checking.reference_runner import ReferenceRunner
from enginesmith.export.sources.base import CannotRun
from enginesmith_shared.errors import ExportError, InvalidValueError
from enginesmith_shared.formats.npz import Arrays
from enginesmith_shared.formats.signature import Signature

_STEPS_TO_A_JUMP = 4


def check_empty_sides(
    tests: Sequence[source_lines.Step], reference: ReferenceRunner, comparison: Comparison, signature: Signature
) -> None:
    """Find inputs that take each test both ways, and compare the graph with the model there. Raises `ExportError`."""
    sides: dict[source_lines.Step, set[object]] = {test: set() for test in tests}
    for inputs in _candidates(reference, signature):
        if all(len(each) > 1 for each in sides.values()):
            return
        try:
            steps = [step for step, _ in itertools.groupby(reference.source.steps(inputs))]
        except CannotRun:
            continue
        taken = {(step, tuple(steps[at : at + _STEPS_TO_A_JUMP])) for at, step in enumerate(steps) if step in sides}
        if not (new := [test for test, side in taken if side not in sides[test]]):
            continue
        try:
            difference = comparison.difference(reference.run(inputs))
            problem = difference and difference.text
        except InvalidValueError as error:
            problem = error.message
        if problem:
            raise ExportError(
                f"the model does something else where it selects no rows, and the graph is wrong there ({problem})"
                + source_lines.where([min(new, key=steps.index)[0]]),
                "make the other side right for no rows too, with the same shapes and types, and drop this test",
            )
        for test, side in taken:
            sides[test].add(side)
    if unseen := [line for (line, _), seen in sides.items() if len(seen) < 2]:
        raise ExportError(
            "the model asks whether it selected any rows, and no frame or probe takes both sides of that test"
            + source_lines.where(unseen[:1]),
            "return a frame that gives rows there and one that gives none from get_fwd_args(), or drop the test",
        )


def _candidates(reference: ReferenceRunner, signature: Signature) -> Iterator[Arrays]:
    source = reference.source
    yield from (frame.inputs for frame in (*source.frames, *source.held_out))
    yield from (probe.sample.inputs for probe in value_probes(source.frames, signature))
    example = source.frames[0].inputs
    for extreme in (np.min, np.max):
        yield {name: np.full_like(each, extreme(each)) if each.size else each for name, each in example.items()}
    for scale in (-32, 32):
        yield {name: each if is_whole(each) else np.asarray(np.abs(each) * scale) for name, each in example.items()}
