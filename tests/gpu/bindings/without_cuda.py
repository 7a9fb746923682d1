"""Runs in a process of its own, over real bindings and a GPU that is listed. It prints what became of each use."""

import json
import sys
from pathlib import Path

import tensorrt

from enginesmith import Engine, EnginesmithError
from enginesmith.doctor.machine import library
from enginesmith_runtime.devices import platform_name
from enginesmith_shared.formats.manifest import BuiltBy
from enginesmith_worker.builders import local_targets
from tests.gpu.bindings.surface import surface
from tests.gpu.sites import RealSite
from tests.gpu.stand_in.driver import CudaDriver
from tests.gpu.stand_in.machine import Machine
from tests.runtime.bundles import pack, scaling


def refusal(action):
    try:
        action()
    except EnginesmithError as error:
        return str(error)


def main(folder):
    sys.modules.update({"cuda.bindings.driver": CudaDriver(Machine()), "tensorrt_rtx": None})
    built_by = BuiltBy(backend="tensorrt", version=tensorrt.__version__, platform=platform_name())
    bundle = pack(folder / "plan.tgz", scaling(), built_by, plan=b"not a plan" * 30)
    found = {"engine": refusal(Engine(bundle).load), "doctor": dict(library("tensorrt")[0])}
    if hasattr(tensorrt, "Builder"):
        faults = {}
        found["targets"] = [each.target for each in local_targets(0, faults)]
        found["build"] = refusal(lambda: RealSite(folder, "tensorrt", "sm_89").bundle(scaling()))
        found |= {"faults": faults, "surface": surface(tensorrt)}
    print(json.dumps(found))


main(Path(sys.argv[1]))
