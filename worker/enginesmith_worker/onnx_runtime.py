"""Opening graphs with ONNX Runtime during a build, with its refusals as errors of ours."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from enginesmith_runtime.ort.runner import is_out_of_memory
from enginesmith_shared.errors import BuildError
from enginesmith_shared.formats.onnx_outline import read_outline
from enginesmith_shared.system.extras import require

_FATAL_ONLY = 4
_STATUS = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?")
_SOURCE_LINE = re.compile(r"\S*/onnxruntime/\S+:\d+ .*?\)( const)? ")
_UNKNOWN_OPERATOR = re.compile(r"(?:No Op registered for |Fatal error: [\w.]*:)(\w+)")


def session_options() -> Any:
    options = require("onnxruntime", "cpu").SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # what it would print, it also raises
    return options


def open_session(graph: Path, options: Any) -> Any:
    library = require("onnxruntime", "cpu")
    try:
        return library.InferenceSession(str(graph), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its error classes share no base of their own
        reason = plain_reason(error)
        if is_out_of_memory(error):
            raise MemoryError(reason) from error
        if "serialization failed" in reason or "Failed to write" in reason:  # the machine's fault, not the model's
            raise OSError(f"ONNX Runtime could not write the engine, as on a full disk: {reason}") from error
        raise BuildError(
            f"ONNX Runtime refused the graph{_unknown_operator_node(graph, reason)}: {reason}",
            "replace that operator in the model, or export the model again",
        ) from error


def plain_reason(error: Exception) -> str:
    """ONNX Runtime's message without its status code, C++ source lines and scratch paths."""
    return _SOURCE_LINE.sub("", _STATUS.sub("", str(error))).strip()


def _unknown_operator_node(graph: Path, reason: str) -> str:
    """Its other refusals name their node themselves."""
    if match := _UNKNOWN_OPERATOR.search(reason):
        for node in read_outline(graph).graph.node:
            if node.op_type == match[1]:
                return f" at node {node.name} ({node.op_type})"
    return ""
