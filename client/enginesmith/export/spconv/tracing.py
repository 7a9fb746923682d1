"""Tracing spconv's layers as sparse nodes.

The trace describes exact sizes: the row count after a strided layer is a symbol of its own, which marks every tensor
that the user's code derives from those rows. `finalizer` and `padding` then turn that into capacities.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import spconv.pytorch as spconv
import torch
from spconv.pytorch.conv import SparseConvolutionBase
from spconv.pytorch.pool import SparseMaxPool
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from enginesmith.export.spconv.batch_reads import Place, ReplayReads
from enginesmith.export.spconv.layers import DENSE, LayerNames, Patch, output_shape, patched, window_of
from enginesmith_shared.errors import ExportError
from enginesmith_shared.sparse.geometry import Grid, Window
from enginesmith_shared.sparse.operators import DOMAIN, VERSION, attributes_for


@dataclass
class _Sites:
    """One list of voxels, with the maps already made from it."""

    indices: torch.Tensor
    """As the user's code sees them."""
    coords: torch.Tensor
    """As the sparse nodes take them."""
    grid: Grid
    routes: dict[object, _Route] = field(default_factory=dict)


@dataclass(frozen=True)
class _Route:
    """What spconv keeps under an `indice_key`."""

    source: _Sites
    target: _Sites
    links: torch.Tensor


@contextmanager
def sparse_trace(names: LayerNames, batch_reads: Mapping[Place, int], largest_batch: int) -> Iterator[None]:
    reads = ReplayReads(batch_reads)
    tracer = _Tracer(names, reads, largest_batch)
    patches: list[Patch] = [
        (SparseConvolutionBase, "_conv_forward", tracer.convolve),
        (SparseMaxPool, "forward", tracer.pool),
        (spconv.SparseConvTensor, "dense", tracer.dense),
    ]
    with patched(names, patches), reads if batch_reads else nullcontext():
        yield


