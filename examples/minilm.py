"""The all-MiniLM-L6-v2 sentence encoder. It needs transformers, which downloads the weights on first use.

enginesmith prepare examples/minilm.py --out-dir build
"""

from torch import nn
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
DYNAMIC_DIMS = ["0:0=1..16@batch", "0:1=1..256@length", "1:0=1..16@batch", "1:1=1..256@length"]
SENTENCES = [
    "One engine takes every batch size and every length in its range, so nothing has to be padded to the maximum.",
    "A short sentence is padded to the longest in its batch.",
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask.unsqueeze(-1).to(tokens.dtype)
        mean = (tokens * weights).sum(1) / weights.sum(1).clamp(min=1)
        return {"embedding": functional.normalize(mean, dim=1)}


def get_fwd_args():
    batch = AutoTokenizer.from_pretrained(NAME)(SENTENCES, padding="max_length", max_length=32, return_tensors="pt")
    return batch["input_ids"], batch["attention_mask"]
