"""What a build's options change in where an engine loads, and how."""

import numpy as np
import pytest

from enginesmith import Engine
from enginesmith_shared.errors import IncompatibleEngineError
from enginesmith_shared.formats.manifest import PluginLibrary
from tests.runtime.bundles import scaling

pytestmark = pytest.mark.parametrize("stand_in", ["trt11"], indirect=True)
FRAME = {"points": np.ones((2, 4), np.float32), "gains": np.ones((2, 1), np.float32)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("built_by", "settings", "format_version"),
    [
        ({}, {}, 1),
        ({"compute_capabilities": (80, 86), "hardware_compatible": True, "device": "NVIDIA A100"}, {}, 1),
        ({"version": "10.3.0.26", "version_compatible": True}, {"engine_host_code_allowed": True}, 2),
        ({"version": "11.0.0", "version_compatible": True}, {"engine_host_code_allowed": True}, 2),
        ({"dla_core": 0}, {"DLA_core": 0}, 2),
        ({"weight_streaming": True}, {"budget": 400}, 2),
    ],
)
def test_an_engine_is_loaded_as_its_options_need(stand_in, built_by, settings, format_version):
    with Engine(stand_in.bundle(scaling(), **built_by)) as engine:
        assert engine.run(FRAME)["scaled"].shape == (2, 4)
    assert (stand_in.machine.loaded_with, engine.manifest.format_version) == (settings, format_version)


@pytest.mark.parametrize(
    ("built_by", "text"),
    [
        ({"version": "11.0.0"}, "built for TensorRT 11.0.0; found"),
        ({"version": "11.2.0", "version_compatible": True}, "built for TensorRT 11.2.0 or later"),
        ({"version": "9.3.0", "version_compatible": True}, "up to the next major release; found TensorRT 11.1"),
        ({"compute_capabilities": (90, 100), "hardware_compatible": True}, "built for sm_90 or later; found sm_89"),
        ({"dla_core": 1}, "needs DLA core 1, and this machine has 1"),
        ({"plugin_libraries": [PluginLibrary(sha256="0" * 64, plugins=["Twice"])]}, "library with Twice, whose SHA"),
    ],
)
def test_compatibility_has_its_limits(stand_in, built_by, text):
    with pytest.raises(IncompatibleEngineError, match=text):
        Engine(stand_in.bundle(scaling(), **built_by)).load()
    assert not stand_in.machine.calls["deserialize_cuda_engine"]
