"""One loaded engine, with the checks before and after each run. Every backend runs behind these."""

from __future__ import annotations

import pkgutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from enginesmith_runtime.capacities import Capacities
from enginesmith_runtime.inputs import Inputs
from enginesmith_runtime.runner import Feeds, Runner, RunnerSettings
from enginesmith_runtime.state import State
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


class PartialResult(NamedTuple):
    outputs: Arrays
    truncated: bool
    """Whether rows were dropped at a ceiling. If so, the outputs are not the model's for this frame."""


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
        self.capacities = Capacities(signature)

    def run(self, /, *args: Any, **named: Any) -> Arrays:
        """Inputs go by position, by name, or in one dict. The result has the signature's outputs, in order."""
        return self.execute(*self.inputs.check(args, named))

    def run_partial(self, /, *args: Any, **named: Any) -> PartialResult:
        produced = self._produce(*self.inputs.check(args, named))
        return PartialResult(
            visible_outputs(self.signature, produced, partial=True), is_truncated(self.signature, produced)
        )

    def start(self, initial: Mapping[str, Any] | None = None, /, **named: Any) -> State:
        return State(self, {**(initial or {}), **named})

    def execute(self, feeds: Feeds, profile: int, keep: Collection[str] = ()) -> Arrays:
        """Run on checked inputs. On a GPU, the outputs in `keep` stay there."""
        return visible_outputs(self.signature, self._produce(feeds, profile))

    def settled(self, inputs: Arrays) -> tuple[Feeds, int]:
        """What the runner gets once frames like `inputs`, which must be those of the last run, keep coming."""
        feeds, profile = self.inputs.check((), inputs)
        return self.capacities.expected(feeds), profile

    def close(self) -> None:
        self.runner.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _produce(self, feeds: Feeds, profile: int) -> Arrays:
        if not self.signature.capacities:
            return self.runner.run(feeds, profile)
        return self.capacities.settle(feeds, lambda fed: self.runner.run(fed, profile))[1]


def visible_outputs(signature: Signature, produced: Arrays, *, partial: bool = False) -> Arrays:
    """The signature's outputs at their true size, from all that a graph produced. Raises if one of its checks fails.

    With `partial`, a hidden capacity may have overflowed, and the outputs then lack what depends on the dropped rows.
    """
    try:
        forgiven = [each.check for each in signature.capacities] if partial else ()
        _raise_failed_check(signature, produced, forgiven)
        return _trimmed(signature, produced, partial and is_truncated(signature, produced))
    except KeyError as error:
        raise ExecutionError(
            f"the engine has no output {error}, which its signature lists", "compile it again"
        ) from error


def is_truncated(signature: Signature, produced: Arrays) -> bool:
    return any(count > limit for count, limit in (produced[each.check].flat for each in signature.capacities))


def _raise_failed_check(signature: Signature, produced: Arrays, forgiven: Collection[str]) -> None:
    for check in signature.checks:
        count, limit = (int(value) for value in produced[check.output].flat)
        if count > limit and check.output not in forgiven:
            error = CapacityExceededError if check.kind == "capacity" else InvalidValueError
            raise error(_fill_in(check.message, count, limit), _fill_in(check.hint, count, limit))


def _trimmed(signature: Signature, produced: Arrays, truncated: bool) -> Arrays:
    outputs = {}
    for spec in signature.outputs:
        array = produced[spec.name]
        if spec.rows_from:
            rows = int(produced[spec.rows_from].item())
            if rows < 0 or (rows > len(array) and not truncated):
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
