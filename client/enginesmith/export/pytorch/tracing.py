"""Tracing a module with torch.export, reading the guards it derives, and converting the trace to ONNX."""

from __future__ import annotations

import inspect
import io
import logging
import math
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy
import torch
from torch.fx.experimental import _config as shape_config

from enginesmith.export import cleanup, source_lines
from enginesmith.export.checking.guards import Guard, evaluate
from enginesmith.export.pytorch import export_errors
from enginesmith.export.pytorch.layers import exportable_layers
from enginesmith.export.pytorch.optimizer import exact_rewrites
from enginesmith.export.pytorch.size_arithmetic import TRANSLATIONS, floor_negative_quotients, rounding_guards
from enginesmith.export.pytorch.symbolic_python import Namespace, symbolic_python
from enginesmith.export.pytorch.tensors import Arguments, flatten_outputs
from enginesmith.export.ranges.axes import AxisNames, Sizes, all_ranges
from enginesmith.export.sources.base import Trace
from enginesmith.export.sources.extension import Extension
from enginesmith_shared.errors import EnginesmithError, ExportError
from enginesmith_shared.formats.graph_signature import output_spec
from enginesmith_shared.formats.npz import Arrays
from enginesmith_shared.formats.signature import Signature
from enginesmith_shared.scatters import replace_accumulating_scatter_nd

OPSET = 20
"""The newest that every TensorRT 10 parses."""
_SYMBOLIC_MACHINERY = ("symbolic_shapes.py", "sym_node.py", "recording.py", "torch/__init__.py")


class _GuardLog(list[Any]):
    """Stands in for the list of guards in PyTorch's shape environment, which does not keep the user's line."""

    def __init__(self, guards: Sequence[Any]) -> None:
        super().__init__(guards)
        self.entries: list[Guard] = []
        self.freezers: list[Namespace] = []
        """The globals of the code that turned a size into a Python number."""

    def append(self, guard: Any) -> None:
        super().append(guard)
        frames = list(source_lines.frames_from(inspect.currentframe()))[1:]
        asker = next(frame for frame in frames if not frame.f_code.co_filename.endswith(_SYMBOLIC_MACHINERY))
        is_branch = source_lines.line_of(asker).is_model_code
        self.entries.append(Guard(guard.expr, tuple(map(source_lines.line_of, reversed(frames))), is_branch))
        if is_branch and any(frame.f_code.co_name in ("guard_int", "guard_float") for frame in frames):
            self.freezers.append(asker.f_globals)


class FlatModel(torch.nn.Module):
    """The user's module, taking and giving a flat sequence of tensors."""

    def __init__(self, model: torch.nn.Module, arguments: Arguments, extension: Extension) -> None:
        super().__init__()
        self.training = False
        self.model = model
        self.arguments = arguments
        self.extension = extension
        self.recording = _Recording([])

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self.recording.begin(tensors)
        with exportable_layers():
            result = self.model(*self.arguments.build([tensor.clone() for tensor in tensors]))  # it may edit them
        outputs, _ = flatten_outputs(result, self.extension.unwrap)
        self.recording.output_names = list(outputs)
        return tuple(outputs.values())


class _Recording:
    """What only the inside of a trace can see."""

    def __init__(self, free_axes: list[dict[int, str]]) -> None:
        self.free_axes = free_axes
        self.output_names: list[str] = []
        self.symbols: dict[Any, Any] = {}
        """PyTorch's symbols, and ours for each."""
        self.shape_env: Any = None
        self.log = _GuardLog([])

    def begin(self, tensors: Sequence[torch.Tensor]) -> None:
        sizes: list[tuple[str, Any]] = [
            (symbol, tensor.shape[dim])
            for tensor, axes in zip(tensors, self.free_axes, strict=True)
            for dim, symbol in axes.items()
            if isinstance(tensor.shape[dim], torch.SymInt)
        ]
        self.symbols = {size.node.expr: sympy.Symbol(symbol, integer=True) for symbol, size in sizes}
        first: dict[str, Any] = {}
        for symbol, size in sizes:
            torch._check(first.setdefault(symbol, size) == size)
        if sizes:
            self.shape_env = sizes[0][1].node.shape_env
            self.log = self.shape_env.guards = _GuardLog(self.shape_env.guards)

    def guards(self, roundings: Sequence[Guard]) -> list[Guard]:
        """Branches, then what operators require, such as equal sizes for a concatenation, then `roundings`."""
        required = self.shape_env.deferred_runtime_asserts.values() if self.shape_env else ()
        found = self.log.entries + [
            Guard(each.expr, source_lines.text_stack("".join(each.stack.format())), is_branch=False)
            for group in required
            for each in group
        ]
        guards: dict[Any, Guard] = {}
        for guard in (*found, *roundings):
            if guard.condition.free_symbols <= self.symbols.keys():
                condition = guard.condition.xreplace(self.symbols)
                if condition.free_symbols:
                    guards.setdefault(condition, Guard(condition, guard.stack, guard.is_branch))
        return list(guards.values())


