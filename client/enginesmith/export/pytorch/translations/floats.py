"""Functions of floats that keep their digits at very large and very small arguments, and on the axes."""

from __future__ import annotations

import math
from typing import Any

from enginesmith.export.pytorch.translations.base import aten, constant, like, op, signbit

_SCAN_STEPS = 24
"""Enough doublings for an axis of 2**24."""
_FRACTION_TERMS = 16


def _log_sigmoid(self: Any) -> Any:
    return op.Neg(op.Softplus(op.Neg(self)))


def _log(self: Any) -> Any:
    """Runtimes flush the sigmoid of -18 to zero, so its logarithm is taken in one step."""
    producer = self.producer()
    return _log_sigmoid(producer.inputs[0]) if producer is not None and producer.op_type == "Sigmoid" else op.Log(self)


def _log1p(self: Any) -> Any:
    """Near zero it is 2 atanh(x / (2 + x)), in which x is never added to 1."""
    two = like(2, self)
    near_zero = op.Mul(two, op.Atanh(op.Div(self, op.Add(two, self))))
    return op.Where(op.Less(op.Abs(self), like(0.5, self)), near_zero, op.Log(op.Add(self, like(1, self))))


def _expm1(self: Any) -> Any:
    """Near zero it is 2 exp(x / 2) sinh(x / 2), from which 1 is never subtracted."""
    limit = like(0.5, self)
    half = op.Mul(op.Clip(self, op.Neg(limit), limit), limit)
    near_zero = op.Mul(op.Mul(op.Exp(half), op.Sinh(half)), like(2, self))
    return op.Where(op.Less(op.Abs(self), limit), near_zero, op.Sub(op.Exp(self), like(1, self)))


def _erfcx_tail(self: Any) -> Any:
    """exp(x * x) * erfc(x) for x of 2 or more, by its continued fraction."""
    x = op.Max(self, like(2, self))
    fraction = x
    for term in range(_FRACTION_TERMS, 0, -1):
        fraction = op.Add(x, op.Div(like(term / 2, self), fraction))
    return op.Div(like(1 / math.sqrt(math.pi), self), fraction)


def _erfc(self: Any) -> Any:
    tail = op.Mul(_erfcx_tail(self), op.Exp(op.Neg(op.Mul(self, self))))
    return op.Where(op.Greater(self, like(2, self)), tail, op.Sub(like(1, self), op.Erf(self)))


def _erfcx(self: Any) -> Any:
    body = op.Mul(op.Exp(op.Mul(self, self)), op.Sub(like(1, self), op.Erf(self)))
    return op.Where(op.Greater(self, like(2, self)), _erfcx_tail(self), body)


def _logaddexp(self: Any, other: Any, base: float = math.e) -> Any:
    scale = like(math.log(base), self)
    gap = op.Where(op.Equal(self, other), like(0, self), op.Abs(op.Sub(self, other)))  # equal infinities have none
    return op.Add(op.Max(self, other), op.Div(op.Softplus(op.Neg(op.Mul(gap, scale))), scale))


def _logaddexp2(self: Any, other: Any) -> Any:
    return _logaddexp(self, other, 2.0)


def _logcumsumexp(self: Any, dim: int) -> Any:
    """A scan by doubling. Shifting by the axis's maximum instead would lose every entry before a much larger one."""
    if len(self.shape) == 0:
        return op.Identity(self)
    length, axes, lowest = self.shape[dim], constant([dim]), like(self.dtype.min, self)
    total = op.Max(self, lowest)
    for step in range(max(length - 1, 0).bit_length() if isinstance(length, int) else _SCAN_STEPS):
        size = op.Gather(op.Shape(self), axes)
        shift = op.Min(constant([2**step]), size)
        padded = op.Pad(total, op.Concat(shift, constant([0]), axis=0), lowest, axes)
        earlier = op.Slice(padded, constant([0]), size, axes)
        total = op.Add(op.Max(total, earlier), op.Softplus(op.Neg(op.Abs(op.Sub(total, earlier)))))
    return op.Where(op.Equal(total, lowest), like(-math.inf, self), total)


def _atan2(self: Any, other: Any) -> Any:
    height, width = op.Abs(self), op.Abs(other)
    # Two zeros or two infinities have no quotient.
    slope = op.Where(op.Equal(height, width), op.Sign(height), op.Div(height, width))
    angle = op.Atan(slope)
    angle = op.Where(signbit(other), op.Sub(like(math.pi, self), angle), angle)
    return op.Where(signbit(self), op.Neg(angle), angle)


def _hypot(self: Any, other: Any) -> Any:
    """Scaled by the longer side, so that no square overflows or vanishes."""
    longer, shorter = op.Max(op.Abs(self), op.Abs(other)), op.Min(op.Abs(self), op.Abs(other))
    ratio = op.Where(op.Equal(longer, shorter), like(1, self), op.Div(shorter, longer))
    return op.Mul(longer, op.Sqrt(op.Add(like(1, self), op.Mul(ratio, ratio))))


TRANSLATIONS: dict[Any, Any] = {
    **dict.fromkeys([aten.expm1.default, aten.special_expm1.default], _expm1),
    **dict.fromkeys([aten.erfc.default, aten.special_erfc.default], _erfc),
    aten.atan2.default: _atan2,
    aten.hypot.default: _hypot,
    aten.log.default: _log,
    aten.log1p.default: _log1p,
    aten.log_sigmoid.default: _log_sigmoid,
    aten.logaddexp.default: _logaddexp,
    aten.logaddexp2.default: _logaddexp2,
    aten.logcumsumexp.default: _logcumsumexp,
    aten.special_erfcx.default: _erfcx,
}
