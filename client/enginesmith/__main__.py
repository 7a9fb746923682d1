"""The entry point of the `enginesmith` command."""

import gc
import sys
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise

from enginesmith_shared.system.signals import exit_on_signals


def main() -> None:
    gc.set_threshold(100_000)  # most of what a command allocates is imports, which never become garbage
    with exit_on_signals(), _head_start(sys.argv[1:]):
        from enginesmith import cli  # only now, so that a Ctrl-C during its imports is handled too

        cli.main()


def _head_start(arguments: list[str]) -> AbstractContextManager[None]:
    """Hash the files of `compile` before its flags are parsed. One that is missed here is hashed later."""
    if "compile" not in arguments[:2]:
        return nullcontext()
    from enginesmith.service.digests import hashing_ahead

    return hashing_ahead(value for flag, value in pairwise(arguments) if flag in ("--onnx", "--npz"))


if __name__ == "__main__":
    main()
