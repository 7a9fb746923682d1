"""Keeping the exporter's graph optimiser from changing the maths.

Its rules drop `x + c` for any c within 1e-8 of zero, and `x * c` for any c within 1e-5 of one. That deletes the
epsilon of a normalisation, which no probe notices and which turns a constant row into NaN.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from onnxscript import rewriter
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules.common import _no_op


def _exact_rule(operator: str, neutral: int) -> Any:
    def target(op: Any, x: Any) -> Any:
        return getattr(op, operator)(x, pattern.Constant(neutral, rel_tol=0, abs_tol=0))

    return pattern.RewriteRule(target, lambda op, x, **_: op.Identity(x))


def exact_rewrites() -> AbstractContextManager[object]:
    rules = (
        *(_exact_rule(operator, neutral) for operator, neutral in {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.items()),
        _no_op.dropout_zero_rule,
        _no_op.dropout_inference_rule,
        *(rule for rule in rewriter._DEFAULT_REWRITE_RULES if rule not in _no_op.rules.rules),
    )
    return mock.patch.object(rewriter, "_DEFAULT_REWRITE_RULES", rules)
