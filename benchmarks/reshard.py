"""Time `moekit checkpoint reshard` against copying the same checkpoint, and measure its memory.

    python benchmarks/reshard.py [--gigabytes 4] [--folder DIR]

The targets: at most 3 times the copy's time, and at most one output shard plus 1 GB of private memory.
It needs twice the checkpoint's size on disk, and exits with 1 if a target is missed.
"""

import argparse
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from moekit import checkpoint

HIDDEN = 1024
WIDTH = 1024
EXPERTS = 8
VOCABULARY = 8192
HEADS = 16
CASES = ("--pp 1", "--tp 2 --pp 1 --ep 4")  # from PP 2 and EP 2
MAX_RATIO = 3.0
SPARE_BYTES = 1e9


def rank_state(stage: int, expert_rank: int, layers: int) -> dict:
    """A mixed-precision rank: bf16 weights, with fp32 masters and Adam moments."""
    shapes = {} if stage else {"embedding.word_embeddings.weight": (VOCABULARY, HIDDEN)}
    for layer in range(layers // 2):
        own = {"input_layernorm": (HIDDEN,), "self_attention.linear_proj": (HIDDEN, HIDDEN)}
        own |= {"self_attention.linear_qkv": (3 * HIDDEN, HIDDEN), "mlp.router": (EXPERTS, HIDDEN)}
        for expert in range(EXPERTS // 2):
            own[f"mlp.experts.local_experts.{expert}.linear_fc1"] = (2 * WIDTH, HIDDEN)
            own[f"mlp.experts.local_experts.{expert}.linear_fc2"] = (HIDDEN, WIDTH)
        shapes |= {f"decoder.layers.{layer}.{name}.weight": shape for name, shape in own.items()}
    shapes |= {"output_layer.weight": (VOCABULARY, HIDDEN)} if stage else {}
    tensors = {}
    for index, (key, shape) in enumerate(shapes.items()):  # both expert ranks draw the same dense tensors
        seed = (index * 2 + stage) * 2 + expert_rank * ("experts" in key)
        tensors[key] = [each.clone() for each in torch.rand(3, *shape, generator=torch.Generator().manual_seed(seed))]

    def optimizer(is_expert: bool) -> dict:
        own = [each for key, each in tensors.items() if ("experts" in key) == is_expert]
        state = {}
        groups = []
        masters = []
        for axes in (2,) if is_expert else (2, 1):
            members = [each for each in own if each[0].ndim == axes]
            numbers = list(range(len(state), len(state) + len(members)))
            state |= {n: {"exp_avg": x[1], "exp_avg_sq": x[2]} for n, x in zip(numbers, members, strict=True)}
            settings = {"wd_mult": axes - 1.0, "is_expert_parallel": is_expert, "default_config": True, "step": 1}
            groups.append(settings | {"params": numbers})
            masters.append([each[0] for each in members])
        return {"optimizer": {"state": state, "param_groups": groups}, "fp32_from_fp16_params": masters}

    sizes = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 2, "expert_model_parallel_size": 2}
    return {
        "args": argparse.Namespace(**sizes, num_attention_heads=HEADS, untie_embeddings_and_output_weights=True),
        "model": {key: each[0].bfloat16() for key, each in tensors.items()},
        "optimizer": [optimizer(False), optimizer(True)],
    }


def write_source(root: Path, gigabytes: float) -> None:
    layer_bytes = 14 * HIDDEN * (2 * 4 * HIDDEN + 3 * WIDTH * EXPERTS)
    layers = 2 * math.ceil((gigabytes * 1e9 - 14 * 4 * VOCABULARY * HIDDEN) / layer_bytes / 2)
    for stage in range(2):
        for expert_rank in range(2):
            (folder := root / "iter_0000001" / f"mp_rank_00_{stage:03d}_{expert_rank:03d}").mkdir(parents=True)
            torch.save(rank_state(stage, expert_rank, max(layers, 2)), folder / "model_optim_rng.pt")
    (root / "latest_checkpointed_iteration.txt").write_text("1")
    os.sync()


def measure(*command: object) -> tuple[float, int]:
    """Seconds, and the peak of anonymous memory. Pages of mapped files are the kernel's cache, and do not count."""
    start = time.perf_counter()
    peak = 0
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = max(peak, int(found[1]) * 1024)
        time.sleep(0.005)
    if process.returncode:
        sys.exit(f"{command} failed")
    return time.perf_counter() - start, peak


def sizes(root: Path) -> list[int]:
    return [path.stat().st_size for path in root.rglob("*.pt")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=4.0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        source = Path(name, "source")
        target = Path(name, "target")
        write_source(source, options.gigabytes)
        cached = []
        copies = []
        runs = {case: [] for case in CASES}
        outputs = {}
        for repeat in range(options.repeats):  # in turns, so that all meet the same disk
            cached.append(measure("cp", "-r", "--reflink=never", source, target)[0])
            copies.append(cached[-1] + measure("sync", *target.rglob("*.pt"))[0])  # as reshard does, before it renames
            shutil.rmtree(target)
            for case in CASES:
                command = (sys.executable, "-m", "moekit", "checkpoint", "reshard", source, target, *case.split())
                runs[case].append(measure(*command))
                outputs[case] = sizes(target)
                if repeat == 0 and not (comparison := checkpoint.verify(source, target)):
                    sys.exit(comparison.differences[0])
                shutil.rmtree(target)
        copy = statistics.median(copies)
        print(
            f"Copying {sum(sizes(source)) / 1e9:.2f} GB: {copy:.1f} s ({min(copies):.1f} to {max(copies):.1f}),",
            end=" ",
        )
        print(f"and {statistics.median(cached):.1f} s without waiting for the disk")
    missed = False
    for case, results in runs.items():
        times = [each[0] for each in results]
        peak = max(each[1] for each in results)
        ratio = statistics.median(times) / copy
        allowed = max(outputs[case]) + SPARE_BYTES
        missed |= ratio > MAX_RATIO or peak > allowed
        print(
            f"reshard {case}: {sum(outputs[case]) / 1e9:.2f} GB in {statistics.median(times):.1f} s ({min(times):.1f} "
            f"to {max(times):.1f}), {ratio:.2f} times the copy; {peak / 1e9:.2f} GB of memory, of {allowed / 1e9:.2f}"
        )
    sys.exit(missed)


if __name__ == "__main__":
    main()
