"""A bundle's manifest: what was built, by what, for what, and each member's hash."""

from __future__ import annotations

from typing import Any

from pydantic import Field

from enginesmith_shared.backends import Backend
from enginesmith_shared.formats.analysis import MemoryPlan, SparseLayer
from enginesmith_shared.formats.records import Record
from enginesmith_shared.formats.signature import StoredSignature
from enginesmith_shared.precisions import Precision

MANIFEST = "manifest.json"
BUILD_LOG = "build.log"
BUILT_ONNX = "built.onnx"
CAPTURES = "captures"
"""The folder of the engine's own captures."""
GRAPH_CHECK = "graph-check"
"""The folder of the builder's graph run on a CPU, for an engine that could not be run."""


class BuiltBy(Record):
    backend: Backend
    version: str
    """Of ONNX Runtime, TensorRT or TensorRT for RTX."""
    platform: str
    """As `linux-x86_64`."""
    device: str | None = None
    """The GPU that the builder used, if it used one."""
    compute_capabilities: tuple[int, ...] = ()
    """The GPUs that the engine loads on; empty for `cpu`."""


class KeptNode(Record):
    name: str
    op_type: str
    reason: str


class PrecisionReport(Record):
    low_precision_weight_share: float = 0.0
    """The share, 0 to 1, of float weight elements that are stored in the low precision."""
    kept_fp32: tuple[KeptNode, ...] = ()
    arithmetic_widened: bool = False
    """Whether the backend computes in fp32 what the graph holds in low precision."""


class MemoryFigures(Record):
    """Bytes, at the top of the range. A figure that its source does not give is absent."""

    weights: int | None = None
    activations: int | None = None
    scratch: int | None = None


class Member(Record):
    sha256: str
    size: int = Field(ge=0)


class Manifest(StoredSignature):
    model_id: str
    target: str
    precision: Precision
    options: dict[str, Any] = Field(default_factory=dict)
    """Every build option, by its field's name. Empty in a bundle of release 0.1."""
    rewrites: tuple[str, ...] = ()
    """The rewrites that changed the graph, in order."""
    precision_report: PrecisionReport = PrecisionReport()
    built_by: BuiltBy
    tools: dict[str, str] = Field(default_factory=dict)
    engine: str
    """The member to load: `model.engine` for TensorRT, `model.onnx` for `cpu`. External weights add `.data`."""
    not_measured: str | None = None
    """Why the bundle has no captures; None when it has them."""
    notices: tuple[str, ...] = ()
    estimated_memory: MemoryFigures | None = None
    builder_memory: MemoryFigures | None = None
    memory_plan: MemoryPlan | None = None
    """Kept because a TensorRT bundle has no graph for `inspect` to plan from."""
    sparse_layers: tuple[SparseLayer, ...] = ()
    build_seconds: float | None = None
    members: dict[str, Member] = Field(default_factory=dict)
    """Every file but the manifest itself."""
