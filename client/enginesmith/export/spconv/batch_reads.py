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

_READS = ("item", "__int__", "__index__")
_LIBRARIES = ("torch", "spconv", "enginesmith")


class Place(NamedTuple):
    """Where the user's code turns a tensor into a number."""

    file: str
    line: int
    method: str


class RecordReads(TorchFunctionMode):
    def __init__(self, on_read: Callable[[Place, int], None]) -> None:
        super().__init__()
        self._on_read = on_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if (place := _place_of(func)) and type(result) is int:
            self._on_read(place, result)
        return result


class ReplayReads(TorchFunctionMode):
    def __init__(self, values: Mapping[Place, int]) -> None:
        super().__init__()
        self._values = values
        self.replayed: list[tuple[torch.Tensor, int]] = []
        """Each tensor that was read, with the number that stood in for it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place = _place_of(func)
        if place is None or place not in self._values:
            return func(*args, **kwargs or {})
        self.replayed.append((args[0], self._values[place]))
        return self._values[place]


def _place_of(func: Any) -> Place | None:
    method = getattr(func, "__name__", "")
    if method not in _READS:
        return None
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno, method)
