"""Where a scenario runs: on the stand-in or on a real GPU. Each makes bundles in its own way."""

import itertools
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np

from enginesmith import Engine
from enginesmith_runtime.devices import platform_name
from enginesmith_runtime.inputs import device_array
from enginesmith_runtime.trt.cuda import Driver
from enginesmith_runtime.trt.stream import Stream
from enginesmith_shared.formats.manifest import BuiltBy
from enginesmith_shared.formats.onnx_files import save_onnx
from enginesmith_shared.formats.stamp import Stamp, write_stamp
from enginesmith_shared.options import BuildOptions
from enginesmith_shared.targets import parse_target
from enginesmith_worker.jobs.build.request import BuildRequest
from tests.gpu.stand_in.driver import CudaDriver
from tests.gpu.stand_in.machine import Machine
from tests.gpu.stand_in.network import Network
from tests.gpu.stand_in.tensorrt import RELEASES, make_module
from tests.runtime.bundles import pack


class DeviceCopy:
    """What CuPy or Numba would pass: a view into GPU memory, which its stream may still be writing."""

    def __init__(self, stream, whole, view):
        pinned, memory = stream.buffer(pinned=True), stream.buffer(pinned=False)
        pinned.reserve(whole.nbytes)
        pinned.view(whole.shape, whole.dtype)[...] = whole
        stream.copy("cuMemcpyHtoDAsync", memory.reserve(whole.nbytes), pinned.address, whole.nbytes)
        self.address = memory.address + view.ctypes.data - whole.ctypes.data if view.size else 0
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (self.address, False),
            "shape": view.shape,
            "typestr": view.dtype.str,
            "strides": view.strides,
            "stream": stream.handle,
        }


class Site(ExitStack):
    def __init__(self, folder, backend):
        super().__init__()
        self.backend = backend
        self.paths = (folder / f"{number}.tgz" for number in itertools.count())

    def stream(self, gpu=0):
        """One of the caller's own."""
        stream = Stream(Driver(), gpu)
        self.callback(stream.close)
        return stream

    def to_host(self, array):
        """Through `__cuda_array_interface__`, as CuPy would read it."""
        described = SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)
        stream = self.stream()
        with stream.current():
            return stream.download(device_array(described, "the array"))

    def engine(self, model, **options):
        return self.enter_context(Engine(self.bundle(model), **options))

    def on_device(self, array, view=lambda whole: whole, gpu=0, stream=None):
        stream = stream or self.stream(gpu)
        with stream.current():
            return DeviceCopy(stream, array, view(array))


class RealSite(Site):
    """Builds as a worker does. With `gpu=None` an `rtx` plan builds anywhere."""

    def __init__(self, folder, backend, target, gpu=0):
        super().__init__(folder, backend)
        self.target, self.gpu = target, gpu

    def bundle(self, model):
        from tests.support.packing import build_bundle

        output = next(self.paths)
        if model.signature.capacities:
            return self._from_lowered(output, model)
        write_stamp(model.graph.metadata_props, Stamp(**dict(model.signature), model_id="0" * 64))
        save_onnx(model.graph, onnx := output.with_suffix(".onnx"))
        options = BuildOptions(target=self.target)
        request = BuildRequest(onnx=onnx, npz=None, options=options, output=output, timing_cache=None, gpu=self.gpu)
        build_bundle(request, lambda stage: None)
        return output

    def _from_lowered(self, output, model):
        """Hidden inputs are what lowering leaves, so such a graph goes straight to the builder."""
        from enginesmith_worker.builders import BuildTask, builder_for

        builder, target = builder_for(self.backend), parse_target(self.target)
        save_onnx(model.graph, onnx := output.with_suffix(".onnx"))
        built = builder.build(BuildTask(onnx, model.signature, (), target, output.parent, gpu=self.gpu))
        return pack(output, model, builder.describe(target, self.gpu), plan=output.with_name(built.engine).read_bytes())


class StandInSite(Site):
    def __init__(self, folder, release, monkeypatch):
        self.release = RELEASES[release]
        super().__init__(folder, self.release.backend)
        self.machine = Machine()
        self.networks = {}
        self.trt = make_module(self.release, self.machine, self.network_of)
        monkeypatch.setitem(sys.modules, self.release.module, self.trt)
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", CudaDriver(self.machine))

    def network_of(self, plan):
        """A plan that a real builder made stands for `networks["real"]`."""
        return self.networks.get(plan) or self.networks.get("real")

    def bundle(self, model, *, aliases=None, **built_by):
        plan = np.random.default_rng(len(self.networks)).bytes(16)
        self.networks[plan] = Network(model.graph, model.signature, aliases=aliases)
        here = {"version": self.release.version, "platform": platform_name(), "compute_capabilities": (89,)}
        return pack(next(self.paths), model, BuiltBy(backend=self.backend, **here | built_by), plan=plan)
