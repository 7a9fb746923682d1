"""`lower`: from a model as it was uploaded to the graph that a target's builder takes."""

from __future__ import annotations

import importlib
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.signature import Signature
from enginesmith_shared.precisions import Precision
from enginesmith_shared.rewrites.base import Context, Rewrite
from enginesmith_shared.rewrites.order import REWRITES
from enginesmith_shared.targets import Target

_REWRITES: dict[str, Rewrite] = {name: importlib.import_module(f"{__package__}.{name}").rewrite for name in REWRITES}


@dataclass(frozen=True)
class Lowered:
    rewrites: tuple[str, ...]
    """The names of those that changed the graph, in order."""
    notices: tuple[str, ...]

    @property
    def same_arithmetic(self) -> bool:
        return all(_REWRITES[name].same_arithmetic for name in self.rewrites)


def lower(
    model: ir.Model, target: Target | None, precision: Precision = "fp32", signature: Signature | None = None
) -> Lowered:
    """Run the rewrites that apply, in place.

    For a target, that leaves one sorted graph of named nodes that are all used, ready to be put in `precision`.
    With no target, only the rewrites that every target needs are run, and the rest of the graph stays as it is.
    """
    context, applied = Context(target, precision, signature), []
    if target:
        _tidy(model)
    for name, rewrite in _REWRITES.items():
        if rewrite.applies(context) and rewrite.run(model, context):
            applied.append(name)
            if target:
                _tidy(model)
    return Lowered(tuple(applied), tuple(context.notices))


def _tidy(model: ir.Model) -> None:
    """Sort the graph, drop what no output needs, and make names unique."""
    try:
        model.graph.sort()
    except ValueError as error:
        raise InputError("the ONNX graph has a cycle", "export the model again") from error
    for step in (common.RemoveUnusedNodesPass(), common.NameFixPass()):
        step(model)
