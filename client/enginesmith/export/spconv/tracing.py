"""Tracing spconv's layers as sparse nodes.

The trace describes exact sizes: the row count after a strided layer is a symbol of its own, which marks every tensor
that the user's code derives from those rows. `finalize` and `padding` then turn that into capacities.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from enginesmith.export.pytorch import private
from enginesmith.export.pytorch.private import free_unbacked_symbols
from enginesmith.export.spconv.batch_reads import ReplayReads
from enginesmith.export.spconv.layers import LayerNames, output_shape, window_of
from enginesmith_shared.errors import ExportError
from enginesmith_shared.sparse.geometry import Grid, Window
from enginesmith_shared.sparse.nodes import DOMAIN, VERSION, attributes_for


@dataclass
class Sites:
    """One list of voxels, with the maps already made from it."""

    indices: torch.Tensor
    """As the user's code sees them."""
    coords: torch.Tensor
    """As the sparse nodes take them."""
    grid: Grid
    routes: dict[object, Route] = field(default_factory=dict)


@dataclass(frozen=True)
class Route:
    """What spconv keeps under an `indice_key`."""

    source: Sites
    target: Sites
    links: torch.Tensor


class Tracer:
    """Writes the nodes that list voxels and map them to each other, each once however many layers share it."""

    def __init__(self, names: LayerNames, reads: ReplayReads, largest_batch: int) -> None:
        self.names = names
        self._reads = reads
        self._largest_batch = largest_batch
        self._known: dict[object, Sites] = {}

    def route(self, layer: Any, tensor: Any) -> Route:
        shared: Route | None = tensor.find_indice_pair(layer.indice_key)
        sites = self.sites(tensor, self.names(layer))
        if layer.inverse:
            assert shared is not None  # the eager run would have failed
            shape = [shared.source.coords.shape[0], shared.links.shape[1]]
            (links,) = sparse_node("Invert", [shared.links, shared.source.coords], {}, [(torch.int32, shape)])
            return Route(shared.target, shared.source, links)
        if not layer.subm:
            return self.strided(layer, sites)
        window = Window.centred(layer.kernel_size, layer.dilation)
        if shared is None and window not in sites.routes:
            outputs = [(torch.int32, [sites.coords.shape[0], window.taps])]
            (links,) = sparse_node("Neighbours", [sites.coords], attributes_for(sites.grid, window), outputs)
            sites.routes[window] = Route(sites, sites, links)
        return shared or sites.routes[window]

    def strided(self, layer: Any, sites: Sites) -> Route:
        """Layers of one geometry share their rows, so that a shortcut can be added to its block."""
        window, grid = window_of(layer), replace(sites.grid, shape=output_shape(layer, sites.grid.shape))
        if (window, grid) not in sites.routes:
            attributes = attributes_for(grid, window) | {"layer": self.names(layer)}
            (count,) = sparse_node("Count", [sites.coords], attributes, [(torch.int64, [])])
            rows = count.item()
            private.assume(rows >= 1)  # PyTorch's layers branch on emptiness; the graph needs no such case
            outputs = [(torch.int32, [rows, len(grid.extents)]), (torch.int32, [rows, window.taps])]
            coords, links = sparse_node("Resample", [sites.coords, count], attributes, outputs)
            indices = coords.clone()  # the user's code may edit it in place
            target = self._known[_identity(indices, grid)] = Sites(indices, coords, grid)
            sites.routes[window, grid] = Route(sites, target, links)
        return sites.routes[window, grid]

    def sites(self, tensor: Any, layer: str) -> Sites:
        batch, indices = tensor.batch_size, tensor.indices
        if isinstance(batch, torch.SymInt) and free_unbacked_symbols(batch):
            raise ExportError(
                f"the batch size of the tensor that {layer} takes is read from data, and differs between the frames",
                "give every frame the same batch size, or take it from the shape of an input that has a free axis",
            )
        private.assume(tensor.features.shape[0] == indices.shape[0])
        grid = Grid(batch if isinstance(batch, int) else self._largest_batch, tuple(tensor.spatial_shape))
        if _identity(indices, grid) not in self._known:
            reads = self._reads.replayed
            attributes = attributes_for(grid) | {"layer": layer}
            if reads:
                attributes["reads"] = [value for _, value in reads]
            inputs = [indices, batch_of(tensor), *(read for read, _ in reads)]
            (coords,) = sparse_node("Voxels", inputs, attributes, [(torch.int32, indices.shape)])
            self._known[_identity(indices, grid)] = Sites(indices, coords, grid)
        return self._known[_identity(indices, grid)]


def _identity(indices: torch.Tensor, grid: Grid) -> object:
    return id(indices), private.edit_count(indices), grid


def batch_of(tensor: Any) -> torch.Tensor:
    return torch.full((1,), tensor.batch_size, dtype=torch.int64)


def sparse_result(layer: Any, tensor: Any, route: Route, features: torch.Tensor) -> Any:
    result = tensor.replace_feature(features)
    result.indices, result.spatial_shape = route.target.indices, list(route.target.grid.shape)
    if layer.indice_key is not None:
        result.indice_dict = {layer.indice_key: route, **tensor.indice_dict}
    return result


def features_node(
    kind: str, tensor: Any, route: Route, channels: int, *parameters: torch.Tensor | None
) -> torch.Tensor:
    outputs = [(tensor.features.dtype, [route.links.shape[0], channels])]
    return sparse_node(kind, [tensor.features, route.links, *parameters], {}, outputs)[0]


def sparse_node(
    kind: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: Sequence[tuple[torch.dtype, Sequence[Any]]]
) -> Sequence[torch.Tensor]:
    dtypes, shapes = zip(*outputs, strict=True)
    name = f"{DOMAIN}::{kind}"
    if len(outputs) == 1:
        return [torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtypes[0], shape=shapes[0], version=VERSION)]
    return torch.onnx.ops.symbolic_multi_out(name, inputs, attributes, dtypes=dtypes, shapes=shapes, version=VERSION)
