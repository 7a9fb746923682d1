"""ResNet-50 with a free batch. It needs transformers, which downloads the weights on first use.

enginesmith prepare examples/resnet50.py --out-dir build
"""

import torch
from torch.nn import functional
from transformers import ResNetForImageClassification

DYNAMIC_DIMS = ["0:0=1..16@batch"]


def get_model():
    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50")


def get_fwd_args():
    """Smooth noise stands in for photographs. Return real, normalised images to calibrate int8 for deployment."""
    return (functional.interpolate(torch.randn(2, 3, 14, 14), size=224, mode="bicubic"),)
