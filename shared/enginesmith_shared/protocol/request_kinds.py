"""The request body of every kind of job, made from its spec."""

from __future__ import annotations

import json

from enginesmith_shared.protocol.rest import AnyJobRequest, JobRequest, RequestBody
from enginesmith_shared.protocol.specs import SPECS, BuildSpec, kind_of

REQUESTS: dict[str, type[AnyJobRequest]] = {
    kind: JobRequest if spec is BuildSpec else type(f"{kind.title()}Request", (spec, AnyJobRequest, RequestBody), {})
    for kind, spec in SPECS.items()
}
"""The body that submits each kind of job."""


def parse_request(text: str) -> AnyJobRequest:
    fields = json.loads(text)
    return REQUESTS[kind_of(fields)].model_validate(fields)
