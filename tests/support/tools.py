"""The programs that the tests need. `python -m tests.support.tools` installs those that are missing."""

import os
import shutil
import subprocess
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


def find(name):
    if "/" in name:
        return PREFIX / name if (PREFIX / name).exists() else None
    folders = [PREFIX / "bin", *sorted(Path("/usr/lib/postgresql").glob("*/bin"))]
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
    if missing := [name for name in NEEDED if not find(name)]:
        print(f"Not found, so their tests will skip: {', '.join(missing)}. With micromamba on PATH this gets more.")


if __name__ == "__main__":
    install()
