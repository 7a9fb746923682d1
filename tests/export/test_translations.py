"""Operators on values that prepare never saw, held to PyTorch element by element."""

import zlib

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from enginesmith import prepare
from tests.building.helpers import Files, build, needs_rtx

FLOATS = {
    "atan2": torch.atan2,
    "hypot": torch.hypot,
    "logaddexp": torch.logaddexp,
    "logaddexp2": torch.logaddexp2,
    "floor_divide": lambda x, y: x // y,
    "floor_divide by a number": lambda x, y: x // 0.1,
    "div floor": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "div trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "remainder": lambda x, y: x % y,
    "remainder of a number": lambda x, y: 7.5 % y,
    "fmod": torch.fmod,
    "logsigmoid": lambda x, y: F.logsigmoid(x),
    "log of sigmoid": lambda x, y: x.clamp(-80, -1).sigmoid().log(),
    "softplus": lambda x, y: F.softplus(x),
    "log1p": lambda x, y: x.log1p(),
    "expm1": lambda x, y: x.expm1(),
    "erfc": lambda x, y: x.erfc(),
    "erfcx": lambda x, y: torch.special.erfcx(x.clamp(min=-5)),
    "xlog1py": lambda x, y: torch.special.xlog1py(x, y.abs()),
    "asinh": lambda x, y: x.asinh(),
    "logcumsumexp": lambda x, y: x.logcumsumexp(1),
    "logcumsumexp on a free axis": lambda x, y: x.logcumsumexp(0),
    "logsumexp": lambda x, y: x.logsumexp(1),
    "pow": lambda x, y: x**3 + 0 * 2 ** y.clamp(max=50),
}
INTEGERS = {
    "div floor": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "div trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "div by a number": lambda x, y: torch.div(x, -1440, rounding_mode="floor"),
    "floor_divide": lambda x, y: x // y,
    "remainder": lambda x, y: x % y,
    "fmod": torch.fmod,
    "sum": lambda x, y: x.sum(),
    "sum of rows": lambda x, y: x.sum(1, keepdim=True),
    "sum of int32": lambda x, y: (x % 2**31).int().sum(0),
    "sum of uint8": lambda x, y: (x % 256).to(torch.uint8).sum(1),
    "sum of bools": lambda x, y: (x > 0).sum(1),
    "cumsum": lambda x, y: x.cumsum(1),
    "cumsum of int32": lambda x, y: (x % 2**31).int().cumsum(1),
    "prod": lambda x, y: (x[:, :2] % 2**31).prod(1),
    "prod of int32": lambda x, y: (x[:, :2] % 2**31).int().prod(1, keepdim=True),
    "square": lambda x, y: (x % 2**31) ** 2,
    "power": lambda x, y: (x % 500) ** 7,
    "power zero": lambda x, y: x**0,
    "power of a tensor": lambda x, y: (x % 7 - 3) ** (y % 43 - 3),
    "power of a number": lambda x, y: 3 ** (y % 40),
    "clamp": lambda x, y: x.clamp(-(2**31) - 5, 2**53 + 1),
    "clamp by a tensor": lambda x, y: x.clamp(min=y),
    "clamp by floats": lambda x, y: (x % 5).clamp(0.5, 2.5),
    "clamp_min by a float": lambda x, y: (x % 5).clamp_min(1.5),
    "maximum": torch.maximum,
    "amax": lambda x, y: x.amax(1),
}
SHAPE = (12, 9)


def floats(kind, generator):
    x = torch.randn(SHAPE, generator=generator)
    axes = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5])[torch.randint(5, SHAPE, generator=generator)]
    return {"large": x * 60, "huge": x * 1e20, "tiny": x * 1e-7, "tied and zero": axes, "plain": x}[kind]


def integers(kind, generator):
    top = {"plain": 9, "past float32": 2**30, "past int32": 2**33, "past float64": 2**56}[kind]
    x = torch.randint(-top, top, SHAPE, generator=generator)
    return x + (x == 0)


def prepared(folder, table):
    """One model with an output for each operator."""
    make = "floats" if table == "FLOATS" else "integers"
    (folder / "model.py").write_text(
        "import torch\n"
        f"from tests.export.test_translations import {table}, {make}\n"
        "class Model(torch.nn.Module):\n"
        f"    def forward(self, x, y): return {{name: call(x, y) for name, call in {table}.items()}}\n"
        f"def get_fwd_args(): return {make}('plain', None), {make}('plain', None)\n"
    )
    files = Files(folder / "m.onnx", folder / "m.npz")
    prepare(folder / "model.py", files.onnx, files.npz, folder / "ref.npz", dynamic_dim=["0:0=1..12@N", "1:0=1..12@N"])
    return files


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    return {table: prepared(tmp_path_factory.mktemp("operators"), table) for table in ("FLOATS", "INTEGERS")}


def outputs(files, make, kind):
    generator = torch.Generator().manual_seed(zlib.crc32(kind.encode()))
    x, y = make(kind, generator), make(kind, generator)
    return x, y, files.expected(x=x.numpy(), y=y.numpy())


@pytest.mark.parametrize("kind", ["plain", "large", "huge", "tiny", "tied and zero"])
def test_floats_keep_their_range_and_digits(graphs, kind):
    x, y, actual = outputs(graphs["FLOATS"], floats, kind)
    wrong = []
    for (name, call), got in zip(FLOATS.items(), actual, strict=True):
        want = call(x, y).numpy()
        # The logarithm of a sum can cancel to zero, where only an absolute error means anything.
        close = np.isclose(got, want, rtol=1e-4, atol=1e-6 if "sum" in name or "add" in name else 1e-35)
        wrong += [name] if not close[np.isfinite(want)].all() else []
    assert wrong == []


@pytest.mark.parametrize("kind", ["plain", "past float32", "past int32", "past float64"])
def test_integers_are_exact(graphs, kind):
    x, y, actual = outputs(graphs["INTEGERS"], integers, kind)
    pairs = zip(INTEGERS.items(), actual, strict=True)
    assert [name for (name, call), got in pairs if not np.array_equal(got, call(x, y).numpy())] == []


@needs_rtx
def test_the_float_translations_build_for_rtx(graphs):
    assert build(graphs["FLOATS"], "rtx").manifest.engine == "model.engine"


@pytest.mark.parametrize("mask", ["keep", "torch.zeros(keep.shape).masked_fill(~keep, -torch.inf)"])
def test_a_fully_masked_row_attends_to_nothing(tmp_path, mask):
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        f"    def forward(self, x, keep): return torch.nn.functional.scaled_dot_product_attention(x, x, x, {mask})\n"
        "def get_fwd_args(): return torch.randn(1, 2, 4, 8), torch.ones(4, 4, dtype=torch.bool)\n"
    )
    files = Files(tmp_path / "m.onnx", tmp_path / "m.npz")
    prepare(tmp_path / "model.py", files.onnx, files.npz, tmp_path / "ref.npz")
    x, keep = torch.randn(1, 2, 4, 8), torch.ones(4, 4, dtype=torch.bool).tril(-1)
    (actual,) = files.expected(x=x.numpy(), keep=keep.numpy())
    np.testing.assert_allclose(actual, F.scaled_dot_product_attention(x, x, x, keep), atol=1e-5)
    assert not actual[:, :, 0].any()
