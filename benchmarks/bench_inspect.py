"""`inspect`: memory that does not grow with the weights, and time in proportion to the nodes."""

from __future__ import annotations

import gc
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import onnx_ir as ir

from benchmarks.measure import Row, alternate, seconds
from enginesmith.analysis import inspect
from enginesmith_shared.formats.ranges import Range
from enginesmith_shared.formats.signature import InputSpec, OutputSpec
from enginesmith_shared.formats.stamp import Stamp, write_stamp
from enginesmith_shared.system.sizes import format_bytes

RESNET_50_BLOCKS = 16
# A child starts with its parent's high-water mark, so a small process has to stand between this one and the command.
PEAK_OF_COMMAND = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def residual_network(path: Path, blocks: int, width: int) -> tuple[int, int]:
    """Save a stamped chain of ResNet's bottleneck blocks, with external weights. Returns its nodes and weight bytes."""
    tape = ir.tape.Tape()
    data = path.with_suffix(".data")
    end = 0

    def conv(x: ir.Value, inputs: int, outputs: int, kernel: int) -> ir.Value:
        nonlocal end
        size, shape = 4 * outputs * inputs * kernel**2, ir.Shape([outputs, inputs, kernel, kernel])
        weight = ir.ExternalTensor(data.name, end, size, ir.DataType.FLOAT, shape=shape, name=f"weight_{end}")
        end += size
        return tape.op("Conv", [x, tape.initializer(weight)], {"pads": [kernel // 2] * 4})

    shape = ("B", width, "H", "W")
    x = image = ir.val("image", ir.DataType.FLOAT, shape)
    for _ in range(blocks):
        narrow = tape.op("Relu", [conv(x, width, width // 4, 1)])
        narrow = tape.op("Relu", [conv(narrow, width // 4, width // 4, 3)])
        x = tape.op("Relu", [tape.op("Add", [conv(narrow, width // 4, width, 1), x])])
    x.name, x.type = "features", image.type
    graph = ir.Graph([image], [x], nodes=tape.nodes, initializers=tape.initializers, opset_imports={"": 20}, name="net")
    model = ir.Model(graph, ir_version=10)
    stamp = Stamp(
        model_id="0" * 64,
        inputs=(InputSpec(name="image", dtype="float32", shape=shape, example_shape=(2, width, 14, 14)),),
        outputs=(OutputSpec(name="features", dtype="float32"),),
        profiles=({"B": Range(min=1, max=16), "H": Range(min=7, max=56), "W": Range(min=7, max=56)},),
    )
    write_stamp(model.metadata_props, stamp)
    ir.save(model, path)
    with data.open("wb") as file:
        file.truncate(end)  # zeros that take no disk; reading them would still take memory
    return len(graph), end


def peak_memory(path: Path, *flags: str) -> int:
    """The most memory that the command, or its parser, held."""
    command = [sys.executable, "-m", "enginesmith", "inspect", str(path), *flags]
    return int(subprocess.check_output([sys.executable, "-c", PEAK_OF_COMMAND, *command]))


def seconds_to_inspect(path: Path) -> float:
    gc.collect()  # or one model pays for collecting the graph of the one before
    return seconds(partial(inspect, path))


def rows(folder: Path) -> Iterator[Row]:
    small, large = folder / "small.onnx", folder / "large.onnx"
    _, small_bytes = residual_network(small, RESNET_50_BLOCKS, 64)
    _, large_bytes = residual_network(large, RESNET_50_BLOCKS, 5632)
    for flags in ((), ("--arch-spec", "rtx"), ("--arch-spec", "cpu")):
        low, high = peak_memory(small, *flags), peak_memory(large, *flags)
        yield Row(
            f"Memory of `{' '.join(('inspect', *flags))}`, {format_bytes(large_bytes)} of external weights",
            f"{format_bytes(small_bytes)} of them",
            high / low,
            f"{format_bytes(high)} against {format_bytes(low)}",
            at_most=2,
        )

    paths = {scale: folder / f"times_{scale}.onnx" for scale in (1, 3, 11)}
    nodes = [residual_network(path, RESNET_50_BLOCKS * scale, 256)[0] for scale, path in paths.items()]
    times = alternate(*(partial(seconds_to_inspect, path) for path in paths.values()), rounds=11)
    for count, taken in zip(nodes[1:], times[1:], strict=True):
        yield Row(
            f"Time of `inspect` for each node, at {count} nodes",
            f"{nodes[0]} nodes, the blocks of ResNet-50",
            (taken / count) / (times[0] / nodes[0]),
            f"{taken * 1000:.0f} ms against {times[0] * 1000:.0f} ms",
            at_most=1.5,
        )
