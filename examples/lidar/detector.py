"""A small car detector, from a sweep's raw points to rotated boxes. docs/detectors.md walks through it."""

from pathlib import Path

import numpy as np
import spconv.pytorch as spconv
import torch
from sweeps import CAR, generate_scene
from torch import nn

from enginesmith import ops

DYNAMIC_DIMS = ["points:0=1..60000"]
VOXEL, RANGE, GRID = (0.2, 0.2, 0.4), (0, -25.6, -2.2, 64, 25.6, 1), (8, 256, 320)
CELL = 0.8
"""Of the map from above, in metres."""
WEIGHTS = Path(__file__).with_name("detector.npz")
"""Made by train.py, on generated streets."""


def sparse_block(conv):
    return spconv.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels), nn.ReLU())


def dense_block(channels_in, dilation):
    conv = nn.Conv2d(channels_in, 24, 3, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(24), nn.ReLU())


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = spconv.SparseSequential(
            sparse_block(spconv.SubMConv3d(3, 8, 3, bias=False)),
            sparse_block(spconv.SparseConv3d(8, 16, 3, stride=2, padding=1, bias=False)),
            sparse_block(spconv.SparseConv3d(16, 16, 3, stride=2, padding=1, bias=False)),
        )
        self.head = nn.Sequential(dense_block(32, 1), dense_block(24, 2), dense_block(24, 3), nn.Conv2d(24, 4, 1))
        rows, columns = torch.meshgrid(torch.arange(GRID[1] // 4), torch.arange(GRID[2] // 4), indexing="ij")
        centres = (torch.stack([columns, rows], -1).flatten(0, 1) + 0.5) * CELL + torch.tensor(RANGE[:2])
        self.register_buffer("centres", centres, persistent=False)

    def cells(self, points):
        """For each cell of the map: the logit of a car, the way to its centre, and its angle."""
        voxels, cells, counts = ops.voxelize(points, VOXEL, RANGE, max_points=4, max_voxels=16000)
        features = voxels[..., :3].sum(1) / counts[:, None] * torch.tensor([0.03, 0.1, 1])
        sparse = spconv.SparseConvTensor(features, nn.functional.pad(cells, (1, 0)), GRID, batch_size=1)
        return self.head(self.backbone(sparse).dense().flatten(1, 2))[0].flatten(1).T

    def forward(self, points):
        cells = self.cells(points)
        scores = cells[:, 0].sigmoid()
        sizes = torch.tensor(CAR).expand(len(cells), 2)
        boxes = torch.cat([self.centres + cells[:, 1:3], sizes, cells[:, 3:]], 1)
        likely = scores > 0.4
        boxes, scores = boxes[likely], scores[likely]
        kept = ops.nms_rotated(boxes, scores, iou_threshold=0.05, max_output=50)
        return {"boxes": boxes[kept], "scores": scores[kept]}


def get_model():
    model = Detector()
    model.load_state_dict({name: torch.from_numpy(array) for name, array in np.load(WEIGHTS).items()})
    return model


def get_fwd_args():
    """The first frame is the example. All of them calibrate the capacities."""
    return [(torch.from_numpy(generate_scene(seed, turn)[0]),) for seed, turn in [(0, 0.2), (1, -0.1)]]
