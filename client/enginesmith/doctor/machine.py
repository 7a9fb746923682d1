"""This machine's driver, GPUs and engine libraries."""

from __future__ import annotations

import importlib.util
import platform
from contextlib import closing

from enginesmith.doctor.findings import Finding
from enginesmith_runtime.devices import Gpu, find_gpus, list_gpus, platform_name
from enginesmith_runtime.trt.cuda import Context, Driver, NoDriverError, NoGpuError
from enginesmith_runtime.trt.library import load_tensorrt, require_driver_for, start
from enginesmith_shared import __version__
from enginesmith_shared.backends import BACKENDS, Backend
from enginesmith_shared.errors import EnginesmithError, MissingExtraError
from enginesmith_shared.system.extras import require
from enginesmith_shared.system.sizes import format_bytes


def release() -> list[Finding]:
    detail = f"{__version__} on Python {platform.python_version()}, {platform_name()}"
    return [Finding(name="Enginesmith", state="ok", detail=detail)]


def driver_and_gpus() -> list[Finding]:
    try:
        driver = Driver()
        version, gpus = driver.cuda_version(), list_gpus(driver)
    except MissingExtraError:
        hint = "install enginesmith[tensorrt] or enginesmith[rtx]"
        return [
            Finding(name="Driver", state="absent", detail="not looked for, since cuda-bindings is missing", hint=hint),
            Finding(name="GPU", state="absent", detail="not looked for"),
        ]
    except NoDriverError as error:
        return [Finding(name="Driver", state="absent", detail=error.message), _no_gpu()]
    except NoGpuError as error:
        return [Finding(name="Driver", state="ok", detail="installed"), _no_gpu(error.hint)]
    except EnginesmithError as error:
        return [Finding.of_error("Driver", error), _no_gpu()]
    return [Finding(name="Driver", state="ok", detail=f"supports CUDA {version}"), *map(_describe, gpus)]


def library(backend: Backend) -> list[Finding]:
    """Report a backend's library.

    One that cannot be imported, or cannot start on the GPU, is a fault; one that is not installed is not.
    """
    info = BACKENDS[backend]
    name, module = info.product, info.module
    try:
        version = (load_tensorrt(backend) if info.is_tensorrt else require(module, info.extra)).__version__
        if info.is_tensorrt and find_gpus():
            _try_to_start(backend)
    except EnginesmithError as error:
        if importlib.util.find_spec(module):
            return [Finding.of_error(name, error)]
        return [Finding(name=name, state="absent", detail=f"not installed; enginesmith[{info.extra}] has it")]
    return [Finding(name=name, state="ok", detail=version)]


def _try_to_start(backend: Backend) -> None:
    driver = Driver()
    require_driver_for(backend, driver)
    with closing(Context(driver, 0)) as context, context.current():
        start(backend, "Runtime")


def _no_gpu(hint: str | None = None) -> Finding:
    return Finding(name="GPU", state="absent", detail="none found", hint=hint)


def _describe(gpu: Gpu) -> Finding:
    detail = f"{gpu.name}, sm_{gpu.sm}, {format_bytes(gpu.memory_bytes)}"
    return Finding(name=f"GPU {gpu.index}", state="ok", detail=detail)
