"""What a backend gives a `Session`. A runner gets inputs that are already checked, and returns every graph output."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np

from enginesmith_shared.backends import Backend
from enginesmith_shared.errors import ExecutionError
from enginesmith_shared.formats.npz import Array, Arrays
from enginesmith_shared.system.timing import Latency


@dataclass(frozen=True)
class DeviceArray:
    """An input that is already in GPU memory, as its `__cuda_array_interface__` describes it."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None
    """In bytes; None for C order."""
    stream: int | None
    """The stream that may still be writing it, where its maker names one."""
    owner: object
    """Keeps the memory alive."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Feeds = Mapping[str, Array | DeviceArray]


@dataclass(frozen=True)
class TimingBudget:
    """After the warm-up, runs are timed until both `seconds` and `min_runs` are reached, or `max_runs` is."""

    warm_up_seconds: float
    seconds: float
    min_runs: int
    max_runs: int

    def __str__(self) -> str:
        return (
            f"{self.warm_up_seconds * 1000:g} ms of warm-up, then at least {self.min_runs} runs "
            f"and {self.seconds:g} s, or {self.max_runs} runs"
        )


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    ms: float
    """Mean time in one run."""


@dataclass(frozen=True)
class RunnerSettings:
    backend: Backend
    gpu: int
    threads: int | None
    cuda_graphs: bool


class Runner(Protocol):
    """Made from the engine's path and `RunnerSettings`. With a `download` method, it takes arrays in GPU memory."""

    backend: str
    """With its version, as `ONNX Runtime 1.32.0`."""
    device: str
    method: str
    """What `time` measures."""
    example_budget: TimingBudget
    probe_budget: TimingBudget
    """For every sample after the example."""

    def run(self, feeds: Feeds, profile: int) -> Arrays:
        """The arrays belong to the caller: they share no memory with an input, the engine or a later result."""

    def time(self, feeds: Feeds, profile: int, budget: TimingBudget) -> Latency: ...

    def profile_layers(self, feeds: Feeds, profile: int, runs: int) -> list[Layer]: ...

    def close(self) -> None: ...


def closed_error() -> ExecutionError:
    return ExecutionError("the engine is closed", "open the bundle again with Engine(path)")
