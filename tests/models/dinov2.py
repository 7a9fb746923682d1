import torch
from transformers import AutoModel

DYNAMIC_DIMS = ["0:0=1..2@batch", "0:2=112..336@H", "0:3=112..336@W"]


def get_model():
    return AutoModel.from_pretrained("facebook/dinov2-small")


def get_fwd_args():
    return (torch.randn(1, 3, 224, 224),)
