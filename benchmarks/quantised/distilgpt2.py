"""distilgpt2, calibrated on 4 sentences and scored on 16 others."""

from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
DYNAMIC_DIMS = ["0:1=1..32@length"]
SENTENCES = Path(__file__).with_name("sentences.txt").read_text().splitlines()


def get_model():
    return AutoModelForCausalLM.from_pretrained(NAME, use_cache=False)


def frames(sentences):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    return [(tokenizer(each, return_tensors="pt").input_ids,) for each in sentences]


def get_fwd_args():
    return frames(SENTENCES[:4])


def get_eval_args():
    return frames(SENTENCES[16:])
