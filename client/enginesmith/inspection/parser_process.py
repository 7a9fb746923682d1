"""The child that runs a real parser: its arguments are TARGET MODEL.onnx ANSWER.json."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path
from typing import Any

from enginesmith_runtime.trt.library import load_tensorrt, logger_of, register_bundled_plugins, start
from enginesmith_shared.backends import BACKENDS
from enginesmith_shared.system.extras import require
from enginesmith_shared.targets import Target, parse_target

_ORT_NODE = re.compile(r"[Nn]ode(?: with name '| \(|:'|:\s?|, \(\")([^'\")\s]+)")
_NOISE = re.compile(r"^Invalid Node - \S+ |^Assertion failed: | In \w+ at /\S+:\d+| \[checkMacros.*")


def _ask_tensorrt(target: Target, model: str) -> dict[str, Any]:
    trt = load_tensorrt(target.backend)
    name = f"{BACKENDS[target.backend].product} {trt.__version__}"
    if target.tensorrt and not f"{trt.__version__}.".startswith(f"{target.tensorrt}."):
        return {"unavailable": f"this is {name}"}
    logger = logger_of(trt)
    builder = start(target.backend, "Builder")
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    if target.backend == "tensorrt":
        register_bundled_plugins(trt)
    parser = trt.OnnxParser(network, logger.native)
    if parser.parse_from_file(model):
        return {"parser": name, "errors": []}
    failures = [parser.get_error(index) for index in range(parser.num_errors)]
    errors = [_error(failure.node_name(), failure.desc()) for failure in failures]
    return {"parser": name, "errors": errors or [_error("", " ".join(logger.take_errors()))]}


def _ask_onnxruntime(model: str) -> dict[str, Any]:
    """ONNX Runtime stops at the first node that it cannot run."""
    ort = require("onnxruntime", "cpu")
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    # Optimising and packing would read the weights.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    errors = []
    try:
        ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its error classes share no base but this
        node = _ORT_NODE.search(str(error))
        errors.append(_error(node[1] if node else "", str(error).rpartition(f"{model} failed:")[2]))
    return {"parser": f"ONNX Runtime {ort.__version__}", "errors": errors}


def _error(node: str, message: str) -> dict[str, str]:
    """TensorRT quotes the condition that failed, and the reason after it."""
    reason = re.fullmatch(r'.*&& "(.*)"', message, re.DOTALL)
    text = "it does not have this operator" if message == "false" else reason[1] if reason else message
    return {"node": node, "message": _NOISE.sub("", " ".join(text.split()))}


def main() -> None:
    arch_spec, model, answer = sys.argv[1:]
    target = parse_target(arch_spec)
    try:
        found = _ask_tensorrt(target, model) if target.info.is_tensorrt else _ask_onnxruntime(model)
    except Exception as error:  # such as TensorRT with no driver; the parent says so, and goes on with its tables
        found = {"unavailable": str(error).partition("\n")[0]}
    Path(answer).write_text(json.dumps(found), encoding="utf-8")
