"""Making a graph's inputs and outputs say what its signature says."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common

from enginesmith_shared.formats.graph_signature import declared_shape, graph_inputs
from enginesmith_shared.formats.signature import Signature
from enginesmith_worker.passes.structure import infer_types, values_of

_FIRST_WITH_PLAIN_WEIGHTS = 4
"""Before this IR version, every weight had to be an input too."""


def declare_inputs(model: ir.Model, signature: Signature) -> None:
    """Needs a signature resolved from this model.

    Leaves only the inputs that a caller feeds, each axis a size or the signature's symbol. TensorRT ties axes that
    share a name, and builds a static engine only if no axis has one.
    """
    common.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, _FIRST_WITH_PLAIN_WEIGHTS)
    pairs = list(zip(graph_inputs(model), signature.inputs, strict=True))
    if all(declared_shape(value) == spec.shape for value, spec in pairs):
        return
    _forget_free_axes(model)
    for value, spec in pairs:
        value.shape = ir.Shape(spec.shape)
    infer_types(model)


def _forget_free_axes(model: ir.Model) -> None:
    """Their names referred to axes of the inputs as those were declared."""
    for graph in model.graphs():
        for value in values_of(graph):
            if (shape := declared_shape(value)) is not None:
                value.shape = ir.Shape([axis if isinstance(axis, int) else None for axis in shape])


def with_output_shapes(signature: Signature, model: ir.Model) -> Signature:
    """The signature of an unstamped model, with the output sizes that follow from its fixed inputs."""
    shapes = {value.name: declared_shape(value) for value in model.graph.outputs}
    outputs = []
    for spec in signature.outputs:
        shape = shapes[spec.name]
        sizes = None if shape is None else tuple(axis if isinstance(axis, int) else None for axis in shape)
        outputs.append(spec.model_copy(update={"shape": sizes}))
    return signature.model_copy(update={"outputs": tuple(outputs)})
