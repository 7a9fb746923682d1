"""The `tensorrt` backend on a GPU that is made up, with the real library of TensorRT for RTX in place of `tensorrt`."""

import sys

import pytest

from enginesmith_runtime.devices import Gpu
from enginesmith_worker.builders.trt import builder
from enginesmith_worker.jobs.build import measurement


@pytest.fixture(name="orin")
def made_up_orin(monkeypatch):
    """GPU 1 is an Orin, and GPU 0 has sm_90. Gives the calls of the driver."""
    trt, calls = pytest.importorskip("tensorrt_rtx"), []

    class Driver:
        def call(self, function, *args):
            calls.append((function, *args))
            return function

    monkeypatch.setattr(builder, "Driver", Driver)
    monkeypatch.setattr(builder, "find_gpus", lambda: [Gpu(0, "Other", 90, 1), Gpu(1, "Orin", 87, 8 << 30)])
    monkeypatch.setattr(builder, "require_driver_for", lambda backend, driver: None)
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(trt, "__version__", "10.3.0")
    monkeypatch.setattr(measurement, "why_cannot_run", lambda built_by, gpu: "the GPU is made up")
    return calls
