"""Shapes, memory and operator support, worked out from a graph without reading its weights.

The names load on first use, so that reading a manifest does not import ONNX or SymPy.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from enginesmith_shared.analysis.dispatch import (
        Operands,
        peak_memory,
        register_memory_fn,
        register_shape_fn,
        shape_fn,
    )
    from enginesmith_shared.analysis.memory.plan import estimate_memory, figures_of, plan_memory, try_plan_memory
    from enginesmith_shared.analysis.shapes.inference import infer_shapes
    from enginesmith_shared.analysis.support.check import check_support, find_unsupported

_HOMES = {
    "dispatch": ("Operands", "peak_memory", "register_memory_fn", "register_shape_fn", "shape_fn"),
    "inference": ("infer_shapes",),
    "plan": ("estimate_memory", "figures_of", "plan_memory", "try_plan_memory"),
    "support": ("check_support", "find_unsupported"),
}

__all__ = [
    "Operands",
    "check_support",
    "estimate_memory",
    "figures_of",
    "find_unsupported",
    "infer_shapes",
    "peak_memory",
    "plan_memory",
    "register_memory_fn",
    "register_shape_fn",
    "shape_fn",
    "try_plan_memory",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
