"""ViT-S/16 with random weights, as a model file. Memory does not depend on what the weights are."""

import torch
from transformers import ViTConfig, ViTForImageClassification

DYNAMIC_DIMS = ["0:0=1..16@batch"]


def get_model():
    torch.manual_seed(0)
    config = ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536, num_labels=1000)
    return ViTForImageClassification(config)


def get_fwd_args():
    return (torch.randn(2, 3, 224, 224),)
