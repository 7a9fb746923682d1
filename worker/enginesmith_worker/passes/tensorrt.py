"""Passes for what TensorRT's parser refuses without need, or changes without saying so."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from enginesmith_shared.errors import BuildError
from enginesmith_worker.passes.structure import infer_types, is_standard, values_of

_DOUBLE, _FLOAT = ir.DataType.DOUBLE, ir.DataType.FLOAT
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
            if value.dtype == _DOUBLE:
                raise BuildError(
                    f"{kind} {value.name} is float64, which TensorRT does not have",
                    "make it float32 in the model, or compile for cpu",
                )
    narrowed = [str(node.name) for node in model.graph.all_nodes() if _narrow_attributes(node)]
    for graph in model.graphs():
        for value in values_of(graph):
            if value.const_value is not None and value.const_value.dtype == _DOUBLE:
                value.const_value = _narrowed(value.const_value)
                narrowed.append(str(value.name))
            if value.dtype == _DOUBLE:
                value.dtype = _FLOAT
    if not narrowed:
        return []
    infer_types(model)
    more = f" and {len(narrowed) - _NAMES_SHOWN} more" if len(narrowed) > _NAMES_SHOWN else ""
    names = ", ".join(narrowed[:_NAMES_SHOWN]) + more
    return [f"TensorRT has no float64, so the float64 values from {names} are computed in float32"]


def _narrow_attributes(node: ir.Node) -> bool:
    changed = False
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype == _DOUBLE:
            node.attributes[name] = ir.AttrTensor(name, _narrowed(attribute.as_tensor()))
            changed = True
        elif is_standard(node) and name in ("to", "dtype") and attribute.value == _DOUBLE:
            node.attributes[name] = ir.AttrInt64(name, _FLOAT)
            changed = True
    return changed


def _narrowed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A finite value stays finite: the lowest float64 is a common mask."""
    array, limit = tensor.numpy(), np.finfo(np.float32).max
    clipped = np.where(np.isfinite(array), np.clip(array, -limit, limit), array)
    return ir.tensor(clipped.astype(np.float32), name=tensor.name)
