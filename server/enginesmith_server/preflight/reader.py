"""The model reader. As a program it answers one request on each line of stdin, until that closes."""

from __future__ import annotations

import os
import signal
import sys

import onnx_ir as ir

from enginesmith_server.log import log
from enginesmith_server.preflight.facts import ModelFacts, PreflightRequest
from enginesmith_shared import analysis
from enginesmith_shared.errors import InputError
from enginesmith_shared.formats.graph_signature import resolve_model
from enginesmith_shared.formats.onnx_files import load_onnx
from enginesmith_shared.formats.stamp import STAMP_KEY
from enginesmith_shared.protocol.rest import JobError

_SHAPE_ELEMENTS = 16


def answer(request: PreflightRequest) -> ModelFacts:
    facts = ModelFacts()
    try:
        onnx_file = load_onnx(request.onnx, weights=False)
        if request.npz_left_out and STAMP_KEY not in onnx_file.model.metadata_props:
            return facts
        signature = resolve_model(onnx_file, request.npz).signature
        facts = ModelFacts(inputs=signature.input_ranges())
        if not request.estimate or _lacks_shapes(onnx_file.model, request.placeholder_files):
            return facts
        memory = analysis.estimate_memory(onnx_file.model, signature, request.precision, request.backend)
        return ModelFacts(inputs=facts.inputs, memory=memory)
    except InputError as error:
        message = error.message.replace(f"{request.onnx.parent}{os.sep}", "")
        return ModelFacts(error=JobError(code=error.code, message=message, hint=error.hint))
    except Exception:  # an odd model is the builder's to judge
        log.exception("a model could not be analysed")
        return facts


def _lacks_shapes(model: ir.Model, placeholder_files: tuple[str, ...]) -> bool:
    """Whether a tensor that may hold a shape would read as zeros, which would make the estimate wrong."""
    tensors = (value.const_value for value in model.graph.initializers.values())
    return any(
        isinstance(tensor, ir.ExternalTensor)
        and str(tensor.location) in placeholder_files
        and tensor.dtype.is_integer()
        and tensor.size <= _SHAPE_ELEMENTS
        for tensor in tensors
    )


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the gateway's to handle
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin.buffer:
        answers.buffer.write(answer(PreflightRequest.model_validate_json(line)).model_dump_json().encode() + b"\n")
        answers.flush()
