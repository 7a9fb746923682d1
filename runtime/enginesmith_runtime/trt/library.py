"""Importing TensorRT, and hearing why one of its calls failed. The builder uses both too."""

from __future__ import annotations

import logging
from collections import deque
from functools import cache
from typing import Any

from enginesmith_shared.backends import BACKENDS, Backend
from enginesmith_shared.errors import IncompatibleEngineError
from enginesmith_shared.system.extras import require

_LEVELS = {"INTERNAL_ERROR": logging.ERROR, "ERROR": logging.ERROR, "WARNING": logging.WARNING, "INFO": logging.INFO}
_REMEMBERED_ERRORS = 20

log = logging.getLogger("enginesmith.runtime")
log.addHandler(logging.NullHandler())


def load_tensorrt(backend: Backend) -> Any:
    """The module `tensorrt` or `tensorrt_rtx`. Importing it does not initialise CUDA."""
    trt = require(BACKENDS[backend].module, BACKENDS[backend].extra)
    if backend == "tensorrt" and int(trt.__version__.partition(".")[0]) < 10:
        raise IncompatibleEngineError(f"TensorRT {trt.__version__} is too old", "install TensorRT 10.3 or later")
    return trt


class TensorRTLogger:
    """Passes TensorRT's messages to `log`, and keeps its errors: a failed call returns only False or None.

    Give `native` to TensorRT, and keep this object for as long as anything made with it lives.
    """

    def __init__(self, trt: Any, log: logging.Logger = log) -> None:
        errors: deque[str] = deque(maxlen=_REMEMBERED_ERRORS)

        class Native(trt.ILogger):  # type: ignore[misc]
            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                level = _LEVELS.get(severity.name, logging.DEBUG)
                if level == logging.ERROR:
                    errors.append(message)
                log.log(level, "%s", message)

        self._errors = errors
        self.native = Native()

    def take_errors(self) -> list[str]:
        """The errors since the last call, oldest first."""
        return [self._errors.popleft() for _ in range(len(self._errors))]


@cache
def register_bundled_plugins(trt: Any) -> TensorRTLogger:
    """Call before parsing or loading: TensorRT does RoiAlign and accumulating scatters with plug-ins of its own.

    The registry keeps its logger for the life of the process, and so does this cache. A failure is left to the model
    that needs one of them, whose error names it.
    """
    logger = TensorRTLogger(trt)
    trt.init_libnvinfer_plugins(logger.native, "")
    return logger
