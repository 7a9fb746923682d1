"""Starting one of our modules in a process of its own."""

from __future__ import annotations

import sys


def python_command(module: str, *arguments: str) -> list[str]:
    """The command that runs `module.main()`.

    Unlike with `python -m`, no file in the current folder can shadow a library.
    """
    program = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main()"
    return [sys.executable, "-c", program, *arguments]
