"""NVIDIA's real bindings for TensorRT 10.3, 10.16 and 11: their names and signatures, and CUDA failing to start."""

import inspect
import json
import os
import subprocess
import sys
from enum import Enum
from functools import cache
from pathlib import Path

import pytest

from enginesmith_runtime.trt.tensors import _DTYPES
from enginesmith_worker.builders.trt.progress import progress_monitor
from tests.gpu.bindings.surface import ROOT, surface, used
from tests.gpu.stand_in import tensorrt as stand_in
from tests.gpu.stand_in.context import IExecutionContext
from tests.support.tools import WHEELS, need, need_wheels

real_rtx = pytest.importorskip("tensorrt_rtx")
RELEASES = [name for name in WHEELS if name[0].isdigit()]
full_releases = pytest.mark.parametrize("release", [name for name in RELEASES if "lean" not in name])
RTX_ONLY = {
    "ComputeCapability", "CudaGraphStrategy", "DynamicShapesKernelSpecializationStrategy",
    "IBuilderConfig.num_compute_capabilities", "IBuilderConfig.set_compute_capability",
    "ICudaEngine.create_runtime_config", "Builder.build_serialized_network_to_stream", "IStreamWriter",
}  # fmt: skip
RELEASE_10_ONLY = {"BuilderFlag.FP16", "BuilderFlag.OBEY_PRECISION_CONSTRAINTS", "ILayer.precision"}
# Those that are reached by a name that is computed, or that TensorRT calls.
INDIRECT = {
    "Builder.__init__", "Runtime.__init__", "OnnxParser.__init__", "ILogger.log", "IProfiler.report_layer_time",
    "IProgressMonitor.phase_start", "IProgressMonitor.step_complete", "IProgressMonitor.phase_finish",
    *(f"DataType.{name}" for name in _DTYPES),
}  # fmt: skip


@pytest.fixture(scope="module")
def over(tmp_path_factory):
    """What `without_cuda.py` finds over a release."""
    libraries = tmp_path_factory.mktemp("libraries")
    source = Path(__file__).with_name("bindings") / "no_cuda.cpp"
    subprocess.run([need("c++"), "-shared", "-fPIC", source, "-o", libraries / "no_cuda.so"], check=True)
    for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        for major in (10, 11):
            (libraries / f"lib{name}.so.{major}").symlink_to("no_cuda.so")

    @cache
    def run(release):
        folder, bindings = tmp_path_factory.mktemp("use"), f"tensorrt{'_lean' * ('lean' in release)}_bindings"
        (folder / "tensorrt.py").write_text(f"from {bindings} import *\nfrom {bindings} import __version__")
        path = os.pathsep.join(map(str, [folder, need_wheels(release), ROOT, *sys.path]))
        environment = os.environ | {"PYTHONPATH": path, "LD_LIBRARY_PATH": str(libraries)}
        command = [sys.executable, "-m", "tests.gpu.bindings.without_cuda", folder]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
        return json.loads(done.stdout)

    return run


@pytest.mark.parametrize("release", RELEASES)
def test_an_engine_and_the_doctor_say_that_cuda_cannot_start(over, release):
    """The lean runtime is the real one, and crashes if it is given a plan after it has failed to start."""
    found = over(release)
    if "lean" in release and "Serialization" in found["engine"]:
        pytest.skip("this machine has a driver for CUDA 13")
    for text in (found["engine"], f"{found['doctor']['detail']} {found['doctor']['hint']}"):
        assert "cannot start" in text and "CUDA initialization failure with error: 35" in text and "r580" in text
    assert found["doctor"]["state"] == "failed"


@full_releases
def test_a_worker_announces_no_target_that_it_cannot_build_for_and_knows_why(over, release):
    found = over(release)
    assert (found["targets"], list(found["faults"])) == (["cpu"], ["tensorrt"])
    assert all("error: 35" in text and "r580" in text for text in (found["faults"]["tensorrt"], found["build"]))


@full_releases
def test_every_name_that_we_use_exists_with_the_types_that_it_has_in_rtx(over, release):
    """The builder's calls are made for real on TensorRT for RTX, so an equal signature takes them too."""
    theirs, rtx, names = over(release)["surface"], surface(real_rtx), used() | INDIRECT
    assert len(names) > 80 and {"IBuilderConfig.set_timing_cache", "ITensor.is_shape_tensor"} <= names
    assert (set(theirs) >= RELEASE_10_ONLY) if release.startswith("10.") else "BuilderFlag.FP16" not in theirs
    names -= RELEASE_10_ONLY
    assert not names - set(rtx)
    names = {name for name in names if RTX_ONLY.isdisjoint([name, name.partition(".")[0]])}
    assert not names - set(theirs)

    def required(overloads):
        return {(*(kind for _, kind, has_default in each if not has_default), result) for each, result in overloads}

    differing = {name for name in names if rtx[name] and not required(rtx[name]) & required(theirs[name])}
    assert not differing, [(name, rtx[name], theirs[name]) for name in differing]


@full_releases
def test_the_stand_in_and_the_callbacks_take_what_the_release_does(over, release):
    theirs = over(release)["surface"]
    classes = {
        "Runtime": stand_in.Runtime,
        "ICudaEngine": stand_in.Engine10 if release == "10.3" else stand_in.Engine11,
        "EngineInspector": stand_in.EngineInspector,
        "IExecutionContext": IExecutionContext,
        "IProgressMonitor": type(progress_monitor(stand_in_module(), print)),
        **{each.__name__: each for each in stand_in.COMMON},
    }
    for name, ours in classes.items():
        is_enum = issubclass(ours, Enum)
        for member in ours.__members__ if is_enum else [each for each in dir(ours) if not each.startswith("_")]:
            overloads = theirs[f"{name}.{member}"]
            if inspect.isfunction(method := getattr(ours, member)):
                given = list(inspect.signature(method).parameters)[1:]
                assert any(takes(parameters, given) for parameters, _ in overloads), (name, member)


def takes(parameters, given):
    names = [name for name, _, _ in parameters]
    return names[: len(given)] == given and all(has_default for _, _, has_default in parameters[len(given) :])


def stand_in_module():
    return type("Module", (), {"IProgressMonitor": stand_in.IProfiler})
