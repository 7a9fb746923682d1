"""`Neighbours`: finds each voxel's neighbours, for a submanifold layer."""

from __future__ import annotations

import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext

from enginesmith_shared.analysis.dispatch import Device, Operands
from enginesmith_shared.analysis.shapes.dims import Expr
from enginesmith_shared.graph.writer import INT32, Tensor
from enginesmith_shared.sparse.exact import PairMap, by_tap, find_hits, opaque_zero
from enginesmith_shared.sparse.geometry import Grid, Window
from enginesmith_shared.sparse.lookup import (
    Bordered,
    Table,
    key_type,
)
from enginesmith_shared.sparse.nodes import node_settings, settings_of
from enginesmith_shared.sparse.operators.base import (
    Results,
    SparseOperator,
    input_type,
    table_bytes,
)
from enginesmith_shared.sparse.padded import is_real


class Neighbours(SparseOperator):
    def padded(self, coords: Tensor, *, grid: Grid, window: Window) -> list[Tensor]:
        """The map of a submanifold layer."""
        space = Bordered(grid, window)
        keys, real = space.keys(coords), is_real(coords)
        wanted = (keys.where(real, space.spare).unsqueeze(1) + space.steps).reshape(-1)
        table = Table(keys.where(real, space.size), space.size + 1)  # so that a padding row finds not even itself
        return [table.find(wanted).view(coords.length(), window.taps)]

    def exact(self, coords: Tensor, *, grid: Grid, window: Window) -> list[PairMap]:
        """Being neighbours is mutual, so only the taps before the centre are looked up."""
        space, half = Bordered(grid, window), window.taps // 2
        keys = space.keys(coords)
        found = Table(keys, space.size, opaque_zero(coords)).find((keys + space.steps[:half, None]).reshape(-1))
        hits, targets, sizes = find_hits(found > 0, coords.length(), half)
        before = by_tap(found.pick(hits) - 1, targets, sizes, half)
        return [PairMap([*before, None, *(pairs.reversed() for pairs in reversed(before))], coords.length())]

    def shapes(self, ctx: ShapeInferenceContext, node: ir.Node) -> Results:
        (rows, _), _ = input_type(node, 0)
        return [((rows, node_settings(node)["window"].taps), INT32)]

    def scratch(self, device: Device, inputs: Operands) -> Expr:
        """The table, and the key that each tap of each row looks up in it."""
        settings = settings_of(inputs.attributes)
        rows, size = inputs[0][0], Bordered(settings["grid"], settings["window"]).size
        return table_bytes(rows, size) + rows * settings["window"].taps * key_type(size).itemsize
