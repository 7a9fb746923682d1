"""Building C++ projects, and calling the C++ Engine from a test through driver/driver.cpp."""

import os
import subprocess
from pathlib import Path

import numpy as np

from tests.support.tools import PREFIX, need

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "runtime/cpp"
HEADERS = ["archive.h", "nlohmann", "onnxruntime", "openssl", "zlib.h"]


def call(*command):
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def configure(project, build, *prefixes, **settings):
    for header in HEADERS:
        need(f"include/{header}")
    settings = {
        "CMAKE_CXX_COMPILER": need("c++"),
        "CMAKE_UNITY_BUILD": "ON",  # reads the headers once
        "CMAKE_UNITY_BUILD_BATCH_SIZE": 0,
        "CMAKE_PREFIX_PATH": ";".join(map(str, [*prefixes, PREFIX])),
    } | settings
    return call(need("cmake"), "-S", project, "-B", build, *(f"-D{name}={value}" for name, value in settings.items()))


def build_project(project, build, *prefixes, **settings):
    configure(project, build, *prefixes, **settings)
    call(need("cmake"), "--build", build, "--parallel", "1")


class Refusal(Exception):
    def __init__(self, code, message, hint):
        super().__init__(f"{code}: {message}")
        self.code, self.message, self.hint = code, message, hint


class NativeEngine:
    """Each method is a C++ call, and raises `Refusal` for a status that is not OK."""

    def __init__(self, driver, folder):
        self._file = folder / "passing.npy"
        self._log = folder / "driver.log"
        self.temporary = folder / "tmp"
        self.temporary.mkdir()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [driver],
                env=os.environ | {"TMPDIR": str(self.temporary)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                errors="replace",
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        """A leak, or any other finding of the sanitizers, shows here at the latest."""
        self._process.communicate()
        assert (self._process.returncode, self._log.read_text()) == (0, "")

    def call(self, *words):
        print(*words, sep="\t", file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, self._log.read_text()
        code, message, hint, result = answer.split("\t")
        if code != "OK":
            raise Refusal(code, message, hint)
        return result.split()

    def open(self, bundle, gpu=0, *library):
        self.call("open", bundle, gpu, *library)
        return self

    def input_dims_range(self, input, *profile):
        return [tuple(map(int, pair.split(","))) for pair in self.call("range", _id(input), *profile)]

    def set_shape(self, input, shape):
        self.call("shape", _id(input), *shape)

    def set_data(self, input, array):
        np.save(self._file, array)
        self.call("data", _id(input), self._file)

    def output(self, output):
        self.call("output", _id(output), self._file)
        return np.load(self._file)

    def run(self, *arrays, state=()):
        for index, array in enumerate(arrays):
            self.set_data(index, array)
            self.set_shape(index, array.shape)
        self.call("run", *state)
        return {name: self.output(name) for name in self.call("outputs")}

    def enqueue(self, *arrays, state=(), offset=0, gpu=1):
        for index, array in enumerate(arrays):
            np.save(self._file, array)
            self.call("device-data", _id(index), self._file, offset, gpu)
            self.set_shape(index, array.shape)
        self.call("enqueue", *state)

    def set_state(self, state, tensor, array):
        np.save(self._file, array)
        self.call("set", state, _id(tensor), self._file)

    def get_state(self, state, tensor):
        self.call("get", state, _id(tensor), self._file)
        return np.load(self._file)

    def count(self, *what):
        """How often each has happened on the stand-in since it was last asked."""
        return [int(each) for each in self.call("count", *what)]


def _id(tensor):
    return tensor if isinstance(tensor, str) else f"#{tensor}"
