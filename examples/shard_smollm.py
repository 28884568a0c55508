"""Train an upcycled SmolLM2 across devices. It runs on GPUs if each rank can have one, and otherwise on CPUs.

    pip install '.[hf]'
    moekit upcycle HuggingFaceTB/SmolLM2-135M-Instruct runs/smollm-mixtral --experts 4 --top-k 2
    torchrun --nproc-per-node 2 examples/shard_smollm.py runs/smollm-mixtral --ep 2
    torchrun --nproc-per-node 2 examples/shard_smollm.py runs/smollm-mixtral --pp 2

The second run continues the first, in another layout. SmolLM2 has 3 key-value heads, so --tp is 1 or 3.
The runs write 6 GB, and on two cores take a few minutes each.
"""

import argparse
import inspect
import os
import statistics
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import moekit

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="a folder that `moekit upcycle` wrote")
parser.add_argument("--out", type=Path, default="runs/smollm-sharded")
parser.add_argument("--steps", type=int, default=5)
for name in ("pp", "dp", "ep", "tp"):
    parser.add_argument(f"--{name}", type=int, default=1)
flags = parser.parse_args()

device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (flags.pp, flags.dp, flags.ep, flags.tp), mesh_dim_names=("pp", "dp", "ep", "tp"))

config = AutoConfig.from_pretrained(flags.model, output_router_logits=True)  # which turns the balance loss on
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
sharded = moekit.sharding.shard(model, mesh, sequence_parallel=True)
optimizer = torch.optim.AdamW(sharded.parameters(), lr=5e-5, fused=True)
if (flags.out / "checkpoint").exists():
    done = sharded.load(flags.out / "checkpoint", optimizer)["steps"]
else:
    done = 0
    sharded.load_pretrained(flags.model)

# One small batch, of Python's own documentation strings, so that a few steps show the loss fall.
tokenizer = AutoTokenizer.from_pretrained(flags.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
texts = [inspect.getdoc(getattr(statistics, name)) for name in statistics.__all__ if name.islower()][:8]
batch = dict(tokenizer(texts, padding=True, truncation=True, max_length=48, return_tensors="pt"))
batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

for step in range(done, done + flags.steps):
    loss = sharded.forward_backward(batch, num_microbatches=2)
    norm = sharded.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step + 1}: loss {loss:.4f}, gradient norm {norm:.3f}", flush=True)

sharded.save(flags.out / "checkpoint", optimizer, extra={"steps": done + flags.steps})
sharded.save_pretrained(flags.out / "model")
if dist.get_rank() == 0:
    tokenizer.save_pretrained(flags.out / "model")
dist.destroy_process_group()
