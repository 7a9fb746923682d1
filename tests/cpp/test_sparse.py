"""A sparse model, from prepare to both runtimes."""

import numpy as np
import pytest

from enginesmith import Engine, prepare
from tests.cpp.bundles import built
from tests.cpp.parity import same_result

pytest.importorskip("spconv")

MODEL = """
import spconv.pytorch as spconv
import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = spconv.SparseSequential(
            spconv.SubMConv3d(4, 6, 3, bias=False),
            torch.nn.ReLU(),
            spconv.SparseConv3d(6, 5, 3, stride=2, padding=1, bias=False),
        )

    def forward(self, features, coords):
        voxels = self.layers(spconv.SparseConvTensor(features, coords, [32, 32, 32], 1))
        return {"features_out": voxels.features, "coords_out": voxels.indices, "grid": voxels.dense()}


def get_model():
    torch.manual_seed(0)
    return Net()


def get_fwd_args():
    block = torch.cartesian_prod(*[torch.arange(8)] * 3)
    return torch.randn(len(block), 4), torch.nn.functional.pad(block, (1, 0)).int()
"""


@pytest.fixture(scope="module")
def engines(native, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    (folder / "model.py").write_text(MODEL)
    onnx, npz = folder / "model.onnx", folder / "model.npz"
    ranges = ["0:0=1..600@N", "1:0=1..600@N"]
    prepare(folder / "model.py", onnx, npz, folder / "reference.npz", dynamic_dim=ranges)
    bundle = built(onnx, npz, folder / "model.tgz")
    return native.open(bundle), Engine(bundle, threads=1)


def frame(rows, spacing=1):
    """Part of a solid block like the calibration frame, or with a `spacing` of 4, lone voxels that each become 8."""
    zyx = np.stack(np.unravel_index(np.arange(rows), (10, 8, 8)), axis=1) * spacing + 1
    features = np.random.default_rng(rows).standard_normal((rows, 4), np.float32)
    return features, np.pad(zyx, [(0, 0), (1, 0)]).astype("int32")


def test_the_same_outputs_without_their_padding(engines):
    for rows in (1, 77, 600, 5):
        assert same_result(*engines, *frame(rows)) == "OK"
    native, _ = engines
    native.run(*frame(1))
    assert native.output("features_out").shape == (8, 5)


def test_the_same_refusals(engines):
    features, coords = frame(40)
    repeated, outside = coords.copy(), coords.copy()
    repeated[7] = repeated[3]
    outside[7, 1] = 32
    assert same_result(*engines, *frame(500, spacing=4)) == "OK"  # a cpu engine has no ceiling
    assert same_result(*engines, features, repeated) == "ERROR_INVALID_VALUE"
    assert same_result(*engines, features, outside) == "ERROR_INVALID_VALUE"
    assert same_result(*engines, features, coords[:39]) == "ERROR_INVALID_SHAPE"
    assert same_result(*engines, *frame(601)) == "ERROR_INVALID_SHAPE"
    assert same_result(*engines, features, coords) == "OK"
