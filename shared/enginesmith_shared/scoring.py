"""How close one set of outputs is to another, and how close is close enough."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from enginesmith_shared.formats.npz import Array
from enginesmith_shared.formats.records import Record
from enginesmith_shared.precisions import PRECISIONS


class Tolerance(Record):
    """A float output passes when it meets every limit. Integers and bools must be equal."""

    rel_l2: float
    cosine: float
    max_rel_error: float
    """The worst element's error over the reference's largest magnitude, so that a few wild values cannot hide."""
    max_error: float | None = None
    """The same, in the output's own units."""
    noise: float = 1e-6
    """Errors no larger than this pass where the whole reference is no larger either: it is zero but for rounding."""


TOLERANCES = {name: Tolerance(**info.limits) for name, info in PRECISIONS.items()}


class Score(Record):
    """The figures are absent where the arrays could not be compared."""

    name: str
    passed: bool
    problem: str | None = None
    max_error: float | None = None
    rel_l2: float | None = None
    cosine: float | None = None
    mismatches: int | None = None
    """Unequal elements, for integers and bools."""


def score_outputs(expected: Mapping[str, Array], actual: Mapping[str, Array], tolerance: Tolerance) -> list[Score]:
    return [
        score(name, want, actual[name], tolerance)
        if name in actual
        else Score(name=name, passed=False, problem="the output is missing")
        for name, want in expected.items()
    ]


def score(name: str, expected: Array, actual: Array, tolerance: Tolerance) -> Score:
    if expected.shape != actual.shape:
        return Score(name=name, passed=False, problem=f"shape {list(actual.shape)}, expected {list(expected.shape)}")
    if _is_exact(expected) != _is_exact(actual):
        return Score(name=name, passed=False, problem=f"type {actual.dtype.name}, expected {expected.dtype.name}")
    if _is_exact(expected):
        wrong = int(np.count_nonzero(expected != actual))
        problem = f"{wrong} of {expected.size} values differ" if wrong else None
        return Score(name=name, passed=not wrong, problem=problem, mismatches=wrong)
    want, got = expected.astype(np.float64).ravel(), actual.astype(np.float64).ravel()
    finite = np.isfinite(want) & np.isfinite(got)
    if not finite.all():
        if problem := _non_finite_problem(want[~finite], got[~finite]):
            return Score(name=name, passed=False, problem=problem)
        want, got = want[finite], got[finite]
    return _score_finite(name, want, got, tolerance)


def _is_exact(array: Array) -> bool:
    return array.dtype.kind in "biu"


def _non_finite_problem(want: Array, got: Array) -> str | None:
    if new := np.count_nonzero(np.isnan(got) & ~np.isnan(want)):
        return f"{new} new NaN values"
    if new := np.count_nonzero(np.isinf(got) & (got != want)):
        return f"{new} new infinite values"
    if lost := np.count_nonzero(np.isfinite(got)):
        return f"{lost} values are finite where the reference is NaN or infinite"
    return None


def _score_finite(name: str, want: Array, got: Array, tolerance: Tolerance) -> Score:
    error = got - want
    worst, scale = float(np.abs(error).max(initial=0)), float(np.abs(want).max(initial=0))
    want_norm, got_norm = float(np.linalg.norm(want)), float(np.linalg.norm(got))
    if worst == 0:
        return Score(name=name, passed=True, max_error=0, rel_l2=0, cosine=1)
    if want_norm == 0 or max(scale, worst) <= tolerance.noise:
        problem = None if worst <= tolerance.noise else f"max error {worst:.3g} where the reference is zero"
        return Score(name=name, passed=not problem, problem=problem, max_error=worst)
    rel_l2 = float(np.linalg.norm(error)) / want_norm
    cosine = min(1.0, float(want @ got) / (want_norm * got_norm)) if got_norm else 0.0
    if rel_l2 > tolerance.rel_l2:
        problem = f"relative L2 {rel_l2:.3g} exceeds {tolerance.rel_l2:g}"
    elif cosine < tolerance.cosine:
        problem = f"cosine {cosine:.6f} is below {tolerance.cosine:g}"
    elif worst > tolerance.max_rel_error * scale:
        problem = f"max error {worst:.3g} exceeds {tolerance.max_rel_error:g} of the largest value, {scale:.3g}"
    elif tolerance.max_error is not None and worst > tolerance.max_error:
        problem = f"max error {worst:.3g} exceeds {tolerance.max_error:g}"
    else:
        problem = None
    return Score(name=name, passed=not problem, problem=problem, max_error=worst, rel_l2=rel_l2, cosine=cosine)
