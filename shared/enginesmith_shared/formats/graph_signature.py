"""The signature of an ONNX graph: read from its stamp, or worked out for a model that has none."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.onnx_files import OnnxFile
from enginesmith_shared.formats.samples import Sample, fit_samples, read_samples
from enginesmith_shared.formats.signature import InputSpec, OutputSpec, Shapes, Signature, axis_label
from enginesmith_shared.formats.stamp import Stamp, read_stamp
from enginesmith_shared.system.files import StrPath


@dataclass(frozen=True)
class ResolvedModel:
    """A model matched with its samples, as a build takes it."""

    signature: Signature
    """Tuned for the npz's example where there is one."""
    stamp: Stamp | None
    samples: list[Sample]
    notices: list[str]


def graph_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that a caller feeds. Older exporters list the weights among the inputs too."""
    return [value for value in model.graph.inputs if value.name not in model.graph.initializers]


def input_names(model: ir.Model) -> list[str]:
    return [str(value.name) for value in graph_inputs(model)]


def dtype_name(value: ir.Value) -> str:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED):
        raise InputError(f"{value.name} is not a numeric tensor", "export a model that takes and returns only tensors")
    return value.type.dtype.numpy().name


def declared_shape(value: ir.Value) -> tuple[int | str | None, ...] | None:
    """Sizes and symbols, with None for an axis that has neither. Some exporters write -1 for that."""
    if value.shape is None:
        return None
    return tuple((dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in value.shape)


def output_spec(value: ir.Value) -> OutputSpec:
    return OutputSpec(name=str(value.name), dtype=dtype_name(value), shape=declared_shape(value))


def resolve_model(onnx_file: OnnxFile, npz: StrPath | None, *, values: bool = True) -> ResolvedModel:
    """Check a model and its npz against each other. Without a stamp, free axes are fixed at the npz's sizes.

    The arrays are loaded only once they are known to fit, and without `values` not at all.
    """
    model = onnx_file.model
    stamp = read_stamp(model.metadata_props, str(onnx_file.path))
    samples = read_samples(npz, input_names(model), values=False) if npz else []
    notices: list[str] = []
    if stamp:
        _check_stamp(onnx_file, stamp)
        signature = stamp.signature()
    else:
        example = samples[0].shapes if samples else None
        inputs = tuple(_fixed_input(*each, example, notices) for each in enumerate(graph_inputs(model)))
        signature = Signature(inputs=inputs, outputs=tuple(output_spec(value) for value in model.graph.outputs))
        if notices:
            _check_named_axes(model, inputs)
            samples = [sample for sample in samples if sample.shapes == example]
    samples = fit_samples(samples, signature)
    if npz and values:
        shapes = [sample.shapes for sample in samples]
        samples = fit_samples(
            [each for each in read_samples(npz, input_names(model)) if each.shapes in shapes], signature
        )
    return ResolvedModel(signature.with_example(samples[0].shapes) if samples else signature, stamp, samples, notices)


def _fixed_input(index: int, value: ir.Value, example: Shapes | None, notices: list[str]) -> InputSpec:
    name, declared = str(value.name), declared_shape(value)
    remedy = "pass --npz to fix it at the sample's size, or give it a range with enginesmith prepare --dynamic-dim"
    if declared is None:
        if example is None:
            raise InputError(f"input {index} ({name}) has no shape, and there is no npz", remedy)
        declared = (None,) * len(example[name])
    if example is not None and len(example[name]) != len(declared):
        raise InputError(
            f"the npz does not fit the model: input {index} ({name}) has shape {list(example[name])}, "
            f"and the model takes rank {len(declared)}",
            "save an array of the shape that the model takes",
        )
    shape = []
    for dim, axis in enumerate(declared):
        if not isinstance(axis, int):
            where = f"{axis_label(index, name, dim)} is symbolic ({axis or 'unnamed'})"
            if example is None:
                raise InputError(f"{where}, with neither a range nor an npz", remedy)
            axis = example[name][dim]
            notices.append(f"{where} and has no range, so it is fixed at the npz's size, {axis}")
        shape.append(axis)
    return InputSpec(name=name, dtype=dtype_name(value), shape=tuple(shape), example_shape=tuple(shape))


def _check_named_axes(model: ir.Model, inputs: tuple[InputSpec, ...]) -> None:
    """Refuse an npz that gives two sizes to axes of one name.

    Axes of one name are equal. Some exporters write `?` for every unknown size, which is no name.
    """
    first: dict[str, tuple[str, int | str]] = {}
    for index, (value, spec) in enumerate(zip(graph_inputs(model), inputs, strict=True)):
        for dim, (axis, size) in enumerate(zip(declared_shape(value) or (), spec.shape, strict=False)):
            if isinstance(axis, str) and axis.isidentifier():
                where = axis_label(index, spec.name, dim)
                other, expected = first.setdefault(axis, (where, size))
                if size != expected:
                    raise InputError(
                        f"the npz does not fit the model: {where} has size {size} and {other} has {expected}, "
                        f"but the model names both {axis}",
                        "save arrays that agree there, or export the model with a name for each axis",
                    )


def _check_stamp(onnx_file: OnnxFile, stamp: Stamp) -> None:
    """Refuse a stamp that does not match its graph.

    A tool that rewrites a graph keeps its metadata, so a stamp can outlive what it describes.
    """
    hidden = {each.input for each in stamp.capacities}
    values = [value for value in graph_inputs(onnx_file.model) if value.name not in hidden]
    outputs = {value.name for value in onnx_file.model.graph.outputs}
    promised = {spec.name for spec in stamp.outputs} | {check.output for check in stamp.checks}
    promised |= {spec.rows_from for spec in stamp.outputs if spec.rows_from}
    if len(values) != len(stamp.inputs) or not promised <= outputs or not all(map(_agrees, values, stamp.inputs)):
        raise InputError(
            f"the stamp in {onnx_file.path} does not match the graph's inputs and outputs",
            "the graph was changed after prepare; "
            "keep its inputs and outputs as they were, or prepare the source model again",
        )


def _agrees(value: ir.Value, spec: InputSpec) -> bool:
    declared = declared_shape(value)
    if (value.name, dtype_name(value)) != (spec.name, spec.dtype):
        return False
    return declared is None or (
        len(declared) == len(spec.shape)
        and all(
            axis == stamped or not isinstance(axis, int) for axis, stamped in zip(declared, spec.shape, strict=True)
        )
    )


def with_output_shapes(signature: Signature, model: ir.Model) -> Signature:
    """The signature of an unstamped model, with the output sizes that follow from its fixed inputs."""
    shapes = {value.name: declared_shape(value) for value in model.graph.outputs}
    outputs = []
    for spec in signature.outputs:
        shape = shapes[spec.name]
        sizes = None if shape is None else tuple(axis if isinstance(axis, int) else None for axis in shape)
        outputs.append(spec.model_copy(update={"shape": sizes}))
    return signature.model_copy(update={"outputs": tuple(outputs)})
