"""The CUDA driver API, with every status checked.

The driver API needs no CUDA toolkit, and lets a call borrow a GPU without changing the caller's current device.
"""

from __future__ import annotations

from typing import Any

from enginesmith_shared.errors import ExecutionError
from enginesmith_shared.system.extras import require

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
        name: bytes = self.call("cuDeviceGetName", _NAME_BYTES, self.call("cuDeviceGet", index))
        return name.partition(b"\0")[0].decode(errors="replace")

    def compute_capability(self, index: int) -> int:
        device, attributes = self.call("cuDeviceGet", index), self.api.CUdevice_attribute
        major = self.call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = self.call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        return int(major * 10 + minor)

    def total_memory(self, index: int) -> int:
        return int(self.call("cuDeviceTotalMem", self.call("cuDeviceGet", index)))


def _check(function: str, status: Any) -> None:
    if status.name != "CUDA_SUCCESS":
        hint = _HINTS.get(status.name, "enginesmith doctor --self-test checks the driver and the GPU")
        kind = NoGpuError if status.name == "CUDA_ERROR_NO_DEVICE" else ExecutionError
        raise kind(f"CUDA's {function} failed with {status.name}", hint)
