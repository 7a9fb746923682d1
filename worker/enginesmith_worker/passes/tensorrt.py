"""Passes for what TensorRT's parser refuses without need, or changes without saying so."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from enginesmith_shared.errors import BuildError
from enginesmith_shared.graph.float64 import narrow_attributes, narrow_value
from enginesmith_worker.passes.structure import infer_types, inputs_of, is_standard, values_of

_NAMES_SHOWN = 5
_AXES_AS_INPUT = 13


def pin_squeezes(model: ir.Model, symbols: Collection[str]) -> list[str]:
    """Needs a flat graph. Leaves axes on each Squeeze of a tensor with a free axis, and returns a notice for each.

    With no axes, ONNX also drops a free axis whenever its size is 1, and TensorRT either keeps it or refuses the
    node. With the axes written out, the graph that is scored on the CPU is the one that is built.

    Only the inputs' own `symbols` count as free. A size that inference has merely lost may be 1 to TensorRT.
    """
    squeezes = (node for node in model.graph if is_standard(node, "Squeeze"))
    loose = [node for node in squeezes if len(inputs_of(node)) == 1 and "axes" not in node.attributes]
    if symbols and loose:
        infer_types(model)
    notices = []
    for node in loose:
        (data,) = inputs_of(node)
        sizes = list(data.shape or ())
        named = [size.value for size in sizes if not isinstance(size, int)]
        if not named or not all(name in symbols for name in named):
            continue
        axes = [axis for axis, size in enumerate(sizes) if size == 1]
        if not axes:
            node.op_type = "Identity"
        elif model.opset_imports[""] < _AXES_AS_INPUT:
            node.attributes["axes"] = ir.AttrInt64s("axes", axes)
        else:
            constant = ir.node("Constant", [], {"value_ints": axes})
            model.graph.insert_before(node, constant)
            node.resize_inputs(2)
            node.replace_input_with(1, constant.outputs[0])
        notices.append(
            f"node {node.name} squeezes every axis of size 1, but TensorRT keeps a free axis even at that size; "
            "name the axes, as in squeeze(-1)"
        )
    return notices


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
