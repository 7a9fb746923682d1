"""Loading users' libraries of TensorRT plugins. A library is known by its SHA-256, and stays loaded for good."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from enginesmith_runtime.trt.library import logger_of
from enginesmith_shared.errors import IncompatibleEngineError
from enginesmith_shared.formats.manifest import PluginLibrary
from enginesmith_shared.system.files import StrPath, existing_file, sha256_file

_LISTINGS = ("getCreators", "getPluginCreators")
"""A library exports one of these, or else registers its plugins itself as it is loaded."""

_lock = threading.Lock()
_loaded: dict[tuple[Any, str], PluginLibrary] = {}
_opened: set[str] = set()
"""By us. One that failed is still open, and must fail again."""


def find_libraries(needed: Sequence[PluginLibrary], given: Iterable[StrPath]) -> list[Path]:
    """The caller's file for each library that an engine needs."""
    if not needed:
        return []
    files = {sha256_file(file): file for file in (existing_file(each, "plugin library") for each in given)}
    for library in needed:
        if library.sha256 not in files:
            others = "".join(f"; {file} has {sha256}" for sha256, file in files.items())
            raise IncompatibleEngineError(
                f"the engine needs the plugin library with {', '.join(library.plugins)}, "
                f"whose SHA-256 is {library.sha256}{others}",
                "pass the file that compile was given, as Engine(bundle, plugins=[path]) or run --plugin",
            )
    return [files[library.sha256] for library in needed]


def load_library(trt: Any, path: Path, expected: Sequence[str] = ()) -> PluginLibrary:
    """Register a library's plugins. Fails if one of `expected` is not among them, since another's would run."""
    sha256, name = sha256_file(path), str(path.absolute())
    with _lock:
        if (trt, sha256) not in _loaded:
            _loaded[trt, sha256] = PluginLibrary(sha256=sha256, plugins=_register(trt, name, expected))
        return _loaded[trt, sha256]


def _register(trt: Any, path: str, expected: Sequence[str]) -> tuple[str, ...]:
    registry, logger = trt.get_plugin_registry(), logger_of(trt)

    def creators() -> set[tuple[str, str, str]]:
        return {(each.name, each.plugin_version, each.plugin_namespace) for each in registry.all_creators}

    before = creators()
    if expected and path not in _opened and _is_open(path) and set(expected) <= {name for name, _, _ in before}:
        return tuple(expected)  # the program has loaded it itself
    logger.take_errors()
    _opened.add(path)
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise IncompatibleEngineError(
            f"the plugin library cannot be loaded: {error}",
            "compile it for this platform and this TensorRT, and put the libraries that it needs on LD_LIBRARY_PATH",
        ) from error
    if creators() == before and any(hasattr(library, each) for each in _LISTINGS):
        registry.load_library(path)
    added = sorted({name for name, _, _ in creators() - before})
    if not added or not set(expected) <= set(added):
        missing = ", ".join(sorted(set(expected) - set(added))) or "plugin"
        reason = next((f": {error}" for error in logger.take_errors()), "")
        raise IncompatibleEngineError(
            f"the library {path} registered no {missing}{reason}",
            "it must export getCreators or use REGISTER_TENSORRT_PLUGIN, and no library loaded before it may have "
            "a plugin of the same name and version",
        )
    return tuple(added)


def _is_open(path: str) -> bool:
    try:
        return hasattr(os, "RTLD_NOLOAD") and bool(ctypes.CDLL(path, os.RTLD_NOLOAD))
    except OSError:
        return False
