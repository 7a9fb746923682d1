"""LSTM, GRU and RNN layers as the ONNX operators of those names, which take any length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# PyTorch's function: the ONNX operator, where each of its gates lies in PyTorch's weights, and its activation
KINDS = {
    "lstm": ("LSTM", (0, 3, 1, 2), None),
    "gru": ("GRU", (1, 0, 2), None),
    "rnn_tanh": ("RNN", (0,), "Tanh"),
    "rnn_relu": ("RNN", (0,), "Relu"),
}


def recurrent(name: str, x: Tensor, state: Any, weights: Any, *settings: Any) -> Any:
    """One ONNX node for each layer. PyTorch's own tracing unrolls the steps, or bakes their count into a reshape."""
    is_packed = len(settings) != 6 or not isinstance(settings[0], bool)
    states = list(state) if isinstance(state, tuple | list) else [state]
    if is_packed or states[0].shape[2] != states[-1].shape[2]:  # ONNX has no projections
        return NotImplemented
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
    operator, gate_order, activation = KINDS[name]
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
