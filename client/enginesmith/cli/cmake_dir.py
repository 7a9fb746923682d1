"""`enginesmith cmake-dir`."""

from __future__ import annotations

from pathlib import Path

import enginesmith_runtime
from enginesmith import terminal
from enginesmith_shared.errors import InputError


def command() -> None:
    """Print the folder of the C++ runtime's CMake package, for find_package or add_subdirectory.

    \b
    Example:
      cmake -S . -B build -Denginesmith_DIR="$(enginesmith cmake-dir)"
    """
    package = Path(enginesmith_runtime.__file__).resolve().parent
    # A wheel carries the source inside the package; a checkout keeps it beside the package.
    for folder in (package / "cpp", package.parent / "cpp"):
        if (folder / "enginesmith-config.cmake").is_file():
            terminal.result(folder)
            return
    raise InputError(f"the C++ runtime's source is missing from {package}", "install enginesmith again")
