"""What the translations have in common. Each takes an ATen operator's arguments, with `ir.Value` for a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset20

aten: Any = torch.ops.aten
op: Any = opset20


def constant(value: Any, dtype: ir.DataType = ir.DataType.INT64) -> Any:
    return op.Constant(value=ir.tensor(np.array(value, dtype.numpy())))


def like(value: Any, tensor: Any) -> Any:
    """A number as a constant of the tensor's type. A tensor stays as it is."""
    return value if isinstance(value, ir.Value) else constant(value, tensor.dtype)


def is_integer(tensor: Any) -> bool:
    return bool(tensor.dtype.is_integer())


def signbit(x: Any) -> Any:
    """Whether a float is negative, which -0.0 is too."""
    return op.Or(op.Less(x, like(0, x)), op.Less(op.Reciprocal(x), like(0, x)))
