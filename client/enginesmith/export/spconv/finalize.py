"""From the traced graph to one that runs: capacities, checks, hidden outputs and the functions' bodies."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from enginesmith.export import cleanup, source_lines
from enginesmith.export.spconv.capacity import Chain
from enginesmith.export.spconv.operators import OPERATORS
from enginesmith.export.spconv.row_symbols import unify_row_symbols
from enginesmith.export.spconv.sizing import Origin, Sizing
from enginesmith_shared.errors import ExportError
from enginesmith_shared.formats.graph_signature import graph_inputs
from enginesmith_shared.formats.signature import Check, OutputSpec, Signature
from enginesmith_shared.graph.walk import operands
from enginesmith_shared.graph.writer import INT64, Tensor
from enginesmith_shared.padding.rows import PaddedGraph, PaddingShows, Rows, input_of, shape_of
from enginesmith_shared.padding.rules import protect, rows_in
from enginesmith_shared.padding.rules_for_values import zero_when_empty
from enginesmith_shared.sparse.functions import add_functions
from enginesmith_shared.sparse.nodes import kind_of, node_settings


@dataclass(frozen=True)
class _Lineage:
    """How a list of voxels came from one that the user's code made."""

    origin: Origin
    size: Tensor
    """The origin's number of rows, which capacities follow."""
    chain: Chain = ()


def finalize(model: ir.Model, signature: Signature, sizing: Sizing) -> Signature:
    graph = model.graph
    if any(kind_of(node) for body in graph.subgraphs() for node in body):
        raise ExportError("a sparse layer runs inside torch.cond or a traced loop", "move it out of the branch or loop")
    unify_row_symbols(model)
    finalizer = _Finalizer(graph, sizing)
    padded, may_be_zero = finalizer.padded, _axes_that_may_be_empty(model, signature)
    padded.remember_sizes(graph.inputs)
    for node in graph:  # before the rest, since this can take normalisation nodes out
        if operator := OPERATORS.get(kind_of(node) or ""):
            padded.writer.begin(f"{node.name}/weights", node.metadata_props)
            operator.finalize(graph, node, padded.writer)
            padded.flush(node)
    for node in list(graph):
        padded.writer.begin(f"{node.name}/padding", node.metadata_props)
        kind = kind_of(node)
        if kind == "Voxels":
            finalizer.admit(node)
        elif kind == "Count":
            finalizer.resample(node)
        elif kind is None:
            _protect(padded, node)
            zero_when_empty(padded, node, may_be_zero)
            padded.flush(node)
        padded.remember_sizes(node.outputs)
    padded.writer.begin("sparse/outputs", {})
    outputs = tuple(finalizer.expose(spec) for spec in signature.outputs)
    graph.extend(padded.writer.take())
    RemoveUnusedNodesPass()(model)
    for node in graph:
        if kind_of(node) == "Resample":
            node.attributes["ordered"] = ir.AttrInt64("ordered", int(padded.order_matters))
    add_functions(model)
    return signature.model_copy(update={"outputs": outputs, "checks": (*signature.checks, *padded.checks)})


