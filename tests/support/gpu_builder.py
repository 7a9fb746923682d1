"""A worker plug-in that pretends to have one GPU, and builds for `sm_87` as the scripted `cpu` builder does.

The GPU is gone for as long as the file that `CUDA_TEST_LOST` names exists.
"""

import os
from pathlib import Path

from enginesmith_runtime import devices
from enginesmith_shared.errors import BuildError
from enginesmith_shared.protocol.fleet import WorkerTarget
from enginesmith_worker.builders import register_builder
from tests.support.builders import ScriptedBuilder

GPU = devices.Gpu(index=0, name="Test GPU", sm=87, memory_bytes=8 << 30)


def is_lost():
    return Path(os.environ.get("CUDA_TEST_LOST", "/nonexistent")).exists()


class PretendGpuBuilder(ScriptedBuilder):
    def targets(self, gpu):
        return [
            WorkerTarget(target=name, builder="Test builder 1", device=GPU.name, memory_bytes=GPU.memory_bytes)
            for name in ("sm_87", "sm_87-trt10", "sm_87-trt10.3")
            if gpu is not None
        ]

    def build(self, task):
        if is_lost():
            raise BuildError("this worker cannot build for sm_87: it has no GPU")
        built = super().build(task)
        with task.timing_cache.open("a") as cache:
            cache.write("timed;")
        return built


devices.find_gpus = lambda: [] if is_lost() else [GPU]
register_builder("tensorrt", PretendGpuBuilder())
