"""Finding what a model gives when its decisions that nearly tie fall the other way."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property

import numpy as np
import onnx_ir as ir

from enginesmith_runtime.ort.simulation import open_graph
from enginesmith_runtime.outputs import visible_outputs
from enginesmith_shared.errors import EnginesmithError
from enginesmith_shared.formats.graph_signature import graph_inputs
from enginesmith_shared.formats.npz import Arrays
from enginesmith_shared.formats.signature import Signature
from enginesmith_shared.graph import decisions
from enginesmith_shared.graph.edit import sorted_copy
from enginesmith_shared.graph.inference import infer
from enginesmith_shared.graph.opset import raise_opset
from enginesmith_shared.graph.picked_rows import follow_picked_rows
from enginesmith_shared.graph.walk import op_of, operands
from enginesmith_shared.graph.writer import INT64, OPSET, Tensor, Writer
from enginesmith_shared.precisions import PRECISIONS, Precision
from enginesmith_shared.rewrites.lowering import lower
from enginesmith_shared.scoring.records import PickedRows, Ties
from enginesmith_shared.sparse.capacities import fit_capacities
from enginesmith_shared.targets import Target

log = logging.getLogger("enginesmith.runtime")

_MARGIN, _SECOND, _SHAPE = "enginesmith/margin", "enginesmith/second", "enginesmith/shape/"


class TieFinder:
    """For one fp32 graph. Nothing is built until a tie is asked for, and a graph with no decision is never run."""

    def __init__(self, model: ir.Model, signature: Signature) -> None:
        self._model, self._signature = model, signature

    @property
    def has_decisions(self) -> bool:
        return self._split is not None

    def for_inputs(self, inputs: Arrays, outputs: Arrays) -> Callable[[Precision], Ties]:
        """The ties of one sample, by precision. `outputs` is what the graph gives for it."""

        @cache
        def before_decisions() -> Arrays:
            assert self._split
            return self._split.run_head(inputs)

        @cache
        def ties(precision: Precision) -> Ties:
            if self._split is None:
                return Ties()
            alternatives, rows = [], dict[str, PickedRows]()
            for second in (False, True):
                with suppress(EnginesmithError):  # a flip can lead where the model cannot go
                    produced = self._split.run_tail(before_decisions(), PRECISIONS[precision].tie_margin, second)
                    flipped = visible_outputs(self._signature, produced)
                    alternatives.append(_changed_outputs(outputs, flipped))
                    rows = self._split.picked_rows(produced) | rows
            return Ties(alternatives, rows) if any(alternatives) else Ties()

        return ties

    @cached_property
    def _split(self) -> _SplitGraph | None:
        if not any(op_of(node) in decisions.OP_TYPES for node in self._model.graph):
            return None
        try:
            model = sorted_copy(self._model)
            fit_capacities(model)
            lower(model, Target("cpu"))
            raise_opset(model, OPSET)
            infer(model)
            return _SplitGraph(model) if decisions.find_decisions(model.graph) else None
        except EnginesmithError as error:
            log.warning("ties cannot be told from errors in this graph: %s", error.message)
            return None


def _changed_outputs(outputs: Arrays, other: Arrays) -> Arrays:
    """Those of `other` that are not equal to their twins in `outputs`."""
    return {name: array for name, array in other.items() if not np.array_equal(array, outputs[name])}


class _SplitGraph:
    """The graph cut in two before its decisions, so that the head, most of the work, runs once for a sample."""

    def __init__(self, model: ir.Model) -> None:
        self._graph = model.graph
        self._affected = _downstream(model.graph)
        read = [value for node in model.graph if node in self._affected for value in operands(node)]
        made_in_head = (
            value
            for value in (*read, *model.graph.outputs)
            if value.producer() is not None and value.producer() not in self._affected
        )
        # A constant is cheaper to make again, and a value of unknown type cannot be an input.
        crossing = [
            str(value.name)
            for value in dict.fromkeys(made_in_head)
            if isinstance(value.type, ir.TensorType) and op_of(value.producer()) != "Constant"
        ]
        self._head = open_graph(_head(model.clone(), crossing)) if crossing else None
        tail = _tail(model.clone(), crossing)
        self._tail_inputs = [str(value.name) for value in graph_inputs(tail)]
        self._tail = open_graph(tail)

    def run_head(self, inputs: Arrays) -> Arrays:
        return {**inputs, **(self._head.run(inputs, 0) if self._head else {})}

    def run_tail(self, known: Arrays, margin: float, second: bool) -> Arrays:
        known = {**known, _MARGIN: np.array(margin, np.float32), _SECOND: np.array(second)}
        return known | self._tail.run({name: known[name] for name in self._tail_inputs}, 0)

    def picked_rows(self, produced: Arrays) -> dict[str, PickedRows]:
        shapes = {
            name.removeprefix(_SHAPE): tuple(a.tolist()) for name, a in produced.items() if name.startswith(_SHAPE)
        }
        return follow_picked_rows(self._graph, self._affected, shapes)


def _downstream(graph: ir.Graph) -> set[ir.Node]:
    """The decisions, and every node that depends on one."""
    affected = set(decisions.find_decisions(graph))
    for node in graph:
        if any(value.producer() in affected for value in operands(node)):
            affected.add(node)
    return affected


def _head(model: ir.Model, crossing: list[str]) -> ir.Model:
    values = {value.name: value for node in model.graph for value in node.outputs}
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in crossing)
    return model


def _tail(model: ir.Model, crossing: list[str]) -> ir.Model:
    """The rest, with its ties flipped. It also gives the shape of each value that depends on a decision."""
    graph, affected = model.graph, _downstream(model.graph)
    found = decisions.find_decisions(graph)
    values = {value.name: value for node in graph for value in node.outputs}
    for name in crossing:
        made = values[name]
        if made.is_graph_output():
            graph.outputs.remove(made)
        given = ir.Value(name=name, type=made.type)
        made.name = f"{name}/in_head"
        made.replace_all_uses_with(given)
        graph.inputs.append(given)
    writer = Writer(_SHAPE)
    for value in (value for node in graph if node in affected for value in node.outputs):
        if value.name and isinstance(value.type, ir.TensorType):
            shape = Tensor(writer, value).op("Shape", dtype=INT64).value
            shape.name = f"{_SHAPE}{value.name}"
            graph.outputs.append(shape)
    graph.extend(writer.take())
    controls = ir.val(_MARGIN, ir.DataType.FLOAT, ()), ir.val(_SECOND, ir.DataType.BOOL, ())
    graph.inputs.extend(controls)
    decisions.flip_ties(found, *controls)
    return model
