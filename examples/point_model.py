"""A point network. Its two inputs describe the same points, so their first axes share a symbol.

    enginesmith prepare examples/point_model.py --onnx-out m.onnx --npz-out m.npz --reference-out ref.npz \
        --dynamic-dim points:0=1..4000..20000@N --dynamic-dim features:0=1..20000@N
"""

import torch
from torch import nn

DYNAMIC_DIMS = ["points:0=1..4000..20000@N", "features:0=1..20000@N"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.local = nn.Sequential(nn.Linear(7, 32), nn.ReLU(), nn.Linear(32, 64), nn.ReLU())
        self.head = nn.Linear(128, 5)

    def forward(self, points, features):
        local = self.local(torch.cat([points - points.mean(0), features], 1))
        scene = local.amax(0)
        return {"labels": self.head(torch.cat([local, scene.expand_as(local)], 1)), "scene": scene}


def frame(count):
    return torch.randn(count, 3), torch.rand(count, 4)


def get_fwd_args():
    """Several frames; the first is the example."""
    return [frame(1000), frame(6000)]
