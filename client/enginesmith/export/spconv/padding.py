"""Keeping padding rows out of the user's own operators.

An operator that meets padded rows either treats each row by itself, or has a rule that hides the padding from it.
Any other is refused. A rule may edit its node or raise `PaddingShows`, and returns the rows that it used up: those
that its inputs have and its outputs need not.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from enginesmith.export import cleanup, source_lines
from enginesmith.export.spconv import rules_for_indices, rules_for_sizes, rules_for_values
from enginesmith.export.spconv.rows import PaddedGraph, PaddingShows, Rows
from enginesmith_shared.errors import ExportError
from enginesmith_shared.graph.walk import operands

_RULES: dict[str, Callable[[PaddedGraph, ir.Node], list[Rows] | None]] = {
    **rules_for_values.RULES,
    **rules_for_indices.RULES,
    **rules_for_sizes.RULES,
}


def protect(padded: PaddedGraph, node: ir.Node) -> None:
    """Rewrite one standard node so that its result does not depend on the padding."""
    given = _rows_in(padded, operands(node))
    kept = _rows_in(padded, node.outputs)
    mixed = any(map(padded.mixes_rows, node.outputs))
    if not given and not kept and not mixed:
        return
    try:
        known = all(value.shape is not None for value in (*node.inputs, *node.outputs) if value is not None)
        invented = kept - given and node.op_type not in rules_for_sizes.RULES
        if node.op_type not in _RULES or not known or mixed or invented:
            raise PaddingShows
        if given - kept - set(_RULES[node.op_type](padded, node) or ()):
            raise PaddingShows
    except PaddingShows:
        layers = " and ".join(sorted(f"layer {rows.layer}" for rows in given | kept)) or "a strided layer"
        raise ExportError(
            f"{_describe(node)} works across the rows after {layers}, and would see their padding"
            + source_lines.where(cleanup.node_stack(node)),
            "apply it after dense(), or return the sparse tensor and apply it to the engine's output",
        ) from None


def _rows_in(padded: PaddedGraph, values: Iterable[ir.Value | None]) -> set[Rows]:
    return {rows for value in values for rows in padded.padded_axes(value).values()}


def _describe(node: ir.Node) -> str:
    target = node.metadata_props.get("pkg.torch.onnx.fx_node", "").partition("target=torch.ops.aten.")[2]
    return f"{target.partition('.')[0]} ({node.op_type})" if target else node.op_type
