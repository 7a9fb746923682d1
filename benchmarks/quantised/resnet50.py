"""ResNet-50, calibrated on 4 of the photographs that scikit-image ships and scored on 8 others."""

import importlib.util
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from examples.resnet50 import get_model  # noqa: F401

DYNAMIC_DIMS = ["0:0=1..8@batch"]
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def frame(names):
    folder = Path(importlib.util.find_spec("skimage").origin).with_name("data")
    images = np.stack([Image.open(folder / name).convert("RGB").resize((224, 224)) for name in names.split()])
    return (torch.tensor((images / 255 - MEAN) / DEVIATION, dtype=torch.float32).permute(0, 3, 1, 2).contiguous(),)


def get_fwd_args():
    return frame("chelsea.png coffee.png astronaut.png rocket.jpg")


def get_eval_args():
    return [
        frame("motorcycle_left.png hubble_deep_field.jpg camera.png ihc.png"),
        frame("retina.jpg coins.png brick.png clock_motion.png"),
    ]
