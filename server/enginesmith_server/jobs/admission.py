"""Whether a request is well formed, and whether the fleet can build it."""

from __future__ import annotations

from pathlib import PurePosixPath

from enginesmith_server.errors import ApiError
from enginesmith_server.fleet.registry import WorkerRegistry
from enginesmith_shared.formats.manifest import MemoryFigures
from enginesmith_shared.protocol.rest import JobRequest
from enginesmith_shared.system.files import is_contained
from enginesmith_shared.system.sizes import format_bytes
from enginesmith_shared.targets import parse_target

_NAME_BYTES, _PATH_BYTES = 255, 1024


def canonical(request: JobRequest) -> JobRequest:
    """The request with its target spelled as workers announce it."""
    paths = {PurePosixPath(location) for location in request.external_data}
    for location in request.external_data:
        path = PurePosixPath(location)
        fits = len(location.encode()) <= _PATH_BYTES and all(len(part.encode()) <= _NAME_BYTES for part in path.parts)
        if not (is_contained(location) and fits and paths.isdisjoint(path.parents)):
            raise ApiError(
                "invalid_request",
                f"external_data names {location!r}, which is not a file's path inside the model's folder",
                "keep every weight file beside or below the ONNX file",
            )
    return request.model_copy(update={"target": str(parse_target(request.target))})


def require_worker(registry: WorkerRegistry, request: JobRequest) -> None:
    if request.wait_for_worker or registry.capabilities(request.target):
        return
    served = sorted({capability.terms.target for capability in registry.capabilities()})
    others = f"live workers build for {', '.join(served)}" if served else "there is no live worker at all"
    raise ApiError(
        "no_worker",
        f"no live worker builds for {request.target}; {others}",
        "start a worker on such a device, or pass --wait-for-worker (wait_for_worker) to queue the job until one comes",
    )


def memory_floor(registry: WorkerRegistry, request: JobRequest, estimate: MemoryFigures | None) -> int:
    """How much memory a worker needs to be given this build. Refuses one that no live worker has the memory for."""
    figures = estimate.model_dump(exclude_none=True) if estimate else {}
    needed: int = sum(figures.values())
    capabilities = registry.capabilities(request.target)
    if not capabilities:
        return 0  # whichever worker comes must not be turned away for good
    if any(capability.holds(needed) for capability in capabilities):
        return min(needed, 2**62)
    largest = max((capability.terms for capability in capabilities), key=lambda terms: terms.memory_bytes or 0)
    available = largest.memory_bytes or 0
    if request.ignore_memory:
        return available
    parts = ", ".join(f"{name} {format_bytes(count)}" for name, count in figures.items())
    raise ApiError(
        "memory_exceeded",
        f"at the top of its range the model needs about {format_bytes(needed)} ({parts}), and the largest worker "
        f"for {request.target} has {format_bytes(available)} ({largest.device})",
        "narrow the range (enginesmith inspect --memory-budget gives the size that fits), use a lower precision, "
        "or pass --ignore-memory (ignore_memory) to try anyway",
    )
