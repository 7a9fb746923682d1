"""Greedy decoding with a bundle of examples/decoder.py: python examples/generate.py BUNDLE PROMPT..."""

import sys

import numpy as np

import enginesmith


def generate(engine, ids, mask, count):
    """The next `count` tokens of each row. The cache stays inside `state`, on the GPU where there is one."""
    state, tokens = engine.start(), []
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    for _ in range(count):
        logits = state.run(input_ids=ids, attention_mask=mask, position_ids=positions)["logits"]
        ids, positions = logits[:, -1:].argmax(-1), positions[:, -1:] + 1
        mask = np.concatenate([mask, np.ones_like(ids)], 1)
        tokens.append(ids)
    return np.concatenate(tokens, 1)


def main(bundle, *prompts):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", padding_side="left", pad_token="<|endoftext|>")
    batch = tokenizer(list(prompts), padding=True, return_tensors="np")
    with enginesmith.Engine(bundle) as engine:
        tokens = generate(engine, batch.input_ids, batch.attention_mask, 32)
    for prompt, row in zip(prompts, tokens, strict=True):
        print(prompt + tokenizer.decode(row))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
