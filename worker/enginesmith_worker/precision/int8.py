"""int8 as explicit Q/DQ pairs, from ONNX Runtime's quantiser, in the form that TensorRT takes.

Scales are symmetric, one for each output channel of a weight and one for each activation. Biases stay fp32, and so do
the outputs, which TensorRT fuses with the next pair.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
import onnx
import onnx_ir as ir

from enginesmith_shared.graph.walk import op_of
from enginesmith_shared.system.extras import require
from enginesmith_worker.precision.operators import weight_of
from enginesmith_worker.precision.spans import Spans, is_fp32

_OPSET = 13


def can_quantise(node: ir.Node) -> bool:
    """Whether it applies constant fp32 weights to an activation."""
    if op_of(node) not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or not all(map(is_fp32, node.inputs[:2])):
        return False
    weight = weight_of(node.inputs[1])
    if weight is None or weight.size == 0 or weight_of(node.inputs[0]) is not None:
        return False
    return node.op_type != "MatMul" or len(weight.shape) == 2


def why_no_scale(node: ir.Node, spans: Spans) -> str | None:
    span = spans.get(_activation(node).name or "")
    if span is None or span.peak == 0:
        return "its input is zero or empty in every sample, which gives it no scale"
    return None if math.isfinite(span.peak) else "its input is not finite"


def quantise(graph: ir.Graph, names: Collection[str], spans: Spans) -> None:
    """Needs the names of nodes that `can_quantise` and have a scale. Leaves the fp32 weights, unused, for now.

    The quantiser gets one node at a time. Given the whole model, it would copy it, and round a tensor for all of its
    consumers, those kept in fp32 too.
    """
    for node in [node for node in graph if node.name in names]:
        pairs = _quantised_alone(node, spans[str(_activation(node).name)].peak)
        values = {"x": _activation(node)}
        for tensor in pairs.initializer:
            name = f"{node.name}__{tensor.name}"
            constant = ir.tensor(onnx.numpy_helper.to_array(tensor), name=name)
            values[tensor.name] = ir.val(name, constant.dtype, constant.shape.numpy(), const_value=constant)
            graph.register_initializer(values[tensor.name])
        for op_type in ("QuantizeLinear", "DequantizeLinear"):
            for proto in (proto for proto in pairs.node if proto.op_type == op_type):
                values[proto.output[0]] = ir.Value(name=f"{node.name}__{proto.output[0]}")
                attributes = {attribute.name: attribute.i for attribute in proto.attribute}
                inputs, outputs = [values[name] for name in proto.input], [values[proto.output[0]]]
                node.prepend(ir.node(op_type, inputs, attributes, outputs=outputs, name=f"{node.name}__{proto.name}"))
        (rewired,) = (proto for proto in pairs.node if proto.op_type == node.op_type)
        for position, name in enumerate(rewired.input):
            node.replace_input_with(position, values[name])


def _activation(node: ir.Node) -> ir.Value:
    assert node.inputs[0] is not None
    return node.inputs[0]


def _quantised_alone(node: ir.Node, peak: float) -> onnx.GraphProto:
    """The quantiser's rewriting of `y = node(x, w)`."""
    library = require("onnxruntime.quantization", "cpu")
    weight = weight_of(node.inputs[1])
    assert weight is not None
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    alone = onnx.helper.make_node(node.op_type, ["x", "w"], ["y"], "node")
    if "transB" in node.attributes:  # it decides which axis holds the channels
        alone.attribute.append(ir.serde.serialize_attribute(node.attributes["transB"]))
    graph = onnx.helper.make_graph([alone], "alone", [x], [y], [onnx.numpy_helper.from_array(weight.numpy(), "w")])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", _OPSET)])
    library.quant_utils.add_infer_metadata(model)  # or it infers shapes through a temporary file
    bounds = {"x": (np.array(-peak, np.float32), np.array(peak, np.float32))}
    quantiser = library.QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=False,
        weight_qType=library.QuantType.QInt8,
        activation_qType=library.QuantType.QInt8,
        tensors_range=library.calibrate.TensorsData(library.CalibrationMethod.MinMax, bounds),
        nodes_to_quantize=[],
        nodes_to_exclude=[],
        op_types_to_quantize=[node.op_type],
        extra_options={"ActivationSymmetric": True, "OpTypesToExcludeOutputQuantization": [node.op_type]},
    )
    quantised: onnx.GraphProto = quantiser.quantize_model().graph
    return quantised
