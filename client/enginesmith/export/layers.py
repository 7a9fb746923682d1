"""PyTorch functions that export wrongly, only at one size or not at all, and what stands for them in a trace.

Each stand-in takes the function's own arguments, and returns `NotImplemented` where PyTorch's way is right.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from enginesmith.export.recurrent import KINDS, recurrent


def _is_free(*sizes: Any) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _per_axis(rank: int, size: Any) -> list[Any]:
    return list(size) * (rank // len(size)) if isinstance(size, tuple | list) else [size] * rank


def _windows(length: Any, count: int) -> Tensor:
    """Whether each of `length` positions lies in each of an adaptive pooling's `count` windows."""
    position, window = torch.arange(length).unsqueeze(1), torch.arange(count)
    inside: Tensor = ((position + 1) * count > window * length) & (position * count < (window + 1) * length)
    return inside


def _adaptive_average(rank: int, input: Tensor, output_size: Any) -> Any:
    counts = _per_axis(rank, output_size)
    if all(count == 1 for count in counts) or not _is_free(*input.shape[-rank:]):
        return NotImplemented
    for dim, count in zip(range(-rank, 0), counts, strict=True):
        if count is not None:
            weights = _windows(input.shape[dim], count).to(input.dtype)
            input = (input.transpose(dim, -1) @ (weights / weights.sum(0))).transpose(dim, -1)
    return input


def _adaptive_max(rank: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    if return_indices:
        return NotImplemented
    for dim, count in zip(range(-rank, 0), _per_axis(rank, output_size), strict=True):
        if count == 1:
            input = input.amax(dim, keepdim=True)
        elif count is not None:
            spread = torch.where(_windows(input.shape[dim], count), input.transpose(dim, -1).unsqueeze(-1), -torch.inf)
            input = spread.amax(-2).transpose(dim, -1)
    return input


def _whole_axis_pool(
    rank: int, reduce: Callable[..., Tensor], input: Tensor, kernel_size: Any, *others: Any, **named: Any
) -> Any:
    """A kernel that is the input's own size, as in `avg_pool2d(x, x.shape[2:])`, is a reduction."""
    kernel = _per_axis(rank, kernel_size)
    axes = list(zip(range(-rank, 0), kernel, input.shape[-rank:], strict=True))
    whole = [dim for dim, side, size in axes if statically_known_true(side == size)]
    is_plain = not others[1:] and not any(named.get(key) for key in ("padding", "return_indices", "divisor_override"))
    if not (is_plain and _is_free(*kernel) and len(whole) == rank):
        return NotImplemented
    return reduce(input, whole, keepdim=True)


def _attention(query: Tensor, key: Tensor, value: Tensor, *others: Any, **named: Any) -> Any:
    """The exporter takes exactly one batch axis and one of heads."""
    if query.ndim >= 4:
        return NotImplemented
    missing = (None,) * (4 - query.ndim)
    attended = functional.scaled_dot_product_attention(query[missing], key[missing], value[missing], *others, **named)
    return attended[(0,) * len(missing)]


def _chunk(input: Tensor, chunks: int, dim: int = 0) -> Any:
    length = input.shape[dim]
    if not _is_free(length):
        return NotImplemented
    size = (length + chunks - 1) // chunks
    count = next(count for count in range(chunks, 0, -1) if count == 1 or (count - 1) * size < length)
    return tuple(torch.ops.aten.slice(input, dim, part * size, (part + 1) * size) for part in range(count))


def _linspace(start: Any, end: Any, steps: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if not _is_free(start, end, steps):
        return NotImplemented
    positions = torch.arange(steps, dtype=torch.float32)
    return (start + positions * (end - start) / positions[-1].clamp(min=1)).to(dtype or torch.float32)


def _eye(n: Any, m: Any = None, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if not _is_free(n, m):
        return NotImplemented
    return (torch.arange(n).unsqueeze(1) == torch.arange(n if m is None else m)).to(dtype or torch.float32)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    distances: Tensor = torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)
    return distances


def _squeeze(input: Tensor, dim: Any = None, *more: int, **others: Any) -> Any:
    """PyTorch leaves an axis alone unless its size is 1, where ONNX fails."""
    if dim is None or more or others or input.ndim == 0:
        return NotImplemented
    dims = dim if isinstance(dim, tuple | list) else [dim]
    ones = [each for each in dims if guard_or_false(input.shape[each] == 1)]
    if not ones:  # still a squeeze, so that a refusal at size 1 can point to this line
        input, ones = input.unsqueeze(0), [0]
    return torch.ops.aten.squeeze.dims(input, ones)


def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask)
    return input.flatten()[mask.flatten()]


_STAND_INS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, name): partial(recurrent, name) for name in KINDS},
    **{
        getattr(functional, f"{name}{rank}d"): partial(stand_in, rank, *arguments)
        for rank in (1, 2, 3)
        for name, stand_in, arguments in (
            ("adaptive_avg_pool", _adaptive_average, ()),
            ("adaptive_max_pool", _adaptive_max, ()),
            ("avg_pool", _whole_axis_pool, (torch.mean,)),
            ("max_pool", _whole_axis_pool, (torch.amax,)),
        )
    },
    **dict.fromkeys([torch.chunk, Tensor.chunk], _chunk),
    **dict.fromkeys([torch.masked_select, Tensor.masked_select], _masked_select),
    **dict.fromkeys([torch.squeeze, Tensor.squeeze], _squeeze),
    functional.scaled_dot_product_attention: _attention,
    torch.cdist: _cdist,
    torch.eye: _eye,
    torch.linspace: _linspace,
}


class _StandIns(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stand_in = _STAND_INS.get(func)
        result = stand_in(*args, **(kwargs or {})) if stand_in else NotImplemented
        return func(*args, **(kwargs or {})) if result is NotImplemented else result


def _encoder_forward(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """In eval mode, PyTorch's fused encoder gives zeros at trailing padding; the path that it traces does not."""

    def forward(
        self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
    ) -> Any:
        fused = getattr(self, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
        if not fused or src_key_padding_mask is None or mask is not None or src.ndim != 3:
            return original(self, src, mask, src_key_padding_mask, is_causal)
        norm, self.norm = self.norm, None
        try:
            encoded = original(self, src, mask, src_key_padding_mask, is_causal)
        finally:
            self.norm = norm
        padding = src_key_padding_mask.to(torch.bool)
        is_trailing = ~(padding[:, :-1] & ~padding[:, 1:]).any()
        encoded = encoded.masked_fill((padding & is_trailing).unsqueeze(-1), 0)
        return encoded if norm is None else norm(encoded)

    return forward


def _causal_as_told(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
    """PyTorch reads the mask's values to choose a faster kernel. Applying the mask gives the same result."""
    return bool(is_causal)


@contextmanager
def exportable_layers() -> Iterator[None]:
    with (
        _StandIns(),
        mock.patch.object(nn.TransformerEncoder, "forward", _encoder_forward(nn.TransformerEncoder.forward)),
        mock.patch.object(nn.modules.transformer, "_detect_is_causal_mask", _causal_as_told),
    ):
        yield