class TorchTrace(Trace):
    def __init__(self, model: FlatModel, program: Any, sizes: Sizes, names: AxisNames) -> None:
        self.sizes = sizes
        self._model = model
        self._recording = model.recording
        self._program = program
        self._names = names
        self._volumes = self._count_volumes()
        self._roundings = list(rounding_guards(program))

    def guards(self) -> list[Guard]:
        return self._recording.guards(self._roundings)

    def freezing(self, symbol: str) -> Guard | None:
        theirs = [key for key, ours in self._recording.symbols.items() if ours.name == symbol]
        if not theirs or self._recording.shape_env.replace(theirs[0]).free_symbols:
            return None
        others = [self.sizes | {symbol: self.sizes[symbol] + distance} for distance in (-1, 1)]
        about = [guard for guard in self.guards() if symbol in guard.symbols]
        pinning = (guard for guard in about if not any(guard.holds(sizes) for sizes in others))
        return next(pinning, about[-1] if about else None)

    def tensor_bytes(self, sizes: Sizes) -> list[int]:
        counts = {volume: float(evaluate(volume, sizes)) for volume in set(self._volumes)}
        return [int(counts[volume]) for volume in self._volumes if math.isfinite(counts[volume])]

    def suspect(self) -> Sequence[source_lines.Line]:
        """`squeeze` is the one common operator whose meaning changes with a size, and leaves no guard."""
        for node in self._program.graph.nodes:
            if str(node.target).startswith("aten.squeeze"):
                return source_lines.text_stack(node.meta.get("stack_trace", ""))
        code = getattr(inspect.unwrap(self._model.model.forward), "__code__", None)
        return [source_lines.Line(code.co_filename, code.co_firstlineno)] if code else []

    def to_onnx(self, signature: Signature) -> tuple[ir.Model, Signature]:
        floor_negative_quotients(self._program, self._recording.symbols, signature, self.sizes)
        try:
            with _quietly(), exact_rewrites():
                converted = torch.onnx.export(
                    self._program,
                    dynamo=True,
                    opset_version=OPSET,
                    custom_translation_table=TRANSLATIONS,
                    verbose=False,
                )
        except Exception as error:
            raise export_errors.conversion_error(error, self._program, self._names) from error
        assert converted is not None
        model = converted.model
        theirs = {str(key): ours.name for key, ours in self._recording.symbols.items()}
        cleanup.name_interface(model, signature, self._recording.output_names, theirs)
        signature = signature.model_copy(update={"outputs": tuple(map(output_spec, model.graph.outputs))})
        signature = self._model.extension.finish(model, signature)
        replace_accumulating_scatter_nd(model)
        return model, signature

    def _count_volumes(self) -> list[Any]:
        volumes = []
        for node in self._program.graph.nodes:
            value = node.meta.get("val")
            if node.op == "call_function" and isinstance(value, torch.Tensor):
                sides = [side.node.expr if isinstance(side, torch.SymInt) else side for side in value.shape]
                volumes.append(sympy.Mul(value.element_size(), *sides))
        known = self._recording.symbols
        ours = {volume: volume.xreplace(known) for volume in set(volumes) if volume.free_symbols <= known.keys()}
        return [ours[volume] for volume in volumes if volume in ours and ours[volume].free_symbols]


def trace_model(model: FlatModel, inputs: Arrays, names: AxisNames) -> TorchTrace:
    """Trace, and trace again while more code turns out to need `len`, `int` or `float` to keep sizes symbolic."""
    patched: dict[int, Namespace] = {}
    outcome: TorchTrace | ExportError | None = None
    while True:
        try:
            outcome = _trace_once(model, inputs, names, list(patched.values()))
        except ExportError as error:  # if an earlier trace succeeded, it shows where a real number is needed
            outcome = outcome if isinstance(outcome, TorchTrace) else error
        wanting = {id(each): each for each in model.recording.log.freezers}
        if wanting.keys() <= patched.keys():
            break
        patched |= wanting
    if isinstance(outcome, ExportError):
        raise outcome
    return outcome


def _trace_once(model: FlatModel, inputs: Arrays, names: AxisNames, patched: list[Namespace]) -> TorchTrace:
    signature = names.signature
    varying = {symbol for symbol, bounds in all_ranges(signature).items() if bounds.min < bounds.max}
    free_axes = [
        {dim: str(axis) for dim, axis in enumerate(spec.shape) if axis in varying} for spec in signature.inputs
    ]
    model.recording = _Recording(free_axes)
    tensors = tuple(torch.from_numpy(np.array(array)) for array in inputs.values())
    dynamic_shapes = (tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free_axes),)
    # Without backed_size_oblivious, PyTorch assumes that no size is 0 or 1, and a branch on those leaves no guard.
    settings = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    try:
        with _quietly(), settings, torch.no_grad(), model.extension.exporting(), symbolic_python(patched):
            program = torch.export.export(model, tensors, dynamic_shapes=dynamic_shapes, strict=False)
    except EnginesmithError:
        raise
    except Exception as error:
        calls = (
            frame for frame, _ in traceback.walk_tb(error.__traceback__) if source_lines.line_of(frame).is_model_code
        )
        model.recording.log.freezers += [frame.f_globals for frame in calls if isinstance(error, TypeError)][-1:]
        raise export_errors.trace_error(error, names) from error
    return TorchTrace(model, program, signature.sizes_of({name: each.shape for name, each in inputs.items()}), names)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns, logs and prints whole graphs about things that prepare goes on to check itself."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
