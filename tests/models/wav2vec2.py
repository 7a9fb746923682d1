import torch
from transformers import Wav2Vec2ForCTC

DYNAMIC_DIMS = ["0:0=1..2@batch", "0:1=400..80000@samples"]


def get_model():
    return Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")


def get_fwd_args():
    return (torch.randn(1, 16000),)
