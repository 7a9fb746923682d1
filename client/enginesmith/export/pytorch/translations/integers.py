"""Integer arithmetic that stays exact. The exporter divides in float32, and ONNX Runtime reduces in float64."""

from __future__ import annotations

import functools
import math
from typing import Any

import onnx_ir as ir

from enginesmith.export.pytorch.translations.base import aten, constant, is_integer, like, op

_HALF = 2**32
_EXPONENT_BITS = 6
_LONGEST_PRODUCT = 64


def _divide(self: Any, other: Any, rounding_mode: str | None = None) -> Any:
    other = like(other, self)
    if rounding_mode == "floor":
        return _floor_divide(self, other)
    if not is_integer(self):
        quotient = op.Div(self, other)
        return op.Mul(op.Floor(op.Abs(quotient)), op.Sign(quotient)) if rounding_mode else quotient
    if rounding_mode:
        return op.Div(self, other)
    return op.Div(op.Cast(self, to=ir.DataType.FLOAT), op.Cast(other, to=ir.DataType.FLOAT))


def _floor_divide(self: Any, other: Any) -> Any:
    """As PyTorch does, a float is divided after its remainder is taken off: 1 // 0.1 is 9."""
    other, zero = like(other, self), like(0, self)
    if is_integer(self):
        quotient = op.Div(self, other)
        left = op.Sub(self, op.Mul(quotient, other))
    else:
        left = op.Mod(self, other, fmod=1)
        quotient = op.Where(op.Equal(other, zero), op.Div(self, other), op.Round(op.Div(op.Sub(self, left), other)))
    if not self.dtype.is_signed():
        return quotient
    return op.Sub(quotient, op.Cast(_signs_differ(left, other, zero), to=self.dtype))


def _remainder(self: Any, other: Any) -> Any:
    typed = self if isinstance(self, ir.Value) else other
    self, other = like(self, typed), like(other, typed)
    if is_integer(typed):
        return op.Mod(self, other)
    left = op.Mod(self, other, fmod=1)
    return op.Where(_signs_differ(left, other, like(0, typed)), op.Add(left, other), left)


def _signs_differ(left: Any, divisor: Any, zero: Any) -> Any:
    return op.Or(
        op.And(op.Less(left, zero), op.Greater(divisor, zero)), op.And(op.Greater(left, zero), op.Less(divisor, zero))
    )


def _accumulated(self: Any, dtype: int | None) -> tuple[Any, ir.DataType]:
    """The tensor in the type that PyTorch accumulates it in, and that type."""
    widest = self.dtype if self.dtype.is_floating_point() else ir.DataType.INT64
    wanted = widest if dtype in (None, -1) else ir.DataType(dtype)
    return (self if wanted == self.dtype else op.Cast(self, to=wanted)), wanted


def _may_pass_32_bits(self: Any) -> bool:
    producer = self.producer()
    source = producer.inputs[0] if producer is not None and producer.op_type == "Cast" else self
    return source.dtype is None or source.dtype.is_floating_point() or source.dtype.bitwidth > 32


def _sum(self: Any, dim: Any = None, keepdim: bool = False, dtype: int | None = -1) -> Any:
    terms, wanted = _accumulated(self, dtype)
    if len(self.shape) == 0:
        return op.Identity(terms)
    axes = None if dim in (None, [], ()) else constant([dim] if isinstance(dim, int) else dim)
    if wanted != ir.DataType.INT64 or not _may_pass_32_bits(self):
        return op.ReduceSum(terms, axes, keepdims=keepdim)
    high = op.Div(terms, constant(_HALF))
    low = op.Sub(terms, op.Mul(high, constant(_HALF)))
    high, low = (op.ReduceSum(part, axes, keepdims=keepdim) for part in (high, low))
    return op.Add(op.Mul(high, constant(_HALF)), low)


def _sum_all(self: Any, dtype: int | None = -1) -> Any:
    return _sum(self, dtype=dtype)


def _cumsum(self: Any, dim: int, dtype: int | None = -1) -> Any:
    terms, _ = _accumulated(self, dtype)
    return op.CumSum(terms, constant(dim)) if len(self.shape) else op.Identity(terms)


def _product(self: Any, dim: int, keepdim: bool = False, dtype: int | None = -1) -> Any:
    factors, wanted = _accumulated(self, dtype)
    return _multiplied(factors, wanted, dim, self.shape[dim], keepdim) if len(self.shape) else op.Identity(factors)


def _product_all(self: Any, dtype: int | None = -1) -> Any:
    factors, wanted = _accumulated(self, dtype)
    length = math.prod(self.shape) if self.shape.is_static() else None
    return _multiplied(op.Reshape(factors, constant([-1])), wanted, 0, length, False)


def _multiplied(factors: Any, dtype: ir.DataType, dim: int, length: Any, keepdim: bool) -> Any:
    if dtype != ir.DataType.INT64 or not isinstance(length, int) or not 0 < length <= _LONGEST_PRODUCT:
        return op.ReduceProd(factors, constant([dim]), keepdims=keepdim)
    parts = (op.Gather(factors, constant([index] if keepdim else index), axis=dim) for index in range(length))
    return functools.reduce(op.Mul, parts)


def _power(self: Any, exponent: Any) -> Any:
    typed: Any = self if isinstance(self, ir.Value) else exponent
    if typed.dtype.is_floating_point():
        return op.Pow(like(self, typed), like(exponent, typed))
    if isinstance(self, float) or isinstance(exponent, float):
        return op.Pow(*(op.Cast(each, to=ir.DataType.FLOAT) for each in (self, exponent)))
    base, one = op.Cast(like(self, typed), to=ir.DataType.INT64), constant(1)
    if isinstance(exponent, ir.Value):
        result = _power_by_tensor(base, op.Cast(exponent, to=ir.DataType.INT64))
    else:
        result = base if exponent else op.Add(op.Mul(base, constant(0)), one)
        for bit in f"{exponent:b}"[1:]:
            result = op.Mul(op.Mul(result, result), base) if bit == "1" else op.Mul(result, result)
    return op.Cast(result, to=ir.DataType.INT64 if typed.dtype == ir.DataType.BOOL else typed.dtype)


def _power_by_tensor(base: Any, exponent: Any) -> Any:
    """Square and multiply. An exponent beyond 63 overflows unless the base is -1, 0 or 1, so only its parity counts."""
    one, two = constant(1), constant(2)
    size = op.Abs(exponent)
    bits = op.Min(size, op.Add(op.Mod(size, two), constant(2**_EXPONENT_BITS - 2)))
    result, square = one, base
    for _ in range(_EXPONENT_BITS):
        result = op.Mul(result, op.Add(op.Mul(op.Mod(bits, two), op.Sub(square, one)), one))
        bits, square = op.Div(bits, two), op.Mul(square, square)
    is_fraction = op.And(op.Less(exponent, constant(0)), op.Not(op.Equal(op.Abs(base), one)))
    return op.Where(is_fraction, constant(0), result)


TRANSLATIONS: dict[Any, Any] = {
    **dict.fromkeys([aten.div.Tensor_mode, aten.div.Scalar_mode], _divide),
    **dict.fromkeys([aten.floor_divide.default, aten.floor_divide.Scalar], _floor_divide),
    **dict.fromkeys([aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor], _remainder),
    **dict.fromkeys([aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar], _power),
    aten.sum.default: _sum_all,
    aten.sum.dim_IntList: _sum,
    aten.cumsum.default: _cumsum,
    aten.prod.default: _product_all,
    aten.prod.dim_int: _product,
}
