"""The code that needs only the CUDA driver. With `pytest -m gpu` it runs on any NVIDIA GPU, with no TensorRT."""

import ctypes
import gc
import sys

import numpy as np
import pytest

from enginesmith_runtime.devices import list_gpus
from enginesmith_runtime.inputs import device_array, stream_handle
from enginesmith_runtime.trt.arrays import Pool
from enginesmith_runtime.trt.cuda import Driver
from enginesmith_runtime.trt.graph import PLAIN_RUNS, Replay
from enginesmith_shared.errors import EnginesmithError, ExecutionError
from tests.gpu.sites import Site
from tests.gpu.stand_in.driver import CudaDriver
from tests.gpu.stand_in.machine import Machine

VALUES = np.arange(1 << 16, dtype=np.float32).reshape(-1, 4)
on_hardware = pytest.mark.parametrize("site", [pytest.param("real", marks=pytest.mark.gpu)], indirect=True)
on_the_stand_in = pytest.mark.parametrize("site", ["stand-in"], indirect=True)


@pytest.fixture(scope="module")
def torch():
    """Before the stand-in is put in place, since it imports cuda-bindings."""
    return pytest.importorskip("torch")


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def site(request, tmp_path, monkeypatch):
    machine = Machine()
    if request.param == "stand-in":
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", CudaDriver(machine))
    try:
        Driver()
    except EnginesmithError as error:
        pytest.skip(f"needs an NVIDIA GPU: {error.message}")
    with Site(tmp_path, None) as site:
        site.machine = machine
        yield site
    gc.collect()
    assert (machine.violations, machine.leaks()) == ([], {})


def result_of(site, values, pool=None):
    """An array of a pool's, which its stream may still be writing."""
    stream = site.stream()
    with stream.current():
        source = site.on_device(values, stream=stream)
        array = (pool or Pool(stream.driver, 0)).take(values.shape, values.dtype, stream.handle)
        stream.copy("cuMemcpyDtoDAsync", array.address, source.address, values.nbytes)
    site.callback(finish, stream, array)
    return array


def finish(stream, in_use):
    with stream.current():
        stream.synchronize()


def test_devices(site):
    gpu = list_gpus(Driver())[0]
    assert gpu.name.isprintable() and gpu.name and gpu.sm >= 50 and gpu.memory_bytes > 1 << 30
    assert float(Driver().cuda_version()) >= 12
    with pytest.raises(ExecutionError, match="CUDA_ERROR_INVALID_DEVICE"):
        site.stream(gpu=999)


@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: a[::-3, 1:], lambda a: a[:0]], ids=["whole", "strided", "empty"]
)
def test_a_copy_through_pinned_and_device_memory_waits_for_its_writer(site, view):
    np.testing.assert_array_equal(site.to_host(site.on_device(VALUES, view)), view(VALUES), strict=True)


@pytest.mark.parametrize("pinned", [True, False])
def test_a_buffer_is_aligned_never_null_and_kept_until_it_must_grow(site, pinned):
    stream = site.stream()
    with stream.current():
        buffer = stream.buffer(pinned=pinned)
        assert buffer.reserve(0)
        address = buffer.reserve(1 << 20)
        assert address % 256 == 0 and buffer.reserve(100) == address


def test_events_time_what_lies_between_them(site):
    stream = site.stream()
    call = stream.driver.call
    with stream.current():
        start, stop = stream.event(), stream.event()
        call("cuEventRecord", start, stream.handle)
        site.on_device(VALUES, stream=stream)
        call("cuEventRecord", stop, stream.handle)
        call("cuEventSynchronize", stop)
        assert 0 <= call("cuEventElapsedTime", start, stop) < 10_000


@pytest.mark.parametrize("recordable", [True, False])
def test_a_graph_replays_on_new_data_and_work_that_waits_runs_without_one(site, recordable):
    stream, calls = site.stream(), []
    with stream.current():
        source, target = stream.buffer(pinned=True), site.on_device(np.zeros(1, np.int64), stream=stream)
        source.reserve(8)

        def enqueue():
            calls.append(None)
            stream.copy("cuMemcpyHtoDAsync", target.address, source.address, 8)
            if not recordable:
                stream.synchronize()

        replay = Replay(stream, enabled=True)
        for number in range(6):
            source.view((1,), np.dtype("int64"))[0] = number
            replay.launch(enqueue)
            assert site.to_host(target) == number
        assert (len(calls), replay.enabled) == (PLAIN_RUNS + 1 if recordable else 7, recordable)
        replay.forget()


def test_pooled_memory_is_reused_once_dropped_and_outlives_its_pool(site):
    pool, stream = Pool(Driver(), 0), site.stream()
    with stream.current():
        dropped = pool.take(VALUES.shape, VALUES.dtype, None).address
    first, second = result_of(site, VALUES, pool), result_of(site, -VALUES, pool)
    assert first.address == dropped != second.address
    pool.close()
    np.testing.assert_array_equal(site.to_host(first), VALUES)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64", "uint8", "bool"])
@on_the_stand_in
def test_pytorch_reads_the_capsule_and_releases_it(torch, site, dtype):
    """With the device changed back to the host's, at the stand-in's bytes, a PyTorch for the CPU can take it."""
    values, consumer = VALUES[:5].astype(dtype), site.stream()
    array = result_of(site, values).first_rows(3)
    capsule = array.__dlpack__(stream=consumer.handle, max_version=(1, 0))
    finish(consumer, None)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    head = (ctypes.c_uint64 * 2).from_address(
        pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    )
    assert (list(head), array.__dlpack_device__()) == ([array.address, 2], (2, 0))
    head[:] = site.machine.block_at(array.address).bytes.ctypes.data, 1
    references = sys.getrefcount(array)
    tensor = torch.from_dlpack(capsule)
    assert (str(tensor.dtype), tensor.tolist()) == (f"torch.{dtype}", values[:3].tolist())
    del tensor, capsule
    assert sys.getrefcount(array) == references - 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
@on_hardware
def test_pytorch_shares_memory_both_ways_on_its_own_stream(torch, site, dtype):
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch with CUDA")
    values = VALUES[:50].astype(dtype)
    array = result_of(site, values)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        tensor = torch.from_dlpack(array)
        assert (tensor.data_ptr(), tensor.tolist()) == (array.address, values.tolist())
        assert stream_handle(None, 0) == stream_handle(side, 0) == side.cuda_stream
        flipped = device_array(tensor.flip(0), "the tensor")
    stream = site.stream()
    with stream.current():
        np.testing.assert_array_equal(stream.download(flipped), values[::-1], strict=True)
