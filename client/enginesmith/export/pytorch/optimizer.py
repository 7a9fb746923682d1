"""Keeping the exporter's graph optimiser from changing the maths.

Its rules drop `x + c` for any c within 1e-8 of zero, and `x * c` for any c within 1e-5 of one. That deletes the
epsilon of a normalisation, which no probe notices and which turns a constant row into NaN.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from onnxscript.rewriter import pattern

from enginesmith.export.pytorch import private


def _exact_rule(operator: str, neutral: int) -> Any:
    def target(op: Any, x: Any) -> Any:
        return getattr(op, operator)(x, pattern.Constant(neutral, rel_tol=0, abs_tol=0))

    return pattern.RewriteRule(target, lambda op, x, **_: op.Identity(x))


def exact_rewrites() -> AbstractContextManager[object]:
    neutral = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
    return private.replacing_no_op_rules([_exact_rule(*each) for each in neutral.items()])
