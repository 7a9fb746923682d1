"""`inspect`, for a file of either kind."""

from __future__ import annotations

from enginesmith.inspection.report import Inspection
from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.bundle import is_bundle
from enginesmith_shared.precisions import parse_precision
from enginesmith_shared.system.files import StrPath, existing_file
from enginesmith_shared.system.sizes import parse_bytes
from enginesmith_shared.targets import parse_target


def inspect(
    path: StrPath,
    *,
    arch_spec: str | None = None,
    precision: str | None = None,
    memory_budget: int | str | None = None,
    npz: StrPath | None = None,
) -> Inspection:
    """Describe an ONNX model or a bundle. `memory_budget` is a number of bytes, or text such as `"2GiB"`."""
    file = existing_file(path, "model or bundle")
    target = None if arch_spec is None else parse_target(arch_spec)
    planned = None if precision is None else parse_precision(precision)
    budget = None if memory_budget is None else parse_bytes(str(memory_budget), "--memory-budget")
    # Each kind is imported alone, since a bundle needs neither ONNX nor SymPy.
    if is_bundle(file):
        from enginesmith.inspection.bundles import inspect_bundle

        if npz is not None:
            raise InputError("--npz does not apply to a bundle, whose sizes are set", "leave it out")
        return inspect_bundle(file, target, planned, budget)
    from enginesmith.inspection.models import inspect_model

    return inspect_model(file, target, planned or "fp32", budget, npz)
