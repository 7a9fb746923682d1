"""A graph's decisions, and a copy of the graph in which those that nearly tie fall the other way.

A decision turns floats that depend on the data into a choice: an argmax, a top-k or sort, a comparison, or NMS.
Candidates tie if they are within `margin` of each other on a scale that is logarithmic for large values and linear for
those below the tensor's mean. One run flips every tie one way, and a `second` run flips it another.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from enginesmith_shared.graph.edit import replace_node
from enginesmith_shared.graph.walk import data_tensors, inputs_of, op_of
from enginesmith_shared.graph.writer import FLOAT, INT64, Tensor, Writer, operands_of

_MASK = 1e9
"""Larger values stand for minus infinity, and say nothing of a tensor's scale."""
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_COPYING = (
    "Cast",
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


@dataclass(frozen=True)
class Controls:
    """The inputs that `flip_ties` adds."""

    margin: Tensor
    second: Tensor


def find_decisions(graph: ir.Graph) -> list[ir.Node]:
    """The decisions among the graph's own nodes. Needs types on the values."""
    data = data_tensors(graph)

    def decides(node: ir.Node) -> bool:
        op_type, operands = op_of(node), inputs_of(node)
        if op_type not in _FLIPS or operands[0].dtype is None:
            return False
        if op_type in ("Equal", *_COMPARISONS):
            # An input that is compared as it came has no error to tie within.
            computed = [value in data and not _is_copy(value) for value in operands]
            return operands[0].dtype.is_floating_point() and (all if op_type == "Equal" else any)(computed)
        scores = operands[1 if op_type == "NonMaxSuppression" else 0]
        return scores in data and scores.dtype is not None and scores.dtype.is_floating_point()

    return [node for node in graph if decides(node)]


def flip_ties(decisions: list[ir.Node], margin: ir.Value, second: ir.Value) -> None:
    """Make each decision's ties flip. Needs the writer's opset, a float `margin` and a bool `second`."""
    for node in decisions:
        operands = operands_of(node)
        writer: Writer = operands[0].writer
        controls = Controls(Tensor(writer, margin), Tensor(writer, second))
        replace_node(node, *_FLIPS[node.op_type](node, operands, controls)[: len(node.outputs)])


def _is_copy(value: ir.Value) -> bool:
    node = value.producer()
    while node is not None and op_of(node) in _COPYING:
        node = inputs_of(node)[0].producer()
    return node is None


def _mean_size(x: Tensor) -> Tensor:
    size = x.cast(FLOAT).op("Abs")
    ordinary = size < _MASK
    total, count = (each.op("ReduceSum", keepdims=0) for each in (size.where(ordinary, 0), ordinary.cast(FLOAT)))
    return total.op("Div", count + 1) + 1e-30


def _in_margins(x: Tensor, scale: Tensor, controls: Controls) -> Tensor:
    """`x` on the scale on which candidates tie if they are at most 1 apart."""
    bounded = x.cast(FLOAT).op("Div", scale)
    return bounded.op("Clip", bounded.like(-1e15), bounded.like(1e15)).op("Asinh").op("Div", controls.margin)


def _choose(condition: Tensor, one: Tensor, other: Tensor) -> Tensor:
    """Where, for bools."""
    return (condition & one).op("Or", ~condition & other)


def _compare(node: ir.Node, operands: list[Tensor], controls: Controls) -> list[Tensor]:
    """The first run counts every near case as true, and the second as false. Equal values stay as they are."""
    left, right = operands
    result = left.op(node.op_type, right)
    scale = _mean_size(left).op("Max", _mean_size(right))
    gap = (_in_margins(left, scale, controls) - _in_margins(right, scale, controls)).op("Abs")
    near = (gap < 1) & ~left.equals(right)
    return [_choose(near, ~controls.second, result)]


def _ranked(x: Tensor, axis: int, count: Tensor, largest: bool, controls: Controls) -> tuple[Tensor, Tensor]:
    """The best `count` along the axis: their scores in margins, larger for better, and their indices."""
    attributes = {"axis": axis, "largest": int(largest)}
    values, indices = x.writer.node("TopK", [x, count], [x.dtype, INT64], attributes)
    scores = _in_margins(values, _mean_size(values), controls)
    return (scores if largest else scores * -1), indices


def _length(x: Tensor, axis: int) -> Tensor:
    return x.op("Shape", dtype=INT64).rows(x.writer.constant([axis]))


def _arg_best(node: ir.Node, operands: list[Tensor], controls: Controls) -> list[Tensor]:
    """The first run takes the runner-up where it ties, and the second takes the third."""
    (x,) = operands
    axis, count = node.attributes.get_int("axis", 0), _length(x, node.attributes.get_int("axis", 0))
    count = count.op("Min", count.like([3]))
    scores, indices = _ranked(x, axis, count, node.op_type == "ArgMax", controls)
    first, rival = count.like([0]), (controls.second.cast(INT64) + count.like([1])).op("Min", count - 1)

    def at(tensor: Tensor, place: Tensor) -> Tensor:
        return tensor.op("Gather", place, axis=axis)

    chosen = at(indices, rival).where(at(scores, first) - at(scores, rival) < 1, at(indices, first))
    return [chosen if node.attributes.get_int("keepdims", 1) else chosen.op("Squeeze", count.like([axis]))]


def _top_k(node: ir.Node, operands: list[Tensor], controls: Controls) -> list[Tensor]:
    """Changes the members that tie at the cut, and reverses each run of members that tie with each other.

    The first run drops every member that ties with an outsider. The second takes the last of those that tie.
    """
    x, k = operands
    axis = node.attributes.get_int("axis", -1)
    length = _length(x, axis)
    scores, indices = _ranked(x, axis, length, bool(node.attributes.get_int("largest", 1)), controls)
    ones = x.writer.full(x.op("Shape", dtype=INT64), 1, INT64)
    places = ones.op("CumSum", ones.like(axis), exclusive=1)
    inside = places < k
    last_in = scores.where(inside, np.inf).reduce("ReduceMin", axis, keep=True)
    first_out = scores.where(~inside, -np.inf).reduce("ReduceMax", axis, keep=True)
    tied_in, tied_out = inside & (scores - first_out < 1), ~inside & (last_in - scores < 1)
    ins, outs = (each.cast(INT64).reduce("ReduceSum", axis, keep=True) for each in (tied_in, tied_out))
    dropped = (places + length).where(tied_in, places)
    mirrored = (k * 2 - ins + outs - 1 - places).where(tied_in.op("Or", tied_out), places)

    def best(keys: Tensor, *, largest: bool) -> Tensor:
        return x.writer.node("TopK", [keys, k], [INT64, INT64], {"axis": axis, "largest": int(largest)})[1]

    def at(tensor: Tensor, where: Tensor) -> Tensor:
        return tensor.op("GatherElements", where, axis=axis)

    members = best(mirrored.where(controls.second, dropped), largest=False)
    order = best(_bucket(at(scores, members), controls).cast(INT64) * length + members, largest=True)
    picked = at(indices, at(members, order))
    return [at(x, picked), picked]


def _bucket(scores: Tensor, controls: Controls) -> Tensor:
    """Buckets that are 2 wide, and shifted by 1 in the second run, so any two scores that tie share one in some run."""
    return ((scores + controls.second.cast(FLOAT)) * 0.5).op("Floor")


def _suppress(node: ir.Node, operands: list[Tensor], controls: Controls) -> list[Tensor]:
    """Loosens both thresholds in the first run and tightens them in the second, and reverses scores that tie."""
    boxes, scores = operands[:2]
    writer = boxes.writer
    most, overlap, least = (
        None if each is None else Tensor(writer, each) for each in (*node.inputs, None, None, None)[2:5]
    )
    sign = scores.like(-1).where(controls.second, 1)
    scale = _mean_size(scores)
    margins = _in_margins(scores, scale, controls)
    reversed_ = _bucket(margins, controls) * 4 - margins
    if least is not None:
        reversed_ = reversed_.where(margins + sign > _in_margins(least, scale, controls), -1e30)
    if overlap is not None:
        overlap = (overlap + controls.margin * sign).op("Clip", overlap.like(0), overlap.like(1))
    attributes = {"center_point_box": node.attributes.get_int("center_point_box", 0)}
    return writer.node(node.op_type, [boxes, reversed_, most, overlap, scores.like([-1e29])], [INT64], attributes)


_FLIPS: dict[str, Callable[[ir.Node, list[Tensor], Controls], list[Tensor]]] = {
    **dict.fromkeys(("Equal", *_COMPARISONS), _compare),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_best),
    "TopK": _top_k,
    "NonMaxSuppression": _suppress,
}


OP_TYPES = frozenset(_FLIPS)
