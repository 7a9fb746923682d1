"""`len`, `int`, `float` and `math.sqrt` that keep a size symbolic, where Python's would make it a constant."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

Namespace = dict[str, Any]
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _sqrt(value: Any) -> Any:
    return torch.sym_sqrt(value) if isinstance(value, _SYMBOLIC) else math.sqrt(value)  # type: ignore[attr-defined]


class _Conversion(type):
    """Converts when called, and is still the built-in type to `isinstance`."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.__bases__[0])

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        builtin = cls.__bases__[0]
        if args and isinstance(args[0], _SYMBOLIC):
            return torch.sym_int(args[0]) if builtin is int else torch.sym_float(args[0])
        return builtin(*args, **kwargs)


class _Math:
    sqrt = staticmethod(_sqrt)

    def __getattr__(self, name: str) -> Any:
        return getattr(math, name)


_BUILTINS = {"len": _len, "int": _Conversion("int", (int,), {}), "float": _Conversion("float", (float,), {})}


@contextmanager
def symbolic_python(namespaces: Sequence[Namespace]) -> Iterator[None]:
    """Shadow those names in the given modules' globals only, so that PyTorch's own code is left alone."""
    with ExitStack() as stack:
        for namespace in namespaces:
            shadows: Namespace = {name: value for name, value in _BUILTINS.items() if name not in namespace}
            shadows |= {name: _Math() for name, value in namespace.items() if value is math}
            shadows |= {name: _sqrt for name, value in namespace.items() if value is math.sqrt}
            stack.enter_context(mock.patch.dict(namespace, shadows))
        yield
