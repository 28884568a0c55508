"""The parameter bytes that the fullest rank holds, as each dimension of the mesh is added.

Each layout runs on real ranks, over gloo on CPUs, and takes a training step before its parameters are measured.
It exits with an error unless every dimension lowers the figure.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import MixtralConfig, MixtralForCausalLM

import moekit.sharding

CONFIG = MixtralConfig(
    vocab_size=8192,
    hidden_size=256,
    intermediate_size=512,
    num_hidden_layers=4,
    num_attention_heads=8,
    num_key_value_heads=4,
    num_local_experts=8,
)
LAYOUTS = ["", "dp", "pp", "tp", "ep", "ep tp", "dp ep", "pp ep tp", "dp ep tp"]  # each dimension has size 2


def measure(rank, ranks, folder, results):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    text = torch.randint(CONFIG.vocab_size, (8, 16))
    for index, names in enumerate(map(str.split, LAYOUTS)):
        if 2 ** len(names) == ranks:
            mesh = init_device_mesh("cpu", (2,) * len(names) or (1,), mesh_dim_names=tuple(names or ["dp"]))
            sharded = moekit.sharding.shard(MixtralForCausalLM(CONFIG), mesh)
            sharded.forward_backward({"input_ids": text, "labels": text}, 2)
            # By storage, so that a view of a larger tensor would count as all of that.
            held = torch.tensor(sum(each.to_local().untyped_storage().nbytes() for each in sharded.model.parameters()))
            dist.all_reduce(held, dist.ReduceOp.MAX)
            results[index] = held
    dist.destroy_process_group()


def main():
    results = torch.zeros(len(LAYOUTS), dtype=torch.int64).share_memory_()
    for ranks in sorted({2 ** len(layout.split()) for layout in LAYOUTS}):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(measure, (ranks, folder, results), ranks, start_method="fork")
    held = {frozenset(layout.split()): int(size) for layout, size in zip(LAYOUTS, results, strict=True)}
    print("| Layout | Ranks | Fullest rank, MiB | Share of the model |\n|---|---|---|---|")
    for layout, size in zip(map(str.split, LAYOUTS), held.values(), strict=True):
        name = " × ".join(f"{each} 2" for each in layout) or "one process"
        print(f"| {name} | {2 ** len(layout)} | {size / 2**20:.1f} | {size / held[frozenset()]:.3f} |")
    if any(fewer < more and held[fewer] <= held[more] for fewer in held for more in held):
        sys.exit("error: a further dimension did not lower the bytes on the fullest rank.")


if __name__ == "__main__":
    main()
