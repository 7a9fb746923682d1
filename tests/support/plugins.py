"""Compiling plugin.cpp."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from enginesmith_shared.formats.manifest import PluginLibrary
from enginesmith_shared.system.files import sha256_file
from tests.support.tools import need


@dataclass(frozen=True)
class Library:
    path: Path
    name: str

    @property
    def sha256(self):
        return sha256_file(self.path)

    @property
    def record(self):
        return PluginLibrary(sha256=self.sha256, plugins=(self.name,))

    @property
    def was_loaded(self):
        return self.path.with_suffix(".loaded").exists()


def compile_plugin(path, name, *flags):
    """Libraries at different paths have different hashes. TensorRT takes each `name` once in a process."""
    names = [f'-DNAME="{name}"', f'-DMARK="{path.with_suffix(".loaded")}"']
    source = Path(__file__).with_name("plugin.cpp")
    subprocess.run([need("c++"), "-std=c++17", "-shared", "-fPIC", *names, source, *flags, "-o", path], check=True)
    return Library(path, name)
