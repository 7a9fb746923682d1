import gc

import pytest

from enginesmith_runtime.devices import list_gpus
from enginesmith_runtime.runner import TimingBudget
from enginesmith_runtime.trt.cuda import Driver
from enginesmith_runtime.trt.library import load_tensorrt
from enginesmith_runtime.trt.runner import TensorRTRunner
from enginesmith_shared.errors import EnginesmithError
from enginesmith_shared.targets import RTX_SMS
from tests.gpu.sites import RealSite, StandInSite
from tests.gpu.stand_in.tensorrt import RELEASES


@pytest.fixture(autouse=True)
def short_benchmarks(monkeypatch):
    for name in ("example_budget", "probe_budget"):
        monkeypatch.setattr(TensorRTRunner, name, TimingBudget(warm_up_seconds=0, seconds=0, min_runs=10, max_runs=10))


def stand_in_site(release, folder, monkeypatch):
    with StandInSite(folder, release, monkeypatch) as site:
        yield site
    if site.machine.leaks():
        gc.collect()  # a caught error's traceback holds objects until then
    assert (site.machine.violations, site.machine.leaks()) == ([], {})


def real_site(backend, folder):
    try:
        sm = list_gpus(Driver(backend))[0].sm
        load_tensorrt(backend)
    except EnginesmithError as error:
        pytest.skip(f"needs an NVIDIA GPU and TensorRT: {error.message}")
    if backend == "rtx" and sm not in RTX_SMS:
        pytest.skip(f"TensorRT for RTX does not run on sm_{sm}")
    with RealSite(folder, backend, f"rtx-sm_{sm}" if backend == "rtx" else f"sm_{sm}") as site:
        yield site


@pytest.fixture(params=RELEASES)
def stand_in(request, tmp_path, monkeypatch):
    """After the test, nothing may be leaked, and nothing undefined may have happened."""
    yield from stand_in_site(request.param, tmp_path, monkeypatch)


@pytest.fixture(
    params=[*RELEASES, *(pytest.param(f"real-{name}", marks=pytest.mark.gpu) for name in ("tensorrt", "rtx"))]
)
def site(request, tmp_path, monkeypatch):
    if request.param in RELEASES:
        yield from stand_in_site(request.param, tmp_path, monkeypatch)
    else:
        yield from real_site(request.param.removeprefix("real-"), tmp_path)
