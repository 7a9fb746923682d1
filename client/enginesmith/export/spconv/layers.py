"""spconv's layers: their names and geometry, which of them are refused, and how their code is swapped for a while."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import spconv.pytorch as spconv
import torch
from cumm import tensorview
from spconv.pytorch import functional, ops
from spconv.pytorch.pool import SparseAvgPool, SparseGlobalMaxOrAvgPool
from spconv.pytorch.spatial import RemoveDuplicate
from spconv.pytorch.tables import AddTableMisaligned
from torch import nn

from enginesmith.export.pytorch import private
from enginesmith_shared.errors import ExportError
from enginesmith_shared.sparse.geometry import Window

Patch = tuple[Any, str, Callable[..., Any]]
"""An owner, the name of its function, and a replacement that takes the original first."""

DENSE = "dense()"
"""Stands for a layer's name where a tensor is made dense."""
_ALIGNED = "add tensors that have the same voxels, with AddTable or replace_feature, or add them after dense()"


class LayerNames:
    def __init__(self, root: nn.Module) -> None:
        self._paths: dict[nn.Module, str] = {module: path for path, module in root.named_modules() if path}

    def __call__(self, layer: nn.Module) -> str:
        return self._paths.get(layer, type(layer).__name__)

    def refusal(self, layer: nn.Module, reason: str, hint: str) -> ExportError:
        return ExportError(f"layer {self(layer)} ({type(layer).__name__}) {reason}", hint)


def window_of(layer: Any) -> Window:
    return Window(
        tuple(layer.kernel_size),
        tuple(layer.stride),
        tuple(layer.padding),
        tuple(layer.dilation),
        getattr(layer, "transposed", False),
    )


def output_shape(layer: Any, shape: Sequence[int]) -> tuple[int, ...]:
    geometry = (shape, layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    if window_of(layer).transposed:
        return tuple(ops.get_deconv_output_size(*geometry, layer.output_padding))
    return tuple(ops.get_conv_output_size(*geometry))


def check_convolution(names: LayerNames, layer: Any, weight: torch.Tensor) -> None:
    if weight.is_quantized:
        raise names.refusal(layer, "is quantised", "prepare the float model, and compile it with --precision int8")
    if layer.act_type != tensorview.gemm.Activation.None_:
        raise names.refusal(layer, "has a fused activation", "prepare the model as it was before fusing")


def patched(names: LayerNames, operators: Sequence[Patch]) -> AbstractContextManager[None]:
    """Replace the operators' methods, refuse the layers that have no operator, and make the rest traceable."""
    supported = [(owner, name) for owner, name, _ in operators]
    return replaced([*operators, *(each for each in _common_patches(names) if each[:2] not in supported)])


@contextmanager
def replaced(patches: Sequence[Patch]) -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, replacement in patches:
            stack.enter_context(mock.patch.object(owner, name, _bound(replacement, getattr(owner, name))))
        yield


def _bound(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: replacement(original, *args, **kwargs)


def _common_patches(names: LayerNames) -> list[Patch]:
    def refuse_layer(hint: str, original: object, layer: nn.Module, *args: object) -> None:
        raise names.refusal(layer, "is not supported", hint)

    return [
        (SparseAvgPool, "forward", partial(refuse_layer, "use SparseMaxPool or a strided convolution")),
        (RemoveDuplicate, "forward", partial(refuse_layer, "remove repeated voxels before the model")),
        (AddTableMisaligned, "forward", partial(refuse_layer, _ALIGNED)),
        (SparseGlobalMaxOrAvgPool, "forward", partial(refuse_layer, "take .features.mean(0) or .features.amax(0)")),
        (functional, "sparse_add", partial(_refuse_call, "sparse_add", _ALIGNED)),
        (functional, "sparse_add_hash_based", partial(_refuse_call, "sparse_add_hash_based", _ALIGNED)),
        (
            spconv.SparseConvTensor,
            "from_dense",
            partial(_refuse_call, "SparseConvTensor.from_dense", "pass features and coordinates as inputs"),
        ),
        (spconv.SparseConvTensor, "__init__", _create),
        (spconv.SparseSequential, "forward", _run_sequence),
    ]


def _refuse_call(name: str, hint: str, *args: object) -> None:
    raise ExportError(f"spconv's {name} is not supported", hint)


def _create(
    original: Callable[..., None],
    tensor: Any,
    features: torch.Tensor,
    indices: torch.Tensor,
    spatial_shape: Sequence[int],
    batch_size: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    batch = batch_size if isinstance(batch_size, torch.SymInt) else int(batch_size)
    original(tensor, features, indices, spatial_shape, 1, *args, **kwargs)
    tensor.batch_size = batch  # set afterwards, since spconv's assertion cannot be decided on a symbol


def _run_sequence(original: object, sequence: nn.Module, tensor: Any) -> Any:
    """Run a SparseSequential without skipping layers.

    spconv skips ordinary layers when there are no voxels: a branch on the size, which also keeps the old width.
    """
    for layer in private.children_of(sequence).values():
        assert layer is not None
        if isinstance(tensor, spconv.SparseConvTensor) and not spconv.modules.is_spconv_module(layer):
            tensor = tensor.replace_feature(layer(tensor.features))
        else:
            tensor = layer(tensor)
    return tensor
