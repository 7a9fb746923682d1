"""Turning float64 into float32, which TensorRT would do without a word."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

_DOUBLE, _FLOAT = ir.DataType.DOUBLE, ir.DataType.FLOAT


def narrow_value(value: ir.Value) -> bool:
    """Tells whether it was a float64 constant."""
    tensor = value.const_value
    if value.dtype == _DOUBLE:
        value.dtype = _FLOAT
    if tensor is None or tensor.dtype != _DOUBLE:
        return False
    value.const_value = _narrowed(tensor)
    return True


def narrow_attributes(node: ir.Node) -> bool:
    """Tells whether any held or asked for float64."""
    changed = False
    for name, attribute in list(node.attributes.items()):
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype == _DOUBLE:
            node.attributes[name] = ir.AttrTensor(name, _narrowed(attribute.as_tensor()))
            changed = True
        elif node.domain in ("", "ai.onnx") and name in ("to", "dtype") and attribute.value == _DOUBLE:
            node.attributes[name] = ir.AttrInt64(name, _FLOAT)
            changed = True
    return changed


def _narrowed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A finite value stays finite: the lowest float64 is a common mask."""
    array, limit = tensor.numpy(), np.finfo(np.float32).max
    clipped = np.where(np.isfinite(array), np.clip(array, -limit, limit), array)
    return ir.tensor(clipped.astype(np.float32), name=tensor.name)
