"""A SECOND-style lidar backbone with a bird's-eye-view head, in plain spconv. It takes voxels, and is untrained."""

import spconv.pytorch as spconv
import torch
from sweeps import GRID, generate_sweep, voxelize
from torch import nn

DYNAMIC_DIMS = ["features:0=1..4000..20000@N", "coords:0=1..4000..20000@N"]


def block(conv):
    norm = nn.BatchNorm1d(conv.out_channels)
    nn.init.normal_(conv.weight, std=(4 * conv.in_channels) ** -0.5)  # untrained, but with activations near 1
    nn.init.normal_(norm.bias, std=0.1)
    return spconv.SparseSequential(conv, norm, nn.ReLU())


def stage(channels_in, channels_out, key, padding=1):
    """Halve the grid, then refine twice on the voxels that are left."""
    return spconv.SparseSequential(
        block(spconv.SparseConv3d(channels_in, channels_out, 3, stride=2, padding=padding, bias=False)),
        *(block(spconv.SubMConv3d(channels_out, channels_out, 3, bias=False, indice_key=key)) for _ in range(2)),
    )


class Backbone(nn.Module):
    """Voxels in, a map of 256 x 200 x 176 out."""

    def __init__(self):
        super().__init__()
        self.stem = spconv.SparseSequential(
            block(spconv.SubMConv3d(4, 16, 3, bias=False, indice_key="stem")),
            block(spconv.SubMConv3d(16, 16, 3, bias=False, indice_key="stem")),
        )
        self.stages = spconv.SparseSequential(
            stage(16, 32, "half"), stage(32, 64, "quarter"), stage(64, 64, "eighth", padding=(0, 1, 1))
        )
        self.squash = block(spconv.SparseConv3d(64, 128, (3, 1, 1), stride=(2, 1, 1), bias=False))

    def forward(self, features, coords):
        voxels = spconv.SparseConvTensor(features, coords, GRID, batch_size=1)
        return self.squash(self.stages(self.stem(voxels))).dense().flatten(1, 2)


class Detector(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.backbone = Backbone()
        self.neck = nn.Sequential(nn.Conv2d(256, 32, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())
        self.scores = nn.Conv2d(32, classes, 1)
        self.boxes = nn.Conv2d(32, 7, 1)

    def forward(self, features, coords):
        bev = self.neck(self.backbone(features, coords))
        return {"scores": self.scores(bev), "boxes": self.boxes(bev)}


def frame(voxels, seed=0):
    return tuple(map(torch.from_numpy, voxelize(generate_sweep(seed), voxels, seed)))


def get_model():
    torch.manual_seed(0)
    return Detector()


def get_fwd_args():
    """The first frame is the example. All of them calibrate the capacities."""
    return [frame(4000, seed=0), frame(12000, seed=1), frame(18000, seed=2)]
