"""The checkpoint's backbone is laid out for timm. This loads it into transformers' own ResNet, which needs no timm."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

DYNAMIC_DIMS = ["0:0=1..2@batch", "0:2=128..480@H", "0:3=128..640@W"]
PARTS = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}


def renamed(key):
    key = re.sub(r"model\.(conv|bn)1\.", lambda m: f"model.embedder.embedder.{PARTS[m[1]]}.", key)
    key = re.sub(r"\.layer(\d)\.", lambda m: f".encoder.stages.{int(m[1]) - 1}.layers.", key)
    key = re.sub(r"\.(conv|bn)(\d)\.", lambda m: f".layer.{int(m[2]) - 1}.{PARTS[m[1]]}.", key)
    return re.sub(r"\.downsample\.(\d)\.", lambda m: f".shortcut.{PARTS[m[1]]}.", key)


def get_model():
    weights = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    model, loading = DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict={renamed(key): each for key, each in weights.items()}, output_loading_info=True
    )
    assert not loading["missing_keys"], loading["missing_keys"]
    return model


def get_fwd_args():
    photograph = Path(importlib.util.find_spec("skimage").origin).with_name("data") / "coffee.png"
    pixels = np.asarray(Image.open(photograph).convert("RGB").resize((320, 240))) / 255
    pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return (torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None].contiguous(),)
