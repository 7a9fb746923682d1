"""A small image classifier whose batch, height and width are all free.

    enginesmith prepare examples/image_model.py --onnx-out m.onnx --npz-out m.npz --reference-out ref.npz \
        --dynamic-dim 0:0=1..8@B --dynamic-dim 0:2=16..256@H --dynamic-dim 0:3=16..256@W
"""

import torch
from torch import nn

DYNAMIC_DIMS = ["0:0=1..8@B", "0:2=16..256@H", "0:3=16..256@W"]


def block(channels_in, channels_out):
    conv = nn.Conv2d(channels_in, channels_out, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels_out), nn.ReLU())


class Model(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.features = nn.Sequential(block(3, 16), block(16, 32), block(32, 64))
        self.head = nn.Linear(64, classes)

    def forward(self, image):
        return {"logits": self.head(self.features(image).mean((2, 3)))}


def get_init_args():
    return (10,)


def get_fwd_args():
    return (torch.randn(2, 3, 64, 96),)
