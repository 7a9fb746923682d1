"""Late imports of optional dependencies."""

from __future__ import annotations

import importlib
from typing import Any

from enginesmith_shared.errors import MissingExtraError


def require(module: str, extra: str) -> Any:
    """Import `module`, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs the '{extra}' extra: {module} cannot be imported ({error})",
            f"install enginesmith[{extra}]; in a checkout, pip install '.[{extra}]'",
        ) from error
