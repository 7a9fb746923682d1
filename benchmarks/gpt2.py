"""GPT-2 with the logits of every token, for the rows on memory. It downloads the weights on first use."""

import torch
from transformers import AutoModelForCausalLM

DYNAMIC_DIMS = ["0:0=1..2@batch", "0:1=1..128@length"]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

    def forward(self, input_ids):
        return self.decoder(input_ids, use_cache=False).logits


def get_fwd_args():
    return (torch.randint(50257, (2, 16)),)
