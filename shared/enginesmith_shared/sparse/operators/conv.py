"""`Conv`: convolves features along a map."""

from __future__ import annotations

from enginesmith_shared.graph.writer import Tensor
from enginesmith_shared.sparse.exact import PairMap
from enginesmith_shared.sparse.operators.base import (
    FeatureLayer,
)
from enginesmith_shared.sparse.padded import by_id


class Conv(FeatureLayer):
    def padded(self, features: Tensor, links: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        """`weight` is [taps * input channels, output channels]."""
        return [by_id(features, links).op("Flatten", axis=1).op("MatMul", weight) + bias]

    def exact(self, features: Tensor, links: PairMap, weight: Tensor, bias: Tensor) -> list[Tensor]:
        taps = len(links.taps)
        weights = weight.writer.node("Split", [weight], [weight.dtype] * taps, {"axis": 0, "num_outputs": taps})
        if None in links.taps:
            total = features.op("Gemm", weights[links.taps.index(None)], bias)
        else:
            total = bias.op("Expand", links.rows.concat([1]))
        for pairs, tap_weight in zip(links.taps, weights, strict=True):
            if pairs:
                products = features.rows(pairs.sources).op("MatMul", tap_weight)
                total = total.op("ScatterND", pairs.targets.unsqueeze(1), products, reduction="add")
        return [total]
