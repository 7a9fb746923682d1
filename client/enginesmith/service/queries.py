"""Job ids and filters, as people type them and as the gateway takes them."""

from __future__ import annotations

import re
from typing import Any

from enginesmith_shared.errors import InputError
from enginesmith_shared.protocol.rest import JobState
from enginesmith_shared.targets import parse_target


def job_route(job_id: str) -> str:
    if not re.fullmatch(r"[0-9A-Za-z_-]{1,100}", job_id.strip()):
        raise InputError(f"there is no job {job_id!r}", "enginesmith jobs list shows the ids", code="not_found")
    return f"/v1/jobs/{job_id.strip()}"


def job_filters(state: str | None, target: str | None, search: str | None, owner: str | None) -> dict[str, Any]:
    filters = {"state": state and _parse_state(state), "target": target and str(parse_target(target))}
    return {name: value for name, value in (filters | {"q": search, "owner": owner}).items() if value}


def _parse_state(text: str) -> str:
    known = [state.value for state in JobState]
    name = text.strip().lower().replace("canceled", "cancelled")
    if name not in known:
        raise InputError(f"unknown state {text!r}", f"the states are {', '.join(known)}")
    return name
