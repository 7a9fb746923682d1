"""The graph passes between the uploaded ONNX and the graph that a builder is given.

Each pass edits the model in place, and its docstring says what it needs and what it leaves. None reads the weights.
"""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith_shared import sparse
from enginesmith_shared.formats.signature import Signature
from enginesmith_shared.scatters import drop_default_reductions, replace_accumulating_scatter_nd
from enginesmith_shared.targets import Backend, Precision
from enginesmith_worker.passes.attention import drop_needless_nan_guards
from enginesmith_worker.passes.inputs import declare_inputs
from enginesmith_worker.passes.opset import raise_opset
from enginesmith_worker.passes.structure import flatten
from enginesmith_worker.passes.tensorrt import narrow_float64, pin_squeezes

_OLDEST_OPSET: dict[Precision, int] = {
    "fp32": 7,  # the oldest that ONNX Runtime and TensorRT read
    "fp16": 7,
    "int8": 13,  # scales for each channel
    "bf16": 22,  # convolution and pooling in bfloat16
}


def normalise(model: ir.Model, signature: Signature, backend: Backend, precision: Precision) -> list[str]:
    """Leaves one sorted graph of named standard operators, ready for `precision`. Returns notices for the user."""
    declare_inputs(model, signature)
    flatten(model, keep=sparse.DOMAIN)
    replace_accumulating_scatter_nd(model)  # before the sparse lowering, whose own indices never repeat
    sparse.lower(model, backend, precision)
    if precision != "fp32":
        drop_needless_nan_guards(model)
    common.RemoveUnusedNodesPass()(model)
    raise_opset(model, _OLDEST_OPSET[precision])
    common.NameFixPass()(model)
    if backend == "cpu":
        return []
    drop_default_reductions(model.graph.all_nodes())
    return pin_squeezes(model, signature.profiles[0]) + narrow_float64(model)
