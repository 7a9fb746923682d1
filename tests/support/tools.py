"""The programs that the tests need. `python -m tests.support.tools` installs those that are missing."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0
# PostgreSQL refuses to run as root, so root's copy goes where another user can read it.
PREFIX = (Path("/var/cache") if IS_ROOT else Path.home() / ".cache") / "enginesmith-test-tools"

# A file below PREFIX, or a program on PATH: (its conda-forge package, its Debian package)
NEEDED = {
    "redis-server": ("redis-server", "redis-server"),
    "initdb": ("postgresql", "postgresql"),
    "minio": ("minio-server", None),
    "docker-compose": ("docker-compose", None),
    "nginx": ("nginx", "nginx-light"),
    "openssl": ("openssl", "openssl"),
    "actionlint": ("actionlint", None),
    "cmake": ("cmake", "cmake"),
    "c++": (None, "g++"),
    "curl": ("curl", "curl"),
    "jq": ("jq", "jq"),
    "chromium": (None, "chromium"),
    "python3.10": ("python=3.10", None),
    "include/onnxruntime": ("onnxruntime-cpp=*=*cpu*", None),
    "include/nlohmann": ("nlohmann_json", None),
    "include/archive.h": ("libarchive", None),
    "include/zlib.h": ("zlib", None),
    "include/openssl": ("openssl", None),
}

# NVIDIA's real Python bindings, a few MB each, and the one real runtime that is small: the lean one of CUDA 13.
WHEELS = {
    "10.3": ["tensorrt-cu12-bindings==10.3.0"],
    "10.16": ["tensorrt-cu12-bindings==10.16.1.11"],
    "11.4": ["tensorrt-cu12-bindings==11.4.0.106"],
    "triton": ["nvidia-pytriton==0.7.0", "tritonclient==2.73.0", "numpy==1.26.4"],  # a real Triton, which needs NumPy 1
    "11.4-lean": ["tensorrt-lean-cu13-bindings==11.4.0.106", "tensorrt-lean-cu13-libs==11.4.0.106"],
}


def _wheel_folder(name):
    return PREFIX / "tensorrt" / f"{name}-{sys.implementation.cache_tag}"


def need_wheels(name):
    folder = _wheel_folder(name)
    return folder if folder.exists() else pytest.skip(f"the wheels for {name} are not installed; `make tools` gets it")


def _install_wheels():
    for name, requirements in WHEELS.items():
        folder = _wheel_folder(name)
        if folder.exists() or (sys.platform, platform.machine()) != ("linux", "x86_64"):
            continue
        staged = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(staged, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--only-binary", ":all:"]
        if subprocess.run([*pip, "--target", staged, *requirements]).returncode == 0:
            staged.rename(folder)


def find(name):
    if "/" in name:
        return PREFIX / name if (PREFIX / name).exists() else None
    folders = [PREFIX / "bin", PREFIX / "sbin", "/usr/sbin", *sorted(Path("/usr/lib/postgresql").glob("*/bin"))]
    if name != "python3.10":  # on PATH, that is often a version manager's shim that does not run
        folders.append(os.environ.get("PATH", ""))
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return Path(found) if found else None


def need(name):
    return find(name) or pytest.skip(f"{name} is not installed; `make tools` gets it")


def _missing(source):
    return [packages[source] for name, packages in NEEDED.items() if packages[source] and not find(name)]


def install():
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if conda and _missing(0):
        verb = "install" if (PREFIX / "conda-meta").exists() else "create"
        channel = ["--override-channels", "-c", "conda-forge"]
        subprocess.run([conda, verb, "-q", "-y", "-p", PREFIX, *channel, *_missing(0)], check=True)
    if shutil.which("apt-get") and _missing(1):
        apt = [*([] if IS_ROOT else ["sudo", "-n"]), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        if shutil.which(apt[0]) and subprocess.run([*apt, "update"]).returncode == 0:
            subprocess.run([*apt, "install", "-y", "--no-install-recommends", *_missing(1)])
    _install_wheels()
    if missing := [name for name in NEEDED if not find(name)]:
        print(f"Not found, so their tests will skip: {', '.join(missing)}. With micromamba on PATH this gets more.")


if __name__ == "__main__":
    install()
