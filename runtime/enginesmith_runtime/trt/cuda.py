"""The CUDA driver API, with every status checked.

The driver API needs no CUDA toolkit, and lets a call borrow a GPU without changing the caller's current device.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from enginesmith_shared.errors import ExecutionError
from enginesmith_shared.system.extras import require
from enginesmith_shared.targets import nominal_gigabytes

_NAME_BYTES = 256
_HINTS = {
    "CUDA_ERROR_OUT_OF_MEMORY": "free some GPU memory, or build for a narrower range or a lower precision",
    "CUDA_ERROR_NO_DEVICE": "check nvidia-smi and CUDA_VISIBLE_DEVICES; a container needs --gpus",
}


class NoDriverError(ExecutionError):
    """The machine has no NVIDIA driver."""


class NoGpuError(ExecutionError):
    """The driver shows this process no GPU."""


class Driver:
    """`extra` is the one to name if cuda-bindings is missing."""

    def __init__(self, extra: str = "tensorrt") -> None:
        self.api = require("cuda.bindings.driver", extra)
        try:
            (status,) = self.api.cuInit(0)
        except RuntimeError as error:
            raise NoDriverError(
                "no NVIDIA driver is installed", "use a machine with an NVIDIA GPU and its driver, or compile for cpu"
            ) from error
        _check("cuInit", status)

    def call(self, function: str, *args: Any) -> Any:
        """Call a function by name, and return the value that follows its status, if it has one."""
        try:
            status, *values = getattr(self.api, function)(*args)
        except RuntimeError as error:  # the driver is older than the bindings, and lacks the function
            raise ExecutionError(
                f"CUDA's {function} cannot be called: {error}",
                "install the cuda-bindings release that matches the driver's CUDA version",
            ) from error
        _check(function, status)
        return values[0] if values else None

    def cuda_version(self) -> str:
        """The newest CUDA that the driver supports."""
        version = self.call("cuDriverGetVersion")
        return f"{version // 1000}.{version % 1000 // 10}"

    def device_count(self) -> int:
        return int(self.call("cuDeviceGetCount"))

    def device_name(self, index: int) -> str:
        """The GPU's model. CUDA calls every Jetson of a family by one name, so theirs also has their size."""
        padded: bytes = self.call("cuDeviceGetName", _NAME_BYTES, self.call("cuDeviceGet", index))
        name = padded.partition(b"\0")[0].decode(errors="replace")
        if not self._attribute(index, "INTEGRATED"):
            return name
        size = nominal_gigabytes(self.total_memory(index))
        return f"{name} ({self._attribute(index, 'MULTIPROCESSOR_COUNT')} SMs, {size} GB)"

    def compute_capability(self, index: int) -> int:
        return 10 * self._attribute(index, "COMPUTE_CAPABILITY_MAJOR") + self._attribute(
            index, "COMPUTE_CAPABILITY_MINOR"
        )

    def total_memory(self, index: int) -> int:
        return int(self.call("cuDeviceTotalMem", self.call("cuDeviceGet", index)))

    def _attribute(self, index: int, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self.call("cuDeviceGet", index)))


class Context:
    """A hold on a GPU's primary context: the one that TensorRT, PyTorch and CuPy use, so they share memory with us."""

    def __init__(self, driver: Driver, gpu: int) -> None:
        self.driver = driver
        self.gpu = gpu
        self._device = driver.call("cuDeviceGet", gpu)
        self._handle = driver.call("cuDevicePrimaryCtxRetain", self._device)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU the calling thread's for the block, and then give the caller's own back."""
        self.driver.call("cuCtxPushCurrent", self._handle)
        try:
            yield
        finally:
            self.driver.call("cuCtxPopCurrent")

    def close(self) -> None:
        self.driver.call("cuDevicePrimaryCtxRelease", self._device)


def _check(function: str, status: Any) -> None:
    if status.name != "CUDA_SUCCESS":
        hint = _HINTS.get(status.name, "enginesmith doctor --self-test checks the driver and the GPU")
        kind = NoGpuError if status.name == "CUDA_ERROR_NO_DEVICE" else ExecutionError
        raise kind(f"CUDA's {function} failed with {status.name}", hint)
