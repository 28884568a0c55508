"""A whole Qwen3-MoE training step with moekit's experts, against the same model with transformers' default ones.

It exits with an error unless the step takes less time, the MoE layers hold at least 4 times less memory for
backward, and a layer's output and gradients agree.
"""

import argparse
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import moekit.hf
from moekit.cli.bench import meters
from moekit.cli.machine import choose_device, this_machine
from moekit.kernels.comparison import ROUNDING, compare

LEAST_SAVING = 4
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SHAPE = {
    "hidden_size": 1024,
    "moe_intermediate_size": 256,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 8192,
    "norm_topk_prob": True,
}


def forward_backward(model, text):
    model.zero_grad()
    output = model(text, labels=text, use_cache=False)
    output.loss.backward()
    return output.logits.detach()


def step_seconds(model, optimizer, text):
    wait = torch.cuda.synchronize if text.is_cuda else torch.cpu.synchronize
    wait()
    start = time.perf_counter()
    forward_backward(model, text)
    optimizer.step()
    wait()
    return time.perf_counter() - start


def held_mib(model, text):
    """What the MoE layers, with their routers, keep for backward on the inputs that they get in the model."""
    inputs = {}
    layers = [layer.mlp for layer in model.model.layers]
    hooks = [layer.register_forward_pre_hook(lambda layer, args: inputs.update({layer: args[0]})) for layer in layers]
    with torch.no_grad():
        model(text, use_cache=False)
    for hook in hooks:
        hook.remove()
    return sum(meters.held_bytes(layer, x.requires_grad_(), layer.parameters()) for layer, x in inputs.items()) / 2**20


def check_agreement(model, text, implementations):
    """On the first MoE layer, since in later ones rounding can change a token's experts."""
    layer = model.model.layers[0].mlp
    results = []
    x = torch.randn(*text.shape, SHAPE["hidden_size"]).to(text.device, model.dtype).requires_grad_()
    for implementation in implementations:
        model.set_experts_implementation(implementation)
        y = layer(x)
        results.append([y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], x.detach())])
    compare("the output and gradients", results[1], results[0], ROUNDING[model.dtype])


def main(options):
    moekit.hf.register()
    torch.manual_seed(0)
    device = choose_device("auto", 1)
    config = Qwen3MoeConfig(num_hidden_layers=options.layers, **SHAPE)
    model = AutoModelForCausalLM.from_config(config, dtype=DTYPES[options.dtype]).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    held = {}
    seconds = {model.config._experts_implementation: [], "moekit": []}

    def new_text():
        return torch.randint(config.vocab_size, (options.sequences, options.length), device=device)

    text = new_text()
    check_agreement(model, text, seconds)
    for implementation in seconds:
        model.set_experts_implementation(implementation)
        held[implementation] = held_mib(model, text)
    for _ in range(1 + options.steps):  # in turns, so that both meet the same machine. The first warms up
        text = new_text()
        for implementation, times in seconds.items():
            model.set_experts_implementation(implementation)
            times.append(step_seconds(model, optimizer, text))

    medians = {implementation: statistics.median(times[1:]) for implementation, times in seconds.items()}
    speedup, saving = (theirs / ours for theirs, ours in (medians.values(), held.values()))
    print(this_machine(device).describe(), end="\n\n")
    print("| experts_implementation | Step, s | Held by the MoE layers, MiB |\n|---|---|---|")
    for implementation in seconds:
        print(f"| {implementation} | {medians[implementation]:.3f} | {held[implementation]:,.1f} |")
    print(f"| Ratio | {speedup:.2f} | {saving:.2f} |")
    if speedup <= 1 or saving < LEAST_SAVING:
        sys.exit(f"error: the ratio of times must be above 1, and that of memory at least {LEAST_SAVING}.")


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=count, default=2)
    parser.add_argument("--sequences", type=count, default=4)
    parser.add_argument("--length", type=count, default=512, help="tokens in a sequence")
    parser.add_argument("--steps", type=count, default=5, help="timed steps of each")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    main(parser.parse_args())
