"""Attention that gives zeros for a query with every key masked, as PyTorch does."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from enginesmith.export.pytorch import private
from enginesmith.export.pytorch.translations.base import aten, constant, like, op


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The rows are cleared after the second product, so that TensorRT still sees an attention that it can fuse."""
    settings = (dropout_p, is_causal, scale, enable_gqa)
    if attn_mask is None:
        return private.translate_attention(query, key, value, None, *settings)
    keys = constant([-1])
    if attn_mask.dtype == ir.DataType.BOOL:
        hidden = op.Equal(op.ReduceMax(op.Cast(attn_mask, to=ir.DataType.INT32), keys), constant(0, ir.DataType.INT32))
    else:
        hidden = op.Equal(op.ReduceMax(attn_mask, keys), like(-math.inf, attn_mask))
        dtype, attn_mask = attn_mask.dtype, op.Where(hidden, like(0, attn_mask), attn_mask)
        attn_mask.dtype = dtype
    return op.Where(hidden, like(0, value), private.translate_attention(query, key, value, attn_mask, *settings))


TRANSLATIONS: dict[Any, Any] = {aten.scaled_dot_product_attention.default: _attention}