class _Finalizer:
    def __init__(self, graph: ir.Graph, sizing: Sizing) -> None:
        self.padded = PaddedGraph(graph, "sparse")
        self._graph = graph
        self._sizing = sizing
        self._lineages: dict[ir.Value, _Lineage] = {}
        self._capacities: dict[Rows, Tensor] = {}

    def admit(self, node: ir.Node) -> None:
        """Complete a `Voxels` node, and check the coordinates that it takes."""
        padded, coords, layer = self.padded, input_of(node), node.attributes.pop("layer").as_string()
        if "reads" in node.attributes:
            for read, value in zip(node.inputs[2:], node.attributes.pop("reads").as_ints(), strict=True):
                differs = ~padded.tensor(read).reshape(1).cast(INT64).equals(value)
                padded.check(differs.count(), None, _batch_check(layer, value))
        count = padded.true_length(coords, 0)
        node.resize_inputs(3)
        node.replace_input_with(2, count.value)
        padded.flush(node)
        outside, repeats = self._add_counts(node, 2)
        grid = node_settings(node)["grid"]
        padded.check(outside, None, _outside_check(layer, grid.batch, grid.shape))
        padded.check(repeats, None, _repeat_check(layer))
        self._graph.insert_after(node, padded.writer.take())
        if rows := padded.padded_axes(coords).get(0):
            size, fixed = self._capacities[rows], self._lineages[rows.holder.value].origin.fixed
        else:
            size, fixed = count, isinstance(shape_of(coords)[0], int)
        self._lineages[node.outputs[0]] = _Lineage(Origin(layer, grid.shape, fixed), size)

    def resample(self, placeholder: ir.Node) -> None:
        """Give a `Resample` its capacity, and put it in place of the `Count` that stood for its number of rows."""
        padded, layer = self.padded, placeholder.attributes["layer"].as_string()
        node = next((user for user in placeholder.outputs[0].consumers() if kind_of(user) == "Resample"), None)
        if node is None:
            raise ExportError(f"the model uses only the number of rows after layer {layer}", "use its features too")
        del node.attributes["layer"]
        settings, parent = node_settings(node), self._lineages[input_of(node)]
        lineage = replace(parent, chain=(*parent.chain, (settings["window"], settings["grid"])))
        capacity = self._sizing.capacity(layer, lineage.origin, lineage.chain).write(lineage.size)
        padded.flush(placeholder)
        self._graph.remove(node)
        self._graph.insert_before(placeholder, node)
        node.replace_input_with(1, capacity.value)
        (count,) = self._add_counts(node, 1)
        padded.check(count, capacity, _capacity_check(layer, self._sizing.remedy(lineage.origin)))
        rows = Rows(layer, f"layer {layer}", padded.tensor(node.outputs[0]), count.op("Min", capacity))
        # The trace gave these rows a new symbol, unless the user's code equates them with others.
        symbol = str(shape_of(node.outputs[0])[0])
        if padded.has_size(symbol) or not symbol.isidentifier():
            raise ExportError(
                f"the rows after layer {layer} are combined one to one with rows that list other voxels",
                "combine tensors that have the same voxels: from one strided layer, or from layers of one geometry",
            )
        padded.add_rows(symbol, rows)
        self._capacities[rows] = capacity
        padded.remember_sizes(node.outputs)
        number = rows.count.op("Squeeze").value
        number.name, number.shape = placeholder.outputs[0].name, ir.Shape([])
        placeholder.outputs[0].replace_all_uses_with(number, replace_graph_outputs=True)
        padded.flush(placeholder)
        self._lineages[node.outputs[0]] = lineage

    def expose(self, spec: OutputSpec) -> OutputSpec:
        """Have the runtime cut an output that has padded rows to its true length."""
        padded = self.padded
        value = next(value for value in self._graph.outputs if value.name == spec.name)
        axes = padded.padded_axes(value)
        if not axes:
            return spec
        if axis := max(axes):
            raise ExportError(
                f"output {spec.name} has the rows of {axes[axis].source} on axis {axis}",
                "return a tensor that has one row for each voxel along axis 0 only",
            )
        padded.order_matters = True
        shape = spec.shape and (None, *spec.shape[1:])
        return spec.model_copy(update={"rows_from": padded.hide_count(axes[0]), "shape": shape})

    def _add_counts(self, node: ir.Node, number: int) -> list[Tensor]:
        node.resize_outputs(len(node.outputs) + number)
        counts = node.outputs[-number:]
        for index, value in enumerate(counts):
            value.name, value.dtype, value.shape = f"{node.name}/count_{index}", INT64, ir.Shape([1])
        return [self.padded.tensor(value) for value in counts]


def _protect(padded: PaddedGraph, node: ir.Node) -> None:
    met = rows_in(padded, [*operands(node), *node.outputs])
    try:
        protect(padded, node)
    except PaddingShows:
        layers = " and ".join(sorted(rows.source for rows in met)) or "a strided layer"
        raise ExportError(
            f"{_describe(node)} works across the rows after {layers}, and would see their padding"
            + source_lines.where(cleanup.node_stack(node)),
            "apply it after dense(), or return the sparse tensor and apply it to the engine's output",
        ) from None


def _describe(node: ir.Node) -> str:
    target = node.metadata_props.get("pkg.torch.onnx.fx_node", "").partition("target=torch.ops.aten.")[2]
    return f"{target.partition('.')[0]} ({node.op_type})" if target else node.op_type


def _axes_that_may_be_empty(model: ir.Model, signature: Signature) -> set[str]:
    return {
        str(dim)
        for value, ranges in zip(graph_inputs(model), signature.input_ranges(), strict=True)
        for dim, bounds in zip(shape_of(value), ranges.dims, strict=True)
        if bounds.min == 0
    }


def _outside_check(layer: str, batch: int, shape: tuple[int, ...]) -> Check:
    return Check(
        output=f"{layer}/outside",
        kind="value",
        message=f"{{count}} of the voxel coordinates that {layer} takes are outside the grid {list(shape)}",
        hint=f"drop those voxels; a row is a batch index below the batch size (at most {batch}), then a position",
    )


def _repeat_check(layer: str) -> Check:
    return Check(
        output=f"{layer}/repeats",
        kind="value",
        message=f"{{count}} of the voxel coordinates that {layer} takes repeat another",
        hint="merge the points of each voxel into one row",
    )


def _batch_check(layer: str, value: int) -> Check:
    return Check(
        output=f"{layer}/batch",
        kind="value",
        message=f"the number that the model reads for its batch size is not {value}, as it was in every frame",
        hint="pass a frame of that batch size, or take the batch size from the shape of an input and prepare again",
    )


def _capacity_check(layer: str, remedy: str) -> Check:
    return Check(
        output=f"{layer}/capacity",
        kind="capacity",
        message=f"layer {layer} produced {{count}} voxels, and has capacity for {{limit}}",
        hint=remedy,
    )
