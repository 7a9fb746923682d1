"""Whether a request is well formed, and whether the fleet can build it."""

from __future__ import annotations

from enginesmith_server.errors import ApiError
from enginesmith_server.fleet.registry import WorkerRegistry
from enginesmith_server.preflight.facts import ModelFacts
from enginesmith_shared import __version__
from enginesmith_shared.errors import BuildError
from enginesmith_shared.formats.manifest import MemoryFigures
from enginesmith_shared.protocol.features import ANY_OPERATOR, describe_features, features
from enginesmith_shared.protocol.rest import AnyJobRequest
from enginesmith_shared.rewrites.order import REWRITES
from enginesmith_shared.system.sizes import format_bytes
from enginesmith_shared.targets import model_named_by, parse_target


def canonical(request: AnyJobRequest) -> AnyJobRequest:
    """The request with its target spelled as workers announce it. Raises for one that no worker could run."""
    preferred = None if request.pinned_device else request.prefer_device or model_named_by(request.target)
    request = request.model_copy(update={"target": str(parse_target(request.target)), "prefer_device": preferred})
    request.check()
    return request


def require_worker(registry: WorkerRegistry, request: AnyJobRequest, needs: frozenset[str]) -> None:
    if request.wait_for_worker or registry.knowing(request.target, needs, request.pinned_device):
        return
    wait = "or pass --wait-for-worker (wait_for_worker) to queue the job until one comes"
    live = registry.knowing(request.target, frozenset(), request.pinned_device)
    if not live and (devices := {each.terms.device for each in registry.capabilities(request.target)}):
        raise ApiError(
            "no_worker",
            f"no live worker for {request.target} has the device {request.pinned_device!r}; "
            f"they have {', '.join(sorted(devices))}",
            f"give --device one of those, start a worker on that model, {wait}",
        )
    if live:
        lacking = min((needs - each.features for each in live), key=len)
        raise ApiError(
            "no_worker",
            f"no live worker for {request.target} knows {describe_features(lacking)}",
            f"upgrade a worker to enginesmith {__version__}, {wait}",
        )
    for worker in registry.workers:
        for each in worker.announcement.withdrawn if worker.live else ():
            if each.target in (request.target.partition("-trt")[0], parse_target(request.target).info.product):
                message = f"worker {worker.announcement.name} has withdrawn {each.target}: {each.reason}"
                raise ApiError(
                    "no_worker", f"no live worker builds for {request.target}; {message}", f"mend that, {wait}"
                )
    served = sorted({each.terms.target for each in registry.capabilities()})
    others = f"live workers build for {', '.join(served)}" if served else "there is no live worker at all"
    raise ApiError(
        "no_worker", f"no live worker builds for {request.target}; {others}", f"start a worker on such a device, {wait}"
    )


def needs_of_model(registry: WorkerRegistry, target: str, facts: ModelFacts) -> frozenset[str]:
    """The features that a model's files need. Raises `BuildError` for one that the fleet cannot build.

    What this gateway finds unsupported still goes to a worker that may know better: one with rewrites that the gateway
    does not have, or with a builder that its tables do not describe.
    """
    if not facts.unsupported:
        return facts.needs
    ours = features("rewrite", REWRITES)
    for capability in registry.capabilities(target):
        if beyond := {
            name for name in capability.features - ours if name.startswith("rewrite:") or name == ANY_OPERATOR
        }:
            return facts.needs | beyond
    raise BuildError(facts.unsupported.message, facts.unsupported.hint, code=facts.unsupported.code)


def memory_floor(
    registry: WorkerRegistry, request: AnyJobRequest, needs: frozenset[str], estimate: MemoryFigures | None
) -> int:
    """How much memory a worker needs to be given this build. Refuses one that no live worker has the memory for."""
    figures = estimate.model_dump(exclude_none=True) if estimate else {}
    needed: int = sum(figures.values())
    capabilities = registry.knowing(request.target, needs, request.pinned_device)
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
