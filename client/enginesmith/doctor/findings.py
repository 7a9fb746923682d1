"""What the doctor reports."""

from __future__ import annotations

from typing import Literal

from enginesmith_shared.errors import EnginesmithError
from enginesmith_shared.formats.records import Record

State = Literal["ok", "absent", "not run", "failed"]


class Finding(Record):
    name: str
    state: State
    """`absent` is not a fault: few machines need everything. `not run` is an engine that was only built."""
    detail: str
    hint: str | None = None

    @classmethod
    def of_error(cls, name: str, error: EnginesmithError, state: State = "failed") -> Finding:
        return cls(name=name, state=state, detail=error.message, hint=error.hint)


class DoctorReport(Record):
    passed: bool
    machine: tuple[Finding, ...]
    services: tuple[Finding, ...]
    self_test: tuple[Finding, ...]
    """One for each target; empty unless it was asked for."""


def any_failed(findings: tuple[Finding, ...]) -> bool:
    return any(finding.state == "failed" for finding in findings)
