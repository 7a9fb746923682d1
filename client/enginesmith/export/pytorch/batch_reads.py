"""A batch size that the model reads from its coordinates, as in `int(coords[:, 0].max()) + 1`.

An engine's shapes cannot follow a value. Where every sample gives the same number, the trace is given that number,
and the engine checks on each run that it still holds.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

_READS = ("item", "tolist", "__int__", "__index__")
_KEEPING = ("max", "amax", "int", "long", "to", "type", "cpu", "detach", "add", "__add__")
"""What leads from the column of batch indices to a batch size."""
_LIBRARIES = ("torch", "spconv", "enginesmith")


class Place(NamedTuple):
    """Where the user's code turns a tensor into a number."""

    file: str
    line: int
    method: str


class RecordReads(TorchFunctionMode):
    """Calls `on_read` with the place, the number, and whether it comes from the first column of a matrix."""

    def __init__(self, on_read: Callable[[Place, int, bool], None]) -> None:
        super().__init__()
        self._on_read = on_read
        self._from_column: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name, is_from_column = getattr(func, "__name__", ""), bool(args) and id(args[0]) in self._from_column
        if type(result) is int and (place := _place_of(func)):
            self._on_read(place, result, is_from_column)
        elif (is_from_column and name in _KEEPING) or (name == "__getitem__" and _is_first_column(*args)):
            self._from_column[id(result)] = result
        return result


class ReplayReads(TorchFunctionMode):
    """Calls `on_read` with each tensor that is read, and the number that stands in for it."""

    def __init__(self, values: Mapping[Place, int], on_read: Callable[[torch.Tensor, int], None]) -> None:
        super().__init__()
        self._values = values
        self._on_read = on_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place = _place_of(func)
        if place is None or place not in self._values:
            return func(*args, **kwargs or {})
        self._on_read(args[0], self._values[place])
        return self._values[place]


def _is_first_column(tensor: torch.Tensor, key: Any) -> bool:
    is_plain = isinstance(key, tuple) and all(isinstance(each, int | slice) for each in key)
    return is_plain and tensor.ndim == 2 and key in ((slice(None), 0), (-1, 0))


def _place_of(func: Any) -> Place | None:
    method = getattr(func, "__name__", "")
    if method not in _READS:
        return None
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno, method)