class _Tracer:
    def __init__(self, names: LayerNames, reads: ReplayReads, largest_batch: int) -> None:
        self._names = names
        self._reads = reads
        self._largest_batch = largest_batch
        self._known: dict[object, _Sites] = {}

    def convolve(
        self, original: Any, layer: Any, _: bool, tensor: Any, weight: Any, bias: Any, added: Any = None, **kwargs: Any
    ) -> Any:
        if layer.conv1x1:
            return original(layer, False, tensor, weight, bias, added, **kwargs)
        route = self._route(layer, tensor)
        features = _features("Conv", tensor, route, len(weight), weight, bias)
        return _result(layer, tensor, route, features if added is None else features + added.features)

    def pool(self, original: object, layer: Any, tensor: Any) -> Any:
        route = self._strided(layer, self._sites(tensor, self._names(layer)))
        features = _features("MaxPool", tensor, route, tensor.features.shape[1])
        return _result(layer, tensor, route, features)

    def dense(self, original: object, tensor: Any, channels_first: bool = True) -> torch.Tensor:
        sites, channels = self._sites(tensor, DENSE), tensor.features.shape[1]
        shape = [channels, *sites.grid.shape] if channels_first else [*sites.grid.shape, channels]
        return _symbolic(
            "Dense",
            [tensor.features, sites.coords, _batch(tensor)],
            attributes_for(sites.grid, channels_first=channels_first),
            [(tensor.features.dtype, [tensor.batch_size, *shape])],
        )[0]

    def _route(self, layer: Any, tensor: Any) -> _Route:
        shared: _Route | None = tensor.find_indice_pair(layer.indice_key)
        sites = self._sites(tensor, self._names(layer))
        if layer.inverse:
            assert shared is not None  # the eager run would have failed
            shape = [shared.source.coords.shape[0], shared.links.shape[1]]
            (links,) = _symbolic("Invert", [shared.links, shared.source.coords], {}, [(torch.int32, shape)])
            return _Route(shared.target, shared.source, links)
        if not layer.subm:
            return self._strided(layer, sites)
        window = Window.centred(layer.kernel_size, layer.dilation)
        if shared is None and window not in sites.routes:
            outputs = [(torch.int32, [sites.coords.shape[0], window.taps])]
            (links,) = _symbolic("Neighbours", [sites.coords], attributes_for(sites.grid, window), outputs)
            sites.routes[window] = _Route(sites, sites, links)
        return shared or sites.routes[window]

    def _strided(self, layer: Any, sites: _Sites) -> _Route:
        """Layers of one geometry share their rows, so that a shortcut can be added to its block."""
        window, grid = window_of(layer), replace(sites.grid, shape=output_shape(layer, sites.grid.shape))
        if (window, grid) not in sites.routes:
            attributes = attributes_for(grid, window) | {"layer": self._names(layer)}
            (count,) = _symbolic("Count", [sites.coords], attributes, [(torch.int64, [])])
            rows = count.item()
            torch._check(rows >= 1)  # PyTorch's layers branch on emptiness; the graph needs no such case
            outputs = [(torch.int32, [rows, len(grid.extents)]), (torch.int32, [rows, window.taps])]
            coords, links = _symbolic("Resample", [sites.coords, count], attributes, outputs)
            indices = coords.clone()  # the user's code may edit it in place
            target = self._known[_identity(indices, grid)] = _Sites(indices, coords, grid)
            sites.routes[window, grid] = _Route(sites, target, links)
        return sites.routes[window, grid]

    def _sites(self, tensor: Any, layer: str) -> _Sites:
        batch, indices = tensor.batch_size, tensor.indices
        if isinstance(batch, torch.SymInt) and free_unbacked_symbols(batch):
            raise ExportError(
                f"the batch size of the tensor that {layer} takes is read from data, and differs between the frames",
                "give every frame the same batch size, or take it from the shape of an input that has a free axis",
            )
        torch._check(tensor.features.shape[0] == indices.shape[0])
        grid = Grid(batch if isinstance(batch, int) else self._largest_batch, tuple(tensor.spatial_shape))
        if _identity(indices, grid) not in self._known:
            reads = self._reads.replayed
            attributes = attributes_for(grid) | {"layer": layer}
            if reads:
                attributes["reads"] = [value for _, value in reads]
            inputs = [indices, _batch(tensor), *(read for read, _ in reads)]
            (coords,) = _symbolic("Voxels", inputs, attributes, [(torch.int32, indices.shape)])
            self._known[_identity(indices, grid)] = _Sites(indices, coords, grid)
        return self._known[_identity(indices, grid)]


def _identity(indices: torch.Tensor, grid: Grid) -> object:
    return id(indices), indices._version, grid


def _batch(tensor: Any) -> torch.Tensor:
    return torch.full((1,), tensor.batch_size, dtype=torch.int64)


def _result(layer: Any, tensor: Any, route: _Route, features: torch.Tensor) -> Any:
    result = tensor.replace_feature(features)
    result.indices, result.spatial_shape = route.target.indices, list(route.target.grid.shape)
    if layer.indice_key is not None:
        result.indice_dict = {layer.indice_key: route, **tensor.indice_dict}
    return result


def _features(kind: str, tensor: Any, route: _Route, channels: int, *parameters: torch.Tensor | None) -> torch.Tensor:
    outputs = [(tensor.features.dtype, [route.links.shape[0], channels])]
    return _symbolic(kind, [tensor.features, route.links, *parameters], {}, outputs)[0]


def _symbolic(
    kind: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: Sequence[tuple[torch.dtype, Sequence[Any]]]
) -> Sequence[torch.Tensor]:
    dtypes, shapes = zip(*outputs, strict=True)
    name = f"{DOMAIN}::{kind}"
    if len(outputs) == 1:
        return [torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtypes[0], shape=shapes[0], version=VERSION)]
    return torch.onnx.ops.symbolic_multi_out(name, inputs, attributes, dtypes=dtypes, shapes=shapes, version=VERSION)
