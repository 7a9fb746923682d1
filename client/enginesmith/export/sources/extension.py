"""How a library whose layers do not export by themselves takes part in prepare.

`Extension` is the dense default, in which every hook does nothing. prepare calls the hooks in this order:

    study -> make_probe (each probe) -> calibrate -> exporting -> finish -> notices, report

Every eager run of the model happens inside `eager`. `exporting` and `finish` are called again when a model has to
be traced a second time. A hook refuses a model by raising `ExportError`, which reaches the user unchanged.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from enginesmith_shared.formats.npz import Arrays
from enginesmith_shared.formats.samples import Sample
from enginesmith_shared.formats.signature import Shapes, Signature

Run = Callable[[Arrays], Arrays]
"""Runs the model eagerly, inside `Extension.eager`, on copies of the inputs. Gives the flat, named outputs."""


@dataclass(frozen=True)
class ExtensionOptions:
    nnz_headroom: float | None = None
    worst_case_capacity: bool = False
    max_rows: int | None = None
    max_grid: str | None = None


class Extension:
    def eager(self) -> AbstractContextManager[object]:
        """Surrounds each eager run. The module is in eval mode already."""
        return nullcontext()

    def unwrap(self, output: object) -> object:
        """Turn a part of the model's result into tensors, in eager runs and in the trace alike.

        Called on every part, outermost first. A returned dict names its members `<output>.<key>`.
        """
        return output

    def study(self, run: Run, frames: Sequence[Sample], signature: Signature) -> None:
        """Learn from the user's frames. `signature` has the inputs and ranges, and no outputs yet."""

    def make_probe(self, shapes: Shapes, dense: Arrays) -> Arrays | None:
        """Valid inputs of `shapes`, or None if there are none. `dense` is what a dense model would be given.

        The result must be the same each time for the same `shapes`.
        """
        return dense

    def calibrate(self, run: Run, samples: Sequence[Sample]) -> None:
        """`samples` holds the frames and every probe that the exported graph will be checked on."""

    def exporting(self) -> AbstractContextManager[object]:
        """Surrounds the trace, in which the model sees fake tensors and symbolic sizes."""
        return nullcontext()

    def hidden_outputs(self) -> dict[str, Any]:
        """Called in the trace, after the model. The tensors become outputs, which `finish` hides again."""
        return {}

    def pin_reads(self, run: Run, frames: Sequence[Sample]) -> bool:
        """Called when a trace has failed. Whether numbers that the model reads are now known, for another try."""
        return False

    def finish(self, model: ir.Model, signature: Signature) -> Signature:
        """Complete the exported graph in place, so that ONNX Runtime can run it.

        The graph's inputs and outputs already have their final names. Returns `signature` with the checks added
        and `rows_from` set. An output that it no longer lists is hidden from the user.
        """
        return signature

    def notices(self) -> list[str]:
        return []

    def report(self) -> list[str]:
        """Lines for the user, printed after prepare's own."""
        return []
