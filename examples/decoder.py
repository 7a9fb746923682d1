"""distilgpt2 as transformers ships it, with its cache as state. It downloads the weights on first use.

enginesmith prepare examples/decoder.py --out-dir build --profile S=1..16..256,P=0 --profile S=1,P=1..64..511
enginesmith compile --arch-spec cpu --onnx build/model.onnx --npz build/model.npz --output build/decoder.tgz
python examples/generate.py build/decoder.tgz "The lidar on the roof"
"""

from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

NAME = "distilbert/distilgpt2"
DYNAMIC_DIMS = [
    "*:0=1..4@B",
    "*_ids:1=1..256@S",
    "cache.*:2=0..511@P",
    "attention_mask:1=1..512@P+S",
]
PROMPTS = ["The old lighthouse keeper climbed the stairs, and from the top he", "Scientists have found that"]


def get_model():
    return AutoModelForCausalLM.from_pretrained(NAME)


def get_fwd_args():
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left", pad_token="<|endoftext|>")
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
    return {**batch, "position_ids": positions, "cache": DynamicCache(), "logits_to_keep": 1}
