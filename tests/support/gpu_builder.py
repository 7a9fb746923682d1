"""A worker plug-in that pretends to have one GPU, and builds for `sm_87` as the scripted `cpu` builder does."""

from enginesmith_runtime import devices
from enginesmith_shared.protocol.rest import WorkerTarget
from enginesmith_worker.builders import register_builder
from tests.support.builders import ScriptedBuilder

GPU = devices.Gpu(index=0, name="Test GPU", sm=87, memory_bytes=8 << 30)


class PretendGpuBuilder(ScriptedBuilder):
    def targets(self, gpu):
        return [
            WorkerTarget(target=name, builder="Test builder 1", device=GPU.name, memory_bytes=GPU.memory_bytes)
            for name in ("sm_87", "sm_87-trt10", "sm_87-trt10.3")
        ]

    def build(self, task):
        built = super().build(task)
        with task.timing_cache.open("a") as cache:
            cache.write("timed;")
        return built


devices.find_gpus = lambda: [GPU]
register_builder("tensorrt", PretendGpuBuilder())
