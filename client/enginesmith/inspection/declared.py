"""An axis as the exporter declared it, in Python: `int(1.5 * n)`, not `TruncToInt(1.5*ToFloat(n))`."""

from __future__ import annotations

import ast
from collections.abc import Collection

_FUNCTIONS = {
    "CeilToInt": "ceil", "FloorToInt": "floor", "Max": "max", "Min": "min", "RoundToInt": "round", "TruncToInt": "int",
}  # fmt: skip
_OPERATORS = {"FloatTrueDiv": ast.Div(), "IntTrueDiv": ast.Div(), "Mod": ast.Mod(), "PythonMod": ast.Mod()}


class _Python(ast.NodeTransformer):
    def __init__(self, symbols: Collection[str]) -> None:
        self._symbols = symbols

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self._symbols:
            raise ValueError(node.id)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = ast.unparse(node.func)
        arguments: list[ast.expr] = [self.visit(argument) for argument in node.args]
        if name == "ToFloat" and arguments:
            return arguments[0]
        if name in _OPERATORS:
            left, right = arguments
            return ast.BinOp(left, _OPERATORS[name], right)
        return ast.Call(ast.Name(_FUNCTIONS.get(name, name)), arguments, [])


def in_python(axis: int | str | None, symbols: Collection[str]) -> int | str | None:
    """None for an axis with a name that the exporter made up, as for a size that data sets. Nothing is evaluated."""
    if not isinstance(axis, str) or axis in symbols:
        return axis
    try:
        return ast.unparse(_Python(symbols).visit(ast.parse(axis, mode="eval")))
    except (SyntaxError, ValueError, RecursionError):
        return None
