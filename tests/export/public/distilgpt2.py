from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
DYNAMIC_DIMS = ["0:0=1..4@batch", "0:1=1..128@length"]


def get_model():
    return AutoModelForCausalLM.from_pretrained(NAME)


def get_fwd_args():
    return (AutoTokenizer.from_pretrained(NAME)("The engine takes any length", return_tensors="pt").input_ids,)
