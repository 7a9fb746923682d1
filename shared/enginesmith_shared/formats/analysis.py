"""What the analysis reports, as a manifest stores it and `inspect --json` prints it."""

from __future__ import annotations

from typing import Literal

from enginesmith_shared.backends import Backend
from enginesmith_shared.formats.records import Record
from enginesmith_shared.precisions import Precision

RangePoint = Literal["min", "opt", "max"]
RANGE_POINTS: tuple[RangePoint, ...] = ("min", "opt", "max")


class NodeRef(Record):
    name: str
    op_type: str
    """With its domain in front, as `com.example::Warp`, unless it is a standard operator."""
    module: str | None = None
    """The path of the PyTorch module that the node came from, such as `layers.3.conv`."""

    def __str__(self) -> str:
        return f"{self.name} ({self.op_type}{f' in {self.module}' if self.module else ''})"


class MemoryUse(Record):
    """Bytes at one set of sizes, at the moment of the run that needs most."""

    weights: int
    activations: int
    scratch: int
    peak: int
    """The three together."""
    io: int
    """The part of `activations` that is the model's inputs and outputs. TensorRT's own figure leaves it out."""
    sizes: dict[str, int]
    peak_node: NodeRef | None = None


class UnsizedTensor(Record):
    """A tensor that the plan leaves out."""

    name: str
    reason: Literal["data-dependent", "unknown"]
    cause: str
    """Where the size was lost, and why."""


class MemoryPlan(Record):
    """With any `unsized` tensor, the figures are lower bounds."""

    precision: Precision
    backend: Backend | None
    """None for the graph as it stands, with no builder's fusions."""
    min: MemoryUse
    opt: MemoryUse
    max: MemoryUse
    unsized: tuple[UnsizedTensor, ...] = ()


class SparseLayer(Record):
    """One sparse convolution at the tuned size, as the calibration frames lead one to expect it."""

    name: str
    rows: int
    max_rows: int | None = None
    """The most that the engine has room for, where it has a ceiling."""
    fill: float
    """The share of its rows' taps that have a voxel under them."""
    method: Literal["all taps", "pairs"]
    multiply_adds: int
    needed: int
    """The multiply-adds in the pairs of voxels that exist."""
    bytes_moved: int


class Finding(Record):
    """Something in a model that a target cannot take."""

    kind: Literal["operator", "type", "opset", "target"]
    node: NodeRef | None = None
    """None where the finding is about the whole model, or one of its inputs."""
    problem: str
    remedy: str
    certain: bool = True
    """False where only some releases of the builder refuse it. Such a finding never stops a compile."""

    def __str__(self) -> str:
        return f"{self.node}: {self.problem}" if self.node else self.problem
