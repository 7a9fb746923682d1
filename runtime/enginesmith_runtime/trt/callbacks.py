"""Objects that TensorRT calls back. Their bases come from the module in use, so the classes are made late."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from enginesmith_runtime.trt.tensors import Tensor
from enginesmith_shared.errors import ExecutionError


def output_allocator(trt: Any, tensor: Tensor, failures: list[ExecutionError]) -> Any:
    """Sizes `tensor` during the run. TensorRT swallows what a callback raises, so errors go to `failures`."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            try:
                return tensor.reserve(size)
            except ExecutionError as error:
                failures.append(error)
                return 0

        def notify_shape(self, name: str, shape: Any) -> None:
            tensor.shape = tuple(shape)

    return Allocator()


def layer_profiler(trt: Any, milliseconds: defaultdict[str, float]) -> Any:
    """Adds each layer's time to `milliseconds`."""

    class Profiler(trt.IProfiler):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProfiler.__init__(self)

        def report_layer_time(self, name: str, ms: float) -> None:
            milliseconds[name] += ms

    return Profiler()
