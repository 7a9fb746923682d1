"""Keeping a pattern out of `cpu` engines on which ONNX Runtime 1.32 crashes as it loads them.

ONNX Runtime widens an fp16 MatMul's operands with casts. On the next load it moves a Transpose across such a cast, to
fuse it with the product, and a later pass then crashes. With the cast first there is nothing to move.
"""

from __future__ import annotations

from pathlib import Path

import onnx

from enginesmith_shared.formats.onnx_outline import read_outline


def cast_before_transposing(path: Path) -> None:
    """Edit a saved graph in place. One without the pattern is not read whole."""
    if not _pairs(read_outline(path).graph):
        return
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    for transpose, cast in reversed(_pairs(graph)):
        moved, result, transposed = onnx.NodeProto(), cast.output[0], transpose.output[0]
        moved.CopyFrom(transpose)
        cast.input[0], cast.output[0] = transpose.input[0], f"{result}__untransposed"
        moved.name, moved.input[0], moved.output[0] = f"{cast.name}__transpose", cast.output[0], result
        graph.node.insert(list(graph.node).index(cast) + 1, moved)
        if transposed not in _names_read(graph):
            graph.node.remove(transpose)
    path.write_bytes(model.SerializeToString())


def _pairs(graph: onnx.GraphProto) -> list[tuple[onnx.NodeProto, onnx.NodeProto]]:
    transposes = {node.output[0]: node for node in graph.node if node.op_type == "Transpose"}
    multiplied = {name for node in graph.node if node.op_type == "MatMul" for name in node.input}
    casts = (node for node in graph.node if node.op_type == "Cast" and node.output[0] in multiplied)
    return [(transposes[cast.input[0]], cast) for cast in casts if cast.input[0] in transposes]


def _names_read(graph: onnx.GraphProto) -> set[str]:
    inner = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    read = {name for node in graph.node for name in node.input} | {value.name for value in graph.output}
    return read.union(*map(_names_read, inner))
