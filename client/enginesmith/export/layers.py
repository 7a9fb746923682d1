"""PyTorch layers that export wrongly, or only at one size, and what stands for them during a trace."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

# PyTorch's function: the ONNX operator, where each of its gates lies in PyTorch's weights, and its activation
_RECURRENT = {
    "lstm": ("LSTM", (0, 3, 1, 2), None),
    "gru": ("GRU", (1, 0, 2), None),
    "rnn_tanh": ("RNN", (0,), "Tanh"),
    "rnn_relu": ("RNN", (0,), "Relu"),
}


@contextmanager
def exportable_layers() -> Iterator[None]:
    replacements: list[tuple[Any, str, Any]] = [
        *((torch._VF, name, partial(_recurrent, name, getattr(torch._VF, name))) for name in _RECURRENT),
        (nn.TransformerEncoder, "forward", _encoder_forward(nn.TransformerEncoder.forward)),
        (functional, "adaptive_avg_pool1d", partial(_adaptive_average, 1, functional.adaptive_avg_pool1d)),
        (functional, "adaptive_avg_pool2d", partial(_adaptive_average, 2, functional.adaptive_avg_pool2d)),
        (functional, "adaptive_avg_pool3d", partial(_adaptive_average, 3, functional.adaptive_avg_pool3d)),
        (functional, "adaptive_max_pool1d", partial(_global_max, 1, functional.adaptive_max_pool1d)),
        (functional, "adaptive_max_pool2d", partial(_global_max, 2, functional.adaptive_max_pool2d)),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _recurrent(name: str, original: Callable[..., Any], x: Tensor, state: Any, weights: Any, *settings: Any) -> Any:
    """One ONNX node for each layer. PyTorch's own tracing unrolls the steps, or bakes their count into a reshape."""
    is_packed = len(settings) != 6 or not isinstance(settings[0], bool)
    states = list(state) if isinstance(state, tuple | list) else [state]
    if is_packed or states[0].shape[2] != states[-1].shape[2]:  # ONNX has no projections
        return original(x, state, weights, *settings)
    _, layers, _, _, bidirectional, batch_first = settings
    directions, per_layer = 1 + bidirectional, len(weights) // layers
    x = x.transpose(0, 1) if batch_first else x
    finals = []
    for layer in range(layers):
        initial = [each[layer * directions : (layer + 1) * directions] for each in states]
        steps, *final = _recurrent_layer(name, x, initial, weights[layer * per_layer : (layer + 1) * per_layer])
        x = torch.cat([steps[:, 0], steps[:, 1]], 2) if bidirectional else steps[:, 0]
        finals.append(final)
    return (x.transpose(0, 1) if batch_first else x, *(torch.cat(each) for each in zip(*finals, strict=True)))


def _recurrent_layer(name: str, x: Tensor, initial: list[Tensor], weights: Sequence[Tensor]) -> Sequence[Tensor]:
    operator, gate_order, activation = _RECURRENT[name]
    directions, batch, hidden = initial[0].shape
    per_direction = len(weights) // directions

    def stacked(kind: int) -> Tensor:
        each_direction = [
            torch.cat([weight[gate * hidden : (gate + 1) * hidden] for gate in gate_order])
            for weight in weights[kind::per_direction]
        ]
        return torch.stack(each_direction)

    bias = torch.cat([stacked(2), stacked(3)], 1) if per_direction == 4 else None
    attributes: dict[str, Any] = {"hidden_size": hidden, "direction": "bidirectional" if directions == 2 else "forward"}
    if operator == "GRU":
        attributes["linear_before_reset"] = 1
    if activation:
        attributes["activations"] = [activation] * directions
    shapes = [(x.shape[0], directions, batch, hidden), *(each.shape for each in initial)]
    inputs = [x, stacked(0), stacked(1), bias, None, *initial]
    return torch.onnx.ops.symbolic_multi_out(
        operator, inputs, attributes, dtypes=[x.dtype] * len(shapes), shapes=shapes
    )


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


def _pooled_sizes(rank: int, output_size: Any) -> list[Any]:
    return list(output_size) if isinstance(output_size, tuple | list) else [output_size] * rank


def _adaptive_average(rank: int, original: Callable[..., Tensor], input: Tensor, output_size: Any) -> Tensor:
    """Pool each free axis by a matrix of its windows, where PyTorch would fix the windows at the traced size."""
    sizes = _pooled_sizes(rank, output_size)
    if all(size == 1 for size in sizes) or not any(isinstance(side, torch.SymInt) for side in input.shape[-rank:]):
        return original(input, output_size)
    for dim, size in zip(range(-rank, 0), sizes, strict=True):
        if size is not None:
            length = input.shape[dim]
            position, window = torch.arange(length).unsqueeze(1), torch.arange(size)
            inside = ((position + 1) * size > window * length) & (position * size < (window + 1) * length)
            weights = inside.to(input.dtype)
            input = (input.transpose(dim, -1) @ (weights / weights.sum(0))).transpose(dim, -1)
    return input


def _global_max(
    rank: int, original: Callable[..., Any], input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    if return_indices or any(size != 1 for size in _pooled_sizes(rank, output_size)):
        return original(input, output_size, return_indices)
    return input.amax(list(range(-rank, 0)), keepdim=True)
