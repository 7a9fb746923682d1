"""One loaded engine, with the checks before and after each run. Every backend runs behind these."""

from __future__ import annotations

import pkgutil
from pathlib import Path
from typing import Any

from enginesmith_runtime.inputs import Inputs
from enginesmith_runtime.runner import Runner, RunnerSettings
from enginesmith_shared.backends import Backend
from enginesmith_shared.errors import CapacityExceededError, ExecutionError, InvalidValueError
from enginesmith_shared.formats.npz import Arrays
from enginesmith_shared.formats.signature import Signature
from enginesmith_shared.system.files import StrPath

RUNNERS: dict[Backend, str] = {
    "cpu": "enginesmith_runtime.ort.runner:CpuRunner",
    "tensorrt": "enginesmith_runtime.trt.runner:TensorRTRunner",
    "rtx": "enginesmith_runtime.trt.runner:TensorRTRunner",
}
"""By name, so that only the one in use is imported."""


class Session:
    """`engine_path` is a TensorRT plan, or for `cpu` any ONNX file. Only a layer profile reads it a second time.

    `threads` applies to `cpu`; `gpu` and `cuda_graphs` apply to the others.
    """

    def __init__(
        self,
        signature: Signature,
        backend: Backend,
        engine_path: StrPath,
        *,
        gpu: int = 0,
        threads: int | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        self.signature = signature
        settings = RunnerSettings(backend, gpu, threads, cuda_graphs)
        self.runner: Runner = pkgutil.resolve_name(RUNNERS[backend])(Path(engine_path), settings)
        self.inputs = Inputs(signature, getattr(self.runner, "download", None))

    def run(self, /, *args: Any, **named: Any) -> Arrays:
        """Inputs go by position, by name, or in one dict. The result has the signature's outputs, in order."""
        produced = self.runner.run(*self.inputs.check(args, named))
        try:
            return visible_outputs(self.signature, produced)
        except KeyError as error:
            raise ExecutionError(
                f"the engine has no output {error}, which its signature lists", "compile it again"
            ) from error

    def close(self) -> None:
        self.runner.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def visible_outputs(signature: Signature, produced: Arrays) -> Arrays:
    """The signature's outputs at their true size, from all that a graph produced. Raises if one of its checks fails."""
    for check in signature.checks:
        count, limit = (int(value) for value in produced[check.output].flat)
        if count > limit:
            error = CapacityExceededError if check.kind == "capacity" else InvalidValueError
            raise error(_fill_in(check.message, count, limit), _fill_in(check.hint, count, limit))
    outputs = {}
    for spec in signature.outputs:
        array = produced[spec.name]
        if spec.rows_from:
            rows = int(produced[spec.rows_from].item())
            if not 0 <= rows <= len(array):
                raise CapacityExceededError(
                    f"output {spec.name} has {rows} rows, and room for {len(array)}",
                    "prepare again with --worst-case-capacity",
                )
            array = array[:rows]
        outputs[spec.name] = array
    return outputs


def _fill_in(template: str, count: int, limit: int) -> str:
    """Not `str.format`: the text holds layers' names, which may hold braces."""
    return template.replace("{count}", str(count)).replace("{limit}", str(limit))
