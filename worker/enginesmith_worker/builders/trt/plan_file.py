"""Running the builder, and writing its plan to a file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from enginesmith_shared.backends import Backend


def write_plan(trt: Any, backend: Backend, builder: Any, network: Any, config: Any, path: Path) -> bool:
    """Whether the build succeeded. TensorRT 10.3 cannot stream a plan, so only `rtx` saves holding one more copy."""
    if backend != "rtx":
        plan = builder.build_serialized_network(network, config)
        if plan is not None:
            path.write_bytes(plan)
        return plan is not None
    failures: list[OSError] = []

    class Writer(trt.IStreamWriter):  # type: ignore[misc]
        def write(self, data: bytes) -> int:
            try:
                return file.write(data)
            except OSError as error:  # the bindings would swallow it
                failures.append(error)
                return -1

    with path.open("wb") as file:
        succeeded = bool(builder.build_serialized_network_to_stream(network, config, Writer()))
    if failures:
        raise failures[0]
    return succeeded
