"""Running the exported graph against the source model's answers, and saying where the two part."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from enginesmith.export import source_lines
from enginesmith.export.checking.reference_runner import ReferenceRun
from enginesmith_runtime.session import Session
from enginesmith_shared.errors import CapacityExceededError, ExecutionError, ExportError, InvalidValueError
from enginesmith_shared.formats.signature import Signature
from enginesmith_shared.scoring import TOLERANCES, Score, Tolerance, score_outputs

_NODE_NAME = re.compile(r"Name:'([^']*)'|[Nn]ode \(([^)]*)\)|with name '([^']*)'")
_ORT_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ .*?\)(?: const)? (?=[A-Za-z]+[ .\[_(])")
_NEAR_TIES = 1e-4
"""The share of an integer output that may differ, since rounding flips an argmax between near-equal values."""
_BRANCH_REL_L2 = 2e-5


def runtime_reason(error: ExecutionError) -> str:
    """ONNX Runtime's message without its C++ file names and signatures."""
    return " ".join(_ORT_NOISE.sub("", str(error.__cause__ or error.message)).split())[:500]


@dataclass(frozen=True)
class Difference:
    text: str
    stack: Sequence[source_lines.Line] = ()


class Comparison:
    def __init__(self, path: Path, signature: Signature, stacks: Mapping[str, Sequence[source_lines.Line]]) -> None:
        self._stacks = stacks
        is_half = "float16" in [spec.dtype for spec in signature.inputs] + [spec.dtype for spec in signature.outputs]
        self._tolerance = TOLERANCES["fp16" if is_half else "fp32"]
        self.last_rel_l2 = 0.0
        self.near_ties: set[str] = set()
        try:
            self._session = Session(signature, "cpu", path)
        except ExecutionError as error:
            failure = self._failure(error)
            raise ExportError(
                f"ONNX Runtime cannot load the exported graph: {failure.text}{source_lines.where(failure.stack)}",
                "write that step with other operators or types",
            ) from error

    def close(self) -> None:
        self._session.close()

    def difference(self, answer: ReferenceRun, rounding: float | None = None) -> Difference | None:
        """How the graph departs from `answer`, if it does. Its own checks raise, as they would in an engine.

        With `rounding`, a relative L2 that is known to be harmless, errors well above that count too.
        """
        try:
            outputs = self._session.run(answer.inputs)
        except (CapacityExceededError, InvalidValueError):
            raise
        except ExecutionError as error:
            failure = self._failure(error)
            return Difference(f"it fails: {failure.text}", failure.stack)
        if list(outputs) != list(answer.outputs):
            return Difference(f"it gives {', '.join(outputs)}, and the model {', '.join(answer.outputs)}")
        scores = score_outputs(answer.outputs, outputs, self._tolerance_for(rounding))
        for score in scores:
            if not score.passed and not self._is_near_tie(score, answer):
                return Difference(f"output {score.name}: {score.problem}")
        self.last_rel_l2 = max((score.rel_l2 or 0 for score in scores), default=0)
        return None

    def _tolerance_for(self, rounding: float | None) -> Tolerance:
        if rounding is None:
            return self._tolerance
        limit = min(self._tolerance.rel_l2, max(_BRANCH_REL_L2, 10 * rounding))
        return self._tolerance.model_copy(update={"rel_l2": limit})

    def _is_near_tie(self, score: Score, answer: ReferenceRun) -> bool:
        if score.mismatches and score.mismatches <= _NEAR_TIES * answer.outputs[score.name].size:
            self.near_ties.add(score.name)
            return True
        return False

    def _failure(self, error: ExecutionError) -> Difference:
        named = _NODE_NAME.search(error.message)
        return Difference(runtime_reason(error), self._stacks.get("".join(named.groups("")), ()) if named else ())
