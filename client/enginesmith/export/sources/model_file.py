"""Running a model file, and taking the module and its frames from it."""

from __future__ import annotations

import inspect
import os
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from enginesmith.export import source_lines
from enginesmith.export.pytorch import private
from enginesmith_shared.errors import EnginesmithError, InputError

_MODULE_NAME = "enginesmith_model_file"
_CONTRACT = "define get_fwd_args(), and either get_model() or a class Model with an optional get_init_args()"


@dataclass(frozen=True)
class ModelFile:
    module: torch.nn.Module
    frames: list[tuple[Any, ...]]
    """The arguments of `forward`, for each frame."""


@contextmanager
def open_model_file(path: Path) -> Iterator[ModelFile]:
    """Inside the block the file's siblings can be imported, and what the model prints goes to stderr."""
    with _importing_beside(path), _seeded(), redirect_stdout(sys.stderr):
        names = _execute(path)
        if "get_fwd_args" not in names:
            raise InputError(f"{path} has no get_fwd_args()", _CONTRACT)
        module = _make_module(path, names)
        with _users_code(f"get_fwd_args() in {path}"):
            frames = names["get_fwd_args"]()
        yield ModelFile(module, _as_frames(frames, module))


@contextmanager
def _importing_beside(path: Path) -> Iterator[None]:
    """Let the model file import its siblings for the block.

    Siblings are forgotten afterwards, so that the next model file can have others of the same names.
    """
    folder = path.resolve().parent
    known = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        for name in set(sys.modules) - known:
            top = folder / name.partition(".")[0]
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if name == _MODULE_NAME or file == f"{top}.py" or file.startswith(f"{top}{os.sep}"):
                del sys.modules[name]
        if str(folder) in sys.path:
            sys.path.remove(str(folder))


@contextmanager
def _seeded() -> Iterator[None]:
    """Seed the random generators for the block.

    The same file then gives the same weights and frames, and so the same bytes and a cached build.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def _users_code(what: str) -> Iterator[None]:
    try:
        yield
    except EnginesmithError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{what} failed: {source_lines.reason(error)}{source_lines.where(source_lines.error_stack(error))}",
            "mend the model file and prepare again",
            code="model_file_error",
        ) from error


def _execute(path: Path) -> dict[str, Any]:
    module = ModuleType(_MODULE_NAME)
    module.__file__ = str(path.resolve())
    sys.modules[_MODULE_NAME] = module  # dataclasses and transformers look their classes' module up
    source = path.read_bytes()
    if b"\0" in source:
        raise InputError(
            f"{path} is neither Python source nor named .onnx",
            f"checkpoints are never unpickled; write a .py file that loads it, and there {_CONTRACT}",
        )
    with _users_code(f"loading {path}"):
        exec(compile(source, module.__file__, "exec", dont_inherit=True), module.__dict__)
    return module.__dict__


def _make_module(path: Path, names: Mapping[str, Any]) -> torch.nn.Module:
    if "get_model" in names:
        maker = "get_model()"
        with _users_code(f"{maker} in {path}"):
            module = names["get_model"]()
    elif "Model" in names:
        maker = "Model(*get_init_args())"
        with _users_code(f"{maker} in {path}"):
            module = names["Model"](*names.get("get_init_args", tuple)())
    else:
        raise InputError(f"{path} has neither get_model() nor a class Model", _CONTRACT)
    module = private.uncompiled(module)
    if isinstance(module, torch.nn.DataParallel):
        module = module.module
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"{maker} in {path} gave a {type(module).__name__}", "return a torch.nn.Module")
    with _users_code(f"moving the model of {path} to the CPU in eval mode"):
        module.cpu()
        module.eval()
    return module


def _as_frames(value: object, module: torch.nn.Module) -> list[tuple[Any, ...]]:
    if isinstance(value, list) and all(isinstance(frame, tuple | list | Mapping) for frame in value):
        if not value:
            raise InputError("get_fwd_args() gave an empty list", "return a tuple of tensors, or a list of such tuples")
        return [_as_arguments(frame, module) for frame in value]
    return [_as_arguments(value, module)]


def _as_arguments(frame: object, module: torch.nn.Module) -> tuple[Any, ...]:
    if isinstance(frame, torch.Tensor):
        return (frame,)
    if isinstance(frame, tuple | list):
        return tuple(frame)
    if isinstance(frame, Mapping):
        with _users_code("passing the dict from get_fwd_args() to forward()"):
            bound = inspect.signature(module.forward).bind(**frame)
        bound.apply_defaults()
        if frame.keys().isdisjoint(bound.kwargs):
            return bound.args
    raise InputError(
        f"get_fwd_args() gave a {type(frame).__name__}",
        "return a tuple of forward()'s positional arguments, or a list of such tuples",
    )
