"""prepare's support for models written with spconv."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

    from enginesmith.export.sources.extension import Extension, ExtensionOptions


def extension_for(module: nn.Module, options: ExtensionOptions) -> Extension | None:
    """The sparse extension, or None for a model that has nothing to do with spconv."""
    classes = {type(each) for each in module.modules()}
    named = (value for cls in classes for value in getattr(cls.forward, "__globals__", {}).values())
    if "spconv.pytorch" not in sys.modules or not any(map(_from_spconv, (*classes, *named))):
        return None
    from enginesmith.export.spconv.extension import SparseExtension

    return SparseExtension(module, options)


def _from_spconv(value: object) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__.startswith("spconv")
    return isinstance(value, type) and any(base.__module__.startswith("spconv") for base in value.__mro__)
