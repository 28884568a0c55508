"""Sample from a Granite MoE, and train on the sample with the very experts that produced it, as in RL.

    pip install '.[hf]' 'transformers>=5.27'
    python examples/replay_granite.py

It downloads 2.7 GB, and needs 8 GB of memory. Only the routers train, which keeps it small enough for a CPU.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--tokens", type=int, default=8, help="to sample")
parser.add_argument("--steps", type=int, default=2)
args = parser.parse_args()

moekit.hf.register()
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, experts_implementation="moekit", dtype=torch.float32)
model.to(device)

# The rollout. A recording covers one forward pass, so the passes' recordings are joined.
text = tokenizer("Question: Why is the sky blue?\nAnswer:", return_tensors="pt").input_ids.to(device)
prompt_length = text.shape[1]
passes = []
cache = None
for _ in range(args.tokens):
    with torch.no_grad(), moekit.record_routing(model) as recording:
        output = model(text if cache is None else text[:, -1:], cache=cache, use_cache=True)
    passes.append(recording)
    cache = output.cache
    text = torch.cat([text, output.logits[:, -1].softmax(-1).multinomial(1)], dim=1)
routes = {name: torch.cat([each[name] for each in passes]).to(torch.uint8) for name in passes[0]}
print(tokenizer.decode(text[0]))
rollout = moekit.collect_stats(model)
print(f"{len(rollout)} layers; the busiest expert has {max(each.max_expert_load for each in rollout):.1f}x the mean")


def sample_loss() -> torch.Tensor:
    logits = model(text[:, :-1], use_cache=False).logits[0, prompt_length - 1 :]
    return torch.nn.functional.cross_entropy(logits, text[0, prompt_length:])


def share_of_other_experts(recording: dict[str, torch.Tensor]) -> float:
    is_new = [(recording[name][:, :, None] != ids[:, None]).all(-1) for name, ids in routes.items()]
    return torch.cat(is_new).float().mean().item()


for name, parameter in model.named_parameters():
    parameter.requires_grad_(".router." in name)
optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=1e-4)
model.activation_checkpointing_enable()
model.train()
for step in range(args.steps):
    with moekit.replay_routing(model, routes):
        loss = sample_loss()
    loss.backward()  # the recompute takes the same routes, outside the context too
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")

with torch.no_grad():
    with moekit.record_routing(model) as free:
        sample_loss()
    with moekit.replay_routing(model, routes), moekit.record_routing(model) as replayed:
        sample_loss()
print(f"routes that differ from the rollout's: {share_of_other_experts(free):.1%} free", end=", ")
print(f"{share_of_other_experts(replayed):.1%} replayed")
