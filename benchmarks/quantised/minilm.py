"""MiniLM, calibrated on 8 sentences and scored on 24 others."""

from pathlib import Path

from transformers import AutoTokenizer

from examples.minilm import NAME, Model  # noqa: F401

DYNAMIC_DIMS = ["*:0=1..8@batch", "*:1=1..128@length"]
SENTENCES = Path(__file__).with_name("sentences.txt").read_text().splitlines()


def frames(sentences):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    batches = (
        tokenizer(sentences[at : at + 4], padding=True, return_tensors="pt") for at in range(0, len(sentences), 4)
    )
    return [(each["input_ids"], each["attention_mask"]) for each in batches]


def get_fwd_args():
    return frames(SENTENCES[:8])


def get_eval_args():
    return frames(SENTENCES[8:])
