"""Results that stay in GPU memory, and the pool that their memory comes from and returns to."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections import deque
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from enginesmith_runtime.runner import LEGACY_DEFAULT_STREAM, DeviceArray
from enginesmith_runtime.trt.cuda import Context, Driver
from enginesmith_runtime.trt.stream import Buffer, order_streams
from enginesmith_shared.errors import ExecutionError

_SPARE_BUFFERS = 4
_DLPACK_CUDA, _DLPACK_BFLOAT, _DLPACK_NO_WAIT = 2, 4, -1


@dataclass(frozen=True)
class GpuArray(DeviceArray):
    """A result in GPU memory, in C order. `torch.from_dlpack`, `cupy.asarray` and any engine take it with no copy."""

    gpu: int

    def first_rows(self, rows: int) -> GpuArray:
        return replace(self, shape=(min(rows, self.shape[0]), *self.shape[1:]))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address if self.nbytes else 0, False)
        return {"version": 3, "data": data, "shape": self.shape, "typestr": self.dtype.str, "stream": self.stream}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.gpu

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("the array can only be shared where it is; copy it after from_dlpack")
        if self.stream and (stream or LEGACY_DEFAULT_STREAM) not in (self.stream, _DLPACK_NO_WAIT):
            self._make_wait(stream)
        return _capsule(self)

    def _make_wait(self, consumer: int | None) -> None:
        driver = Driver()
        with closing(Context(driver, self.gpu)) as context, context.current():
            event = driver.call("cuEventCreate", driver.api.CUevent_flags.CU_EVENT_DEFAULT)
            try:
                order_streams(driver, event, self.stream, consumer)
            finally:
                driver.call("cuEventDestroy", event)


class Pool:
    """Memory for one output. A buffer comes back when its last array is dropped, and outlives the pool until then."""

    def __init__(self, driver: Driver, gpu: int) -> None:
        self._driver, self._gpu = driver, gpu
        self._spare: deque[_Memory] = deque(maxlen=_SPARE_BUFFERS)

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int | None) -> GpuArray:
        """The GPU must be current."""
        memory = self._spare.pop() if self._spare else _Memory(self._driver, self._gpu)
        loan = _Loan(memory, self._spare)
        address = memory.buffer.reserve(math.prod(shape) * dtype.itemsize)
        return GpuArray(address, shape, dtype, None, stream, loan, self._gpu)

    def close(self) -> None:
        self._spare = deque(maxlen=0)


class _Memory:
    def __init__(self, driver: Driver, gpu: int) -> None:
        self.buffer = Buffer(driver, pinned=False)
        weakref.finalize(self, _free, self.buffer, Context(driver, gpu)).atexit = False


class _Loan:
    def __init__(self, memory: _Memory, spare: deque[_Memory]) -> None:
        # The finaliser holds the memory. Held here, a loan in a garbage cycle would free it under queued work.
        weakref.finalize(self, _give_back, memory, weakref.ref(spare)).atexit = False


def _give_back(memory: _Memory, pool: weakref.ref[deque[_Memory]]) -> None:
    if (spare := pool()) is not None:
        spare.append(memory)


def _free(buffer: Buffer, context: Context) -> None:
    with suppress(ExecutionError), closing(context), context.current():  # after a fault CUDA fails every call
        buffer.free()


class _DLTensorHead(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _capsule(array: GpuArray) -> Any:
    """NumPy makes the capsule, from an array that nothing reads, and its device is then corrected.

    NumPy's deleter is native code, so a consumer may call it from any thread, and while Python shuts down.
    """
    is_bfloat16 = array.dtype.name == "bfloat16"
    interface = {
        "version": 3,
        "data": (array.address or 1, False),  # NumPy takes no null pointer, even for no elements
        "shape": array.shape,
        "typestr": "<u2" if is_bfloat16 else array.dtype.str,
    }
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).__dlpack__()
    tensor = _DLTensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
    tensor.data = array.address
    tensor.device_type, tensor.device_id = array.__dlpack_device__()
    if is_bfloat16:
        tensor.type_code = _DLPACK_BFLOAT
    return capsule
