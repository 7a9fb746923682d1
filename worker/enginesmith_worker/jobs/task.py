"""What a job's handler is given."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from enginesmith_shared.formats.records import Record
from enginesmith_shared.protocol.specs import JobSpec, parse_spec


class JobTask(Record):
    spec: Annotated[
        SerializeAsAny[JobSpec], BeforeValidator(lambda spec: parse_spec(spec) if isinstance(spec, dict) else spec)
    ]
    inputs: Path
    """The folder that holds the spec's blobs, at their paths."""
    output: Path
    """The folder to make, of the bundle's members. The report's manifest lists them, and the worker packs them."""
    timing_cache: Path
    """Read if it is there, and rewritten by a builder that times kernels."""
    gpu: int | None = None
    """The GPU that this job has to itself; None on a worker without one."""
