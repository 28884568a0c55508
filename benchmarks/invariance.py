"""`batch_invariant_mode` on a real model: each MoE layer, on a sequence's tokens all at once and one at a time.

    python benchmarks/invariance.py [MODEL]

All at once is a training pass, and one at a time a rollout. It fails if any bit differs with the mode on.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit.hf

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "A mixture of experts sends each token to a few of many small networks. The router that chooses them compares "
    "scores that are often close, so the last bit of one score can decide where a token goes."
)


def count_differing(name, dtype, invariant):
    """Of all pairs of an MoE layer and a token: those whose output has another bit, and their number."""
    moekit.hf.register(batch_invariant_mode=invariant)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, experts_implementation="moekit").to(device)
    seen = {}
    blocks = [module for module in model.modules() if hasattr(module, "experts")]
    hooks = [each.register_forward_hook(lambda block, args, y: seen.update({block: (args[0], y)})) for each in blocks]
    model.train()(AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids.to(device))
    for hook in hooks:
        hook.remove()
    model.eval()
    with torch.inference_mode():
        same = [
            torch.equal(block(token), expected)
            for block, (x, y) in seen.items()
            for token, expected in zip(x.split(1, 1), y.split(1, 1), strict=True)
        ]
    return same.count(False), len(same)


def main(name=MODEL):
    for dtype in (torch.bfloat16, torch.float32):
        for invariant in (False, True):
            differing, total = count_differing(name, dtype, invariant)
            print(f"{dtype}, batch_invariant_mode={invariant}: {differing} of {total} outputs differ", flush=True)
            if invariant and differing:
                sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
