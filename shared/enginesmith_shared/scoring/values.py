"""Scoring one output whose elements are in place: as a whole, by channel, and by row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from enginesmith_shared.formats.npz import Array
from enginesmith_shared.scoring.records import Score, Tolerance

_FEW_CHANNELS = 128
"""Up to this many channels may each mean something else, as a box's do. More are features of one kind."""
_SMALL_CHANNEL = 0.1
_FLAT_ROW = 0.05
"""A row whose spread is below this share of its size is flat, and its spread is mostly rounding."""


@dataclass(frozen=True)
class Channels:
    """The usual and the largest magnitude of each channel along one axis, over all the samples."""

    axis: int
    scale: Array
    peak: Array

    @classmethod
    def of(cls, references: Sequence[Array]) -> list[Channels]:
        """For the last axis and for axis 1, where their length is the same in every sample."""
        arrays = [each for each in references if each.size and each.ndim > 1 and not is_exact(each)]
        if len({each.ndim for each in arrays}) != 1:
            return []
        axes = [axis for axis in {1, arrays[0].ndim - 1} if len({each.shape[axis] for each in arrays}) == 1]
        return [cls._along(arrays, axis) for axis in sorted(axes) if arrays[0].shape[axis] > 1]

    @classmethod
    def _along(cls, arrays: Sequence[Array], axis: int) -> Channels:
        squares, counts, peak = np.zeros((3, arrays[0].shape[axis]))
        for array in arrays:
            rows = _rows(np.nan_to_num(array.astype(np.float64), nan=0, posinf=0, neginf=0), axis)
            squares += np.einsum("ij,ij->j", rows, rows)
            counts += np.count_nonzero(rows, axis=0)  # a channel after a ReLU is as large as it is when it fires
            peak = np.maximum(peak, np.abs(rows).max(0))
        scale = np.sqrt(squares / np.maximum(counts, 1))
        overall = float(np.sqrt(squares.sum() / max(counts.sum(), 1)))
        # A channel that is nearly dead has the errors of its neighbours, and is held to their size.
        typical = max(float(np.median(scale)), overall / 1000)
        floor = min(typical, _SMALL_CHANNEL) if len(scale) <= _FEW_CHANNELS else overall
        return cls(axis, np.maximum(scale, floor), np.maximum(peak, floor))


def is_exact(array: Array) -> bool:
    return array.dtype.kind in "biu"


def score_values(
    name: str, expected: Array, actual: Array, tolerance: Tolerance, channels: Sequence[Channels], margin: float
) -> Score:
    """`margin` is the share of a row's spread within which two of its values tie for the top."""
    if expected.shape != actual.shape:
        return Score(name=name, passed=False, problem=f"shape {list(actual.shape)}, expected {list(expected.shape)}")
    if is_exact(expected) != is_exact(actual):
        return Score(name=name, passed=False, problem=f"type {actual.dtype.name}, expected {expected.dtype.name}")
    known = Score(name=name, passed=True, compared=expected.size)
    if is_exact(expected):
        wrong = int(np.count_nonzero(expected != actual))
        problem = f"{wrong} of {expected.size} values differ" if wrong else None
        return _judged(known, problem, mismatches=wrong, top1=1 - wrong / expected.size if expected.size else None)
    want, got = expected.astype(np.float64), actual.astype(np.float64)
    finite = np.isfinite(want) & np.isfinite(got)
    if not finite.all():
        if problem := _non_finite_problem(want[~finite], got[~finite]):
            return _judged(known, problem)
        want, got = np.where(finite, want, 0), np.where(finite, got, 0)
    error = got - want
    worst, peak = float(np.abs(error).max(initial=0)), float(np.abs(want).max(initial=0))
    channels = [each for each in channels if want.size and want.shape[each.axis : each.axis + 1] == each.scale.shape]
    if worst == 0:
        return _judged(known, None, max_error=0.0, rel_l2=0.0, cosine=1.0, top1=1.0 if channels else None)
    if peak == 0 or max(peak, worst) <= tolerance.noise:
        problem = None if worst <= tolerance.noise else f"max error {worst:.3g} where the reference is zero"
        return _judged(known, problem, max_error=worst)
    figures = {"max_error": worst}
    problems = list(_whole(want, got, error, peak, tolerance, figures))
    if channels:
        # Classes lie along axis 1 of an image, and along the last axis of anything else.
        axis = channels[0 if want.ndim > 3 else -1].axis
        problems += _by_row(_rows(want, axis), _rows(error, axis), tolerance, margin, figures)
    for each in channels:
        problems += _by_channel(_rows(error, each.axis), each, tolerance, figures)
    return _judged(known, next(iter(problems), None), **figures)


