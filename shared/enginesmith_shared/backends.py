"""The backends, one row each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Backend = Literal["cpu", "tensorrt", "rtx"]


@dataclass(frozen=True)
class BackendInfo:
    product: str
    module: str
    """The library to import."""
    extra: str
    """The extra that installs it."""
    on_gpu: bool = False
    """Whether its engines run on a GPU. On a CPU, 16-bit floats are computed in fp32."""
    is_tensorrt: bool = False
    """Whether its graphs go through TensorRT's parser, and so have its limits and get its rewrites."""
    builds_on_gpu: bool = False
    """Whether a build times kernels on the GPU that it builds for, so that a target must name one."""
    reserved_bytes: int = 0
    """What it sets aside, once, in an engine with a convolution or a matrix product of any size."""


BACKENDS: dict[Backend, BackendInfo] = {
    "cpu": BackendInfo("ONNX Runtime", "onnxruntime", "cpu"),
    "tensorrt": BackendInfo("TensorRT", "tensorrt", "tensorrt", on_gpu=True, is_tensorrt=True, builds_on_gpu=True),
    "rtx": BackendInfo(
        "TensorRT for RTX", "tensorrt_rtx", "rtx", on_gpu=True, is_tensorrt=True, reserved_bytes=8_192_000
    ),
}
