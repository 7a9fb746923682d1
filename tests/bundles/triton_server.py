"""A real Triton, from NVIDIA's nvidia-pytriton wheel. It has the Python backend, and no other."""

import importlib.util
import os
import shutil
import signal
import sys
import sysconfig
import venv
from functools import cache

import httpx
import numpy as np
from google.protobuf import text_format

from tests.support.servers import Server
from tests.support.tools import need_wheels

TYPES = {"FP32": "float32", "INT64": "int64", "INT32": "int32", "BOOL": "bool"}


@cache
def schema():
    """Triton's model_config.proto, without the gRPC client that its package imports."""
    path = need_wheels("triton") / "tritonclient/grpc/model_config_pb2.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def read_config(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), schema().ModelConfig())


class Refused(Exception):
    pass


class Triton(Server):
    stop_signal = signal.SIGTERM  # so that it frees its shared memory

    def __init__(self, repository, own_numpy=True):
        """Its backend was built for NumPy 1, which lies beside it."""
        super().__init__()
        self.own_numpy = own_numpy
        self.repository = repository
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}/v2", trust_env=False, verify=False, timeout=60)

    def start(self):
        wheels = need_wheels("triton")
        home = wheels / "pytriton/tritonserver"
        stub = home / "python_backend_stubs/{}.{}/triton_python_backend_stub".format(*sys.version_info)
        backend = shutil.copytree(home / "backends/python", self.folder / "backends/python")
        shutil.copy(stub, backend)
        libraries = [wheels / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
        # The backend ignores PYTHONPATH, and takes its packages from the python3 on PATH.
        venv.create(python := self.folder / "python", symlinks=True)
        packages = [*([str(wheels)] if self.own_numpy else []), *sys.path]
        (next(python.glob("lib/*/site-packages")) / "tests.pth").write_text("\n".join(packages))
        environment = {
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
            "PATH": f"{python}/bin{os.pathsep}{os.environ['PATH']}",
        }
        flags = {
            "model-repository": self.repository,
            "backend-directory": backend.parent,
            "http-address": "127.0.0.1",
            "http-port": self.port,
            "allow-grpc": "false",
            "allow-metrics": "false",
            "exit-on-error": "false",
            "exit-timeout-secs": 1,
        }
        command = [home / "bin/tritonserver", *(f"--{name}={value}" for name, value in flags.items())]
        self._launch([*command, "--disable-auto-complete-config"], env=os.environ | environment)

    def states(self):
        """Each model's reason for being unavailable, or None."""
        return {each["name"]: each.get("reason") for each in self.http.post("/repository/index").json()}

    def infer(self, model, inputs, **parameters):
        names = {dtype: name for name, dtype in TYPES.items()}
        tensors = [
            {"name": name, "shape": array.shape, "datatype": names[array.dtype.name], "data": array.ravel().tolist()}
            for name, array in inputs.items()
        ]
        answer = self.http.post(f"/models/{model}/infer", json={"inputs": tensors, "parameters": parameters}).json()
        if "error" in answer:
            raise Refused(answer["error"])
        return {o["name"]: np.array(o["data"], TYPES[o["datatype"]]).reshape(o["shape"]) for o in answer["outputs"]}
