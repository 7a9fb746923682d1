"""From an ONNX file and its signature to a TensorRT network and its optimisation profiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from enginesmith_shared.errors import BuildError, InputError
from enginesmith_shared.formats.ranges import ValueRange
from enginesmith_shared.formats.samples import Sample
from enginesmith_shared.formats.signature import InputSpec, Signature
from enginesmith_worker.builders.base import BuildTask
from enginesmith_worker.builders.trt.messages import Messages

_NODES_SHOWN = 5
_NUMPY_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


def parse_graph(parser: Any, network: Any, task: BuildTask, messages: Messages) -> None:
    if not parser.parse_from_file(str(task.graph)):
        refusals = [_describe(parser.get_error(index)) for index in range(parser.num_errors)]
        more = f"; and {len(refusals) - _NODES_SHOWN} more" if len(refusals) > _NODES_SHOWN else ""
        reasons = "; ".join(refusals[:_NODES_SHOWN]) + more or messages.take_errors()
        raise BuildError(
            f"{messages.product} refused the graph: {reasons}",
            f"enginesmith inspect --arch-spec {task.target} lists each node it cannot take, with a remedy",
        )
    messages.take_errors()
    _check_types(network, task.signature, messages.product)


def _describe(error: Any) -> str:
    reason = " ".join(error.desc().split())
    return f"node {error.node_name()} ({error.node_operator()}): {reason}" if error.node_operator() else reason


def _inputs(network: Any) -> dict[str, Any]:
    """By their names in the ONNX. The parser puts `__` before the name of an input that is also an output."""
    renamed = {f"__{name}": name for name in _outputs(network)}
    tensors = map(network.get_input, range(network.num_inputs))
    return {renamed.get(tensor.name, tensor.name): tensor for tensor in tensors}


def _outputs(network: Any) -> dict[str, Any]:
    return {tensor.name: tensor for tensor in map(network.get_output, range(network.num_outputs))}


def _check_types(network: Any, signature: Signature, product: str) -> None:
    """Refuse an input or output whose type the parser changed.

    The parser replaces a type that it lacks with a near one, and at most warns.
    """
    inputs, outputs = _inputs(network), _outputs(network)
    for kind, specs, tensors in (("input", signature.inputs, inputs), ("output", signature.outputs, outputs)):
        for spec in specs:
            if spec.name not in tensors:
                continue
            name = tensors[spec.name].dtype.name
            parsed = _NUMPY_NAMES.get(name, name.lower())
            if parsed != spec.dtype:
                raise BuildError(
                    f"{kind} {spec.name} is {spec.dtype}, which {product} would turn into {parsed}",
                    f"make it {parsed} in the model",
                )


def bound_shape_inputs(network: Any, signature: Signature, samples: Sequence[Sample]) -> tuple[Signature, list[str]]:
    """Limit each input whose values set a shape, and that has no value range, to the values in the samples."""
    tensors = _inputs(network)
    inputs, notices = [], []
    for index, spec in enumerate(signature.inputs):
        if spec.values is None and spec.name in tensors and tensors[spec.name].is_shape_tensor:
            what = f"the values of input {index} ({spec.name}) set a shape"
            values = _sampled_values(spec, samples, what)
            span = f"{list(values.min)}" + ("" if values.min == values.max else f"..{list(values.max)}")
            notices.append(f"{what} and have no range, so they are fixed at the npz's, {span}")
            spec = spec.model_copy(update={"values": values})
        inputs.append(spec)
    return signature.model_copy(update={"inputs": tuple(inputs)}), notices


def _sampled_values(spec: InputSpec, samples: Sequence[Sample], what: str) -> ValueRange:
    if np.dtype(spec.dtype).kind != "i" or any(isinstance(axis, str) for axis in spec.shape):
        raise BuildError(
            f"{what}, which TensorRT allows only for an int32 or int64 input of fixed size",
            "make the value a constant of the model, or take it from the size of another input",
        )
    if not samples:
        raise InputError(f"{what}, with neither a value range nor an npz", "pass --npz to fix them at the sample's")
    seen = np.stack([sample.inputs[spec.name].ravel() for sample in samples])
    return ValueRange(min=seen.min(axis=0).tolist(), opt=seen[0].tolist(), max=seen.max(axis=0).tolist())


def add_profiles(builder: Any, config: Any, network: Any, signature: Signature, messages: Messages) -> None:
    """TensorRT's profile i is the signature's profile i. A static network gets none."""
    tensors = _inputs(network)
    specs = [spec for spec in signature.inputs if spec.name in tensors]
    free = [name for name in signature.graph_shapes("opt") if name in tensors and -1 in tuple(tensors[name].shape)]
    valued = {spec.name: spec.values for spec in specs if spec.values and tensors[spec.name].is_shape_tensor}
    if not free and not valued:
        return
    for number in range(len(signature.profiles)):
        profile = builder.create_optimization_profile()
        messages.require(profile is not None, "create an optimisation profile")
        points = [signature.graph_shapes(point, number) for point in ("min", "opt", "max")]
        try:
            for name in free:
                profile.set_shape(tensors[name].name, *(shapes[name] for shapes in points))
            for name, values in valued.items():
                profile.set_shape_input(tensors[name].name, values.min, values.opt, values.max)
        except (RuntimeError, ValueError):
            messages.require(False, f"take the ranges of profile {number}")
        messages.require(config.add_optimization_profile(profile) == number, f"add profile {number}")