def _judged(score: Score, problem: str | None, **figures: float | None) -> Score:
    return score.model_copy(update={"passed": problem is None, "problem": problem, **figures})


def _rows(array: Array, axis: int) -> Array:
    return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def _non_finite_problem(want: Array, got: Array) -> str | None:
    if new := np.count_nonzero(np.isnan(got) & ~np.isnan(want)):
        return f"{new} new NaN values"
    if new := np.count_nonzero(np.isinf(got) & (got != want)):
        return f"{new} new infinite values"
    if lost := np.count_nonzero(np.isfinite(got)):
        return f"{lost} values are finite where the reference is NaN or infinite"
    return None


def _whole(
    want: Array, got: Array, error: Array, peak: float, tolerance: Tolerance, figures: dict[str, float]
) -> Iterator[str]:
    want_norm, got_norm, worst = float(np.linalg.norm(want)), float(np.linalg.norm(got)), figures["max_error"]
    rel_l2 = figures["rel_l2"] = float(np.linalg.norm(error)) / want_norm
    cosine = figures["cosine"] = min(1.0, float(np.vdot(want, got)) / (want_norm * got_norm)) if got_norm else 0.0
    if rel_l2 > tolerance.rel_l2:
        yield f"relative L2 {rel_l2:.3g} exceeds {tolerance.rel_l2:g}"
    if cosine < tolerance.cosine:
        yield f"cosine {cosine:.6f} is below {tolerance.cosine:g}"
    if worst > tolerance.max_rel_error * peak:
        yield f"max error {worst:.3g} exceeds {tolerance.max_rel_error:g} of the largest value, {peak:.3g}"
    if tolerance.max_error is not None and worst > tolerance.max_error:
        yield f"max error {worst:.3g} exceeds {tolerance.max_error:g}"


def _by_row(want: Array, error: Array, tolerance: Tolerance, margin: float, figures: dict[str, float]) -> Iterator[str]:
    """An offset that a row's values share, as logits do, is no signal, and hides their errors."""
    spread = np.maximum(want.std(1), _FLAT_ROW * np.sqrt(np.mean(want * want, 1)))
    usual = float(np.sqrt(np.mean(spread * spread)))
    errors = error.std(1)
    centred = figures["centred_rel_l2"] = float(np.sqrt(np.mean(errors * errors))) / usual
    lost = want.max(1) - np.take_along_axis(want, (want + error).argmax(1)[:, None], 1)[:, 0]
    changed = int(np.count_nonzero(lost))
    figures["top1"] = 1 - changed / len(want)
    clear = int(np.count_nonzero(lost > margin * np.maximum(spread, usual)))
    if clear > allowed_flips(len(want), tolerance):
        yield (
            f"the top value moves in {changed} of {len(want)} rows, {clear} of them with no tie: "
            f"top-1 agreement {figures['top1']:.1%} is below {tolerance.top1:.1%}"
        )
    if centred > tolerance.centred_rel_l2:
        yield f"with each row's mean removed, relative L2 {centred:.3g} exceeds {tolerance.centred_rel_l2:g}"
    relative = errors / np.maximum(spread, usual)
    if relative.max() > (limit := max(tolerance.max_rel_error, tolerance.centred_rel_l2)):
        yield f"with its mean removed, row {relative.argmax()} has relative L2 {relative.max():.3g}, over {limit:g}"


def allowed_flips(count: int, tolerance: Tolerance) -> float:
    """How many of `count` winners may change. Among a few, one flip says nothing of the rate."""
    return (1 - tolerance.top1) * count + (tolerance.top1 < 1)


def _by_channel(error: Array, channels: Channels, tolerance: Tolerance, figures: dict[str, float]) -> Iterator[str]:
    """Large channels, such as a box's pixels, hide the errors of small ones, such as its score."""
    relative = np.sqrt(np.mean(error * error, 0)) / channels.scale
    figures["channel_rel_l2"] = max(float(relative.max()), figures.get("channel_rel_l2", 0))
    are_few = len(relative) <= _FEW_CHANNELS
    # The worst of thousands of channels, over a few rows, is as wild as the worst element.
    limit = tolerance.channel_rel_l2 * (1 if are_few else 2)
    if relative.max() > limit:
        where = f"channel {relative.argmax()} of axis {channels.axis}"
        yield f"{where} has relative L2 {relative.max():.3g}, over {limit:g}"
    worst = np.abs(error).max(0)
    channel = int((worst / channels.peak).argmax())
    if are_few and worst[channel] > (limit := max(tolerance.max_rel_error, limit)) * channels.peak[channel]:
        yield (
            f"channel {channel} of axis {channels.axis} has max error {worst[channel]:.3g}, "
            f"over {limit:g} of its largest value, {channels.peak[channel]:.3g}"
        )
