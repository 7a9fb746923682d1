"""Passes for what TensorRT's parser refuses without need, or changes without saying so."""

from __future__ import annotations

import onnx_ir as ir

from enginesmith_shared.errors import BuildError
from enginesmith_shared.float64 import narrow_attributes, narrow_value
from enginesmith_worker.passes.structure import infer_types, is_standard, values_of

_NAMES_SHOWN = 5


def drop_default_reductions(model: ir.Model) -> None:
    """Needs a flat graph. Leaves no scatter with `reduction="none"`, which early TensorRT 10 parsers refuse."""
    for node in model.graph.all_nodes():
        if is_standard(node, "ScatterND", "ScatterElements") and node.attributes.get_string("reduction") == "none":
            del node.attributes["reduction"]


def narrow_float64(model: ir.Model) -> list[str]:
    """Needs a flat graph. Leaves no float64, and returns a notice if there was any.

    TensorRT would narrow it in silence. Done here, the graph that is scored on the CPU is the one that is built.
    """
    for kind, values in (("input", model.graph.inputs), ("output", model.graph.outputs)):
        for value in values:
            if value.dtype == ir.DataType.DOUBLE:
                raise BuildError(
                    f"{kind} {value.name} is float64, which TensorRT does not have",
                    "make it float32 in the model, or compile for cpu",
                )
    narrowed = [str(node.name) for node in model.graph.all_nodes() if narrow_attributes(node)]
    narrowed += [str(value.name) for graph in model.graphs() for value in values_of(graph) if narrow_value(value)]
    if not narrowed:
        return []
    infer_types(model)
    more = f" and {len(narrowed) - _NAMES_SHOWN} more" if len(narrowed) > _NAMES_SHOWN else ""
    names = ", ".join(narrowed[:_NAMES_SHOWN]) + more
    return [f"TensorRT has no float64, so the float64 values from {names} are computed in float32"]
