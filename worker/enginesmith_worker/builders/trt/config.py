"""From a build's target and options to TensorRT's builder configuration."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from enginesmith_worker.builders.base import BuildTask
from enginesmith_worker.builders.trt.messages import Messages

SETTERS: dict[str, Callable[[Any, Any, Any], object]] = {
    "workspace": lambda trt, config, size: config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, size),
    "tf32": lambda trt, config, _: config.set_flag(trt.BuilderFlag.TF32),
}
"""By option, a function of the TensorRT module, the configuration and the value. It is not called for a default."""


def make_config(trt: Any, builder: Any, task: BuildTask, messages: Messages) -> Any:
    config = builder.create_builder_config()
    messages.require(config is not None, "create a builder configuration")
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    # TF32 has the ten mantissa bits of fp16, which would undo a node's being kept in fp32.
    config.clear_flag(trt.BuilderFlag.TF32)
    if (sm := task.target.sm) and not task.target.info.builds_on_gpu:
        config.num_compute_capabilities = 1
        capability = getattr(trt.ComputeCapability, f"SM{sm}")
        messages.require(config.set_compute_capability(capability, 0), f"build for sm_{sm}")
    for name, value in (task.options.given() if task.options else {}).items():
        if name in SETTERS:
            SETTERS[name](trt, config, value)
    return config
