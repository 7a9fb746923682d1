"""A model for Triton's Python backend, which runs the bundle beside it with `enginesmith.Engine`.

`enginesmith export triton` copies this file into the model repository. The server's Python needs enginesmith.
"""

from __future__ import annotations

import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from enginesmith import Engine, EnginesmithError, InputError


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        _require_sound_arrays()
        folder, config = Path(__file__).parent, json.loads(args["model_config"])
        gpu = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else 0
        self._engine = Engine(folder / "bundle.tgz", gpu=gpu, plugins=sorted(folder.glob("plugins/*"))).load()
        manifest = self._engine.manifest
        self._scalars = {spec.name for spec in manifest.inputs if not spec.shape}
        self._state_inputs = {link.input for link in manifest.state}
        self._sequences: OrderedDict[object, Any] = OrderedDict()
        if manifest.state:
            self._most_sequences = int(config["sequence_batching"]["oldest"]["max_candidate_sequences"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def finalize(self) -> None:
        self._engine.close()

    def _answer(self, request: Any) -> Any:
        inputs = {each.name(): each.as_numpy() for each in request.inputs()}
        inputs = {name: array.reshape(()) if name in self._scalars else array for name, array in inputs.items()}
        try:
            outputs = self._step(request, inputs) if self._state_inputs else self._engine.run(inputs)
        except EnginesmithError as error:
            status = triton.TritonError.INVALID_ARG if isinstance(error, InputError) else triton.TritonError.INTERNAL
            return triton.InferenceResponse(error=triton.TritonError(f"{error.code}: {error.in_one_line()}", status))
        return triton.InferenceResponse([triton.Tensor(name, np.ascontiguousarray(a)) for name, a in outputs.items()])

    def _step(self, request: Any, inputs: dict[str, Any]) -> Any:
        """One call of a sequence. A call that fails leaves its state as it was, unless it ends the sequence."""
        key, flags = request.correlation_id(), request.flags()
        initial = {name: inputs.pop(name) for name in self._state_inputs & inputs.keys()}
        try:
            if flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                self._sequences.pop(key, None)
                self._sequences[key] = self._engine.start(initial)
            elif initial:
                raise InputError(f"{', '.join(sorted(initial))}: state is given only with a sequence's first request")
            if key not in self._sequences:
                raise InputError(f"the sequence {key} has no state", "start it again")
            self._sequences.move_to_end(key)
            # Triton says nothing when a sequence times out. Such a one is older than all that are live.
            while len(self._sequences) > self._most_sequences:
                self._sequences.popitem(last=False)
            return self._sequences[key].run(inputs)
        finally:
            if flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                self._sequences.pop(key, None)


def _require_sound_arrays() -> None:
    """A backend that was built for NumPy 1 runs under NumPy 2 with no error, and garbles every tensor."""
    sent = triton.Tensor("sent", np.arange(6, dtype=np.float32))
    if not np.array_equal(triton.Tensor.from_dlpack("back", sent.to_dlpack()).as_numpy(), np.arange(6)):
        raise triton.TritonModelException(
            f"this Triton's Python backend garbles the arrays of NumPy {np.__version__}; install 'numpy<2' beside it"
        )
