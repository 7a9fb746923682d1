"""From a build's target and options to TensorRT's builder configuration."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from enginesmith_shared.targets import RTX_SMS, Target
from enginesmith_worker.builders.base import BuildTask
from enginesmith_worker.builders.trt import dla
from enginesmith_worker.builders.trt.messages import Messages

_PORTABLE_SMS = tuple(sm for sm in RTX_SMS if sm >= 80)
"""What TensorRT for RTX builds for by default. Adding Turing would slow the engine on all the others."""


def _on_ampere_and_later(trt: Any, config: Any, _: bool) -> None:
    config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS


SETTERS: dict[str, Callable[[Any, Any, Any], object]] = {
    "workspace": lambda trt, config, size: config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, size),
    "opt_level": lambda trt, config, level: setattr(config, "builder_optimization_level", level),
    "aux_streams": lambda trt, config, count: setattr(config, "max_aux_streams", count),
    "tf32": lambda trt, config, _: config.set_flag(trt.BuilderFlag.TF32),
    "sparsity": lambda trt, config, _: config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS),
    "weight_streaming": lambda trt, config, _: config.set_flag(trt.BuilderFlag.WEIGHT_STREAMING),
    "dla_core": dla.use_core,
    "refittable": lambda trt, config, _: config.set_flag(trt.BuilderFlag.REFIT),
    "version_compatible": lambda trt, config, _: config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE),
    "hardware_compatible": _on_ampere_and_later,
}
"""By option, a function of the TensorRT module, the configuration and the value. It is not called for a default."""


def capabilities_of(target: Target, first_sm: int | None = None) -> tuple[int, ...]:
    """The GPUs to build for. A portable engine leaves out those that lack one of the graph's types."""
    return (target.sm,) if target.sm else tuple(sm for sm in _PORTABLE_SMS if sm >= (first_sm or 0))


def make_config(trt: Any, builder: Any, task: BuildTask, messages: Messages) -> Any:
    config = builder.create_builder_config()
    messages.require(config is not None, "create a builder configuration")
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    # TF32 has the ten mantissa bits of fp16, which would undo a node's being kept in fp32.
    config.clear_flag(trt.BuilderFlag.TF32)
    capabilities = capabilities_of(task.target, task.first_sm)
    if not task.target.info.builds_on_gpu and capabilities != _PORTABLE_SMS:
        config.num_compute_capabilities = len(capabilities)
        for index, sm in enumerate(capabilities):
            capability = getattr(trt.ComputeCapability, f"SM{sm}")
            messages.require(config.set_compute_capability(capability, index), f"build for sm_{sm}")
    for name, value in (task.options.given() if task.options else {}).items():
        if name in SETTERS:
            SETTERS[name](trt, config, value)
    return config
