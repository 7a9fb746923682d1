"""What the command prints after a successful prepare."""

from __future__ import annotations

from collections.abc import Iterable

from enginesmith import terminal
from enginesmith.export.api import PrepareResult
from enginesmith.export.ranges.axes import all_ranges
from enginesmith_shared.formats.signature import describe_sizes


def summary(result: PrepareResult) -> str:
    signature = result.signature
    rows = [
        (f"input {index}", spec.name, spec.dtype, _shape(spec.shape)) for index, spec in enumerate(signature.inputs)
    ]
    rows += [("output", spec.name, spec.dtype, _shape(spec.shape)) for spec in signature.outputs]
    lines = [terminal.table(["", "name", "type", "shape"], rows), ""]
    for symbol, bounds in all_ranges(signature).items():
        step = f", only {signature.steps[symbol]}" if symbol in signature.steps else ""
        lines.append(f"{symbol}: {bounds.min}..{bounds.max}{step}, tuned for {bounds.opt}")
    lines += [
        f"{spec.name}: values {spec.value_bounds[0]}..{spec.value_bounds[1]}"
        for spec in signature.inputs
        if spec.value_bounds
    ]
    if len(signature.profiles) > 1:
        for number, profile in enumerate(signature.profiles):
            bands = {symbol: signature.range_of(symbol, number) for symbol in profile}
            lines.append(f"profile {number}: {describe_sizes(bands)}")
    lines.append(
        f"matches {result.backend} at {_count(result.sizes_checked, 'size')}, "
        f"with {_count(result.guards_checked, 'guard')} checked; worst relative L2 {result.worst_rel_l2:.1e}"
    )
    if result.skipped:
        lines.append(f"not checked everywhere: {_count(len(result.skipped), 'probe')} skipped")
    lines += [f"samples: {', '.join(result.samples)}", *result.report]
    lines.append(f"wrote {result.onnx}, {result.npz} and {result.reference}")
    return "\n".join(lines)


def _shape(shape: Iterable[object] | None) -> str:
    return "?" if shape is None else f"[{', '.join('?' if axis is None else str(axis) for axis in shape)}]"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
