"""`python -m tests.models.libraries COMMAND...` runs a command with the model libraries that only these tests need.

They go into a folder of their own, with no dependencies, since pip would replace a CPU build of PyTorch for them.
PyPI's torchvision does not load beside that build. conda-forge's does, given conda-forge's C++ library.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path(sys.prefix) / "model-libraries"
PACKAGES = ["timm", "torch_geometric", "diffusers", "pillow", "pyparsing", "scipy", "xxhash"]
PACKAGES += ["scikit-image"]  # for its photographs
PACKAGES += ["importlib_metadata", "zipp"]
TORCHVISION = "torchvision=0.28.0=cpu_py311*"


def environment():
    site, conda_prefix = FOLDER / "site", FOLDER / "conda"
    if missing := [name for name in PACKAGES if not any(site.glob(f"{name.replace('-', '_')}-*.dist-info"))]:
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, *missing], check=True
        )
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if conda and not importlib.util.find_spec("torchvision") and not conda_prefix.exists():
        where = ["-p", conda_prefix, "--override-channels", "-c", "conda-forge"]
        subprocess.run(
            [conda, "create", "-q", "-y", "--no-deps", *where, TORCHVISION, "libstdcxx", "python=3.11"], check=True
        )
        for package in conda_prefix.glob("lib/python*/site-packages/torchvision*"):
            if not (site / package.name).exists():
                (site / package.name).symlink_to(package)
    added = {"PYTHONPATH": site} | (
        {"LD_PRELOAD": conda_prefix / "lib/libstdc++.so.6"} if conda_prefix.exists() else {}
    )
    return os.environ | {
        name: os.pathsep.join(filter(None, [os.environ.get(name), str(path)])) for name, path in added.items()
    }


if __name__ == "__main__":
    sys.exit(subprocess.run(sys.argv[1:], env=environment()).returncode)
