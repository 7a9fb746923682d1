"""Running the doctor's probes, each under a time limit."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from functools import partial

from enginesmith.doctor import machine, services
from enginesmith.doctor.findings import Finding
from enginesmith_shared.backends import BACKENDS
from enginesmith_shared.errors import EnginesmithError, MissingExtraError

Probe = Callable[[], list[Finding]]
_PROBE_SECONDS = 30


def survey_machine() -> tuple[Finding, ...]:
    return _run(
        {
            "Enginesmith": machine.release,
            "Driver": machine.driver_and_gpus,
            **{info.product: partial(machine.library, name) for name, info in BACKENDS.items()},
        }
    )


def survey_services(server: str | None) -> tuple[Finding, ...]:
    return _run({"Redis": services.broker, "Gateway": partial(services.gateway, server)})


def _run(probes: dict[str, Probe]) -> tuple[Finding, ...]:
    return tuple(finding for name, probe in probes.items() for finding in _within_limit(name, probe))


def _within_limit(name: str, probe: Probe) -> list[Finding]:
    """Run a probe under the time limit.

    A hung driver or name lookup cannot be interrupted, so the probe gets a thread that can be left behind.
    """
    answer: queue.SimpleQueue[list[Finding]] = queue.SimpleQueue()
    threading.Thread(target=lambda: answer.put(_findings(name, probe)), daemon=True).start()
    try:
        return answer.get(timeout=_PROBE_SECONDS)
    except queue.Empty:
        return [Finding(name=name, state="failed", detail=f"no answer within {_PROBE_SECONDS} s")]


def _findings(name: str, probe: Probe) -> list[Finding]:
    try:
        return probe()
    except MissingExtraError as error:
        return [Finding.of_error(name, error, "absent")]
    except EnginesmithError as error:
        return [Finding.of_error(name, error)]
    except Exception as error:  # a broken installation raises anything, and finding those is the point
        return [Finding(name=name, state="failed", detail=f"{type(error).__name__}: {error}")]
