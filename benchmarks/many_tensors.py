"""Time every checkpoint command on a model with as many tensors as DeepSeek-V3, each of a few bytes.

The model has DeepSeek-V3's 61 layers, its MTP layer and its FP8 scales. With a quarter of its experts and then with all
256, the time for each tensor shows whether a command is linear. `make bench-tensors` runs it.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from moekit.checkpoint.formats.hf_config import read_config
from moekit.checkpoint.formats.hf_tensors import table

MAX_SECONDS = 120  # for any one command
MAX_GROWTH = 1.5  # of the CPU time for each tensor, from the small model to the large. Quadratic time would give 4
EXPERTS = (64, 256)

CONFIG = {
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "vocab_size": 32,
    "num_attention_heads": 2,
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank"), 4),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 4),
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def commands(experts: int) -> list[str]:
    """The second has DeepSeek's own 16 stages, and 4 experts on each rank."""
    return [
        "convert hf dist --to torch_dist",
        f"convert dist files --to torch --stage-layers {'4,' * 15}1 --ep {experts // 4}",
        "reshard files wider --tp 2 --pp 1 --ep 8",
        "convert wider back --to hf",
        "verify hf back",
        "inspect dist",
    ]


def save_model(folder: Path, experts: int, layers: int = 61) -> int:
    """In one file, which is the worst case for a reader. Returns the number of tensors."""
    config = read_config(CONFIG | {"n_routed_experts": experts, "num_hidden_layers": layers}, "the benchmark's config")
    tensors = {}
    for source in table(config.args, config.family.experts).values():
        for key, shape in source.shapes.items():
            is_quantised = "_proj" in key and "eh_proj" not in key
            tensors[key] = torch.randn(shape).to(torch.float8_e4m3fn if is_quantised else torch.bfloat16)
            if is_quantised:
                tensors[f"{key}_scale_inv"] = torch.rand(1, 1)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config.fields))
    return len(tensors)


def timed(command: str, folder: Path) -> tuple[float, float]:
    """The whole process's wall and CPU seconds."""

    def cpu() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    start = time.perf_counter()
    cpu_start = cpu()
    words = [sys.executable, "-m", "moekit", "checkpoint", *command.split()]
    result = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command} failed:\n{result.stdout}{result.stderr}")
    return time.perf_counter() - start, cpu() - cpu_start


def measure(experts: int) -> tuple[int, list[tuple[float, float]]]:
    with tempfile.TemporaryDirectory() as scratch:
        count = save_model(Path(scratch, "hf"), experts)
        return count, [timed(command, Path(scratch)) for command in commands(experts)]


def main() -> None:
    (few, small), (many, large) = map(measure, EXPERTS)
    print(f"| Command | CPU, {few:,} tensors | CPU, {many:,} tensors | Wall | Growth for each tensor |")
    print("|---|---|---|---|---|")
    misses = []
    for command, (_, before), (wall, cpu) in zip(commands(EXPERTS[-1]), small, large, strict=True):
        growth = (cpu / many) / (before / few)
        print(f"| `{command}` | {before:.0f} s | {cpu:.0f} s | {wall:.0f} s | {growth:.2f} |")
        if wall > MAX_SECONDS or growth > MAX_GROWTH:
            misses.append(command)
    if misses:
        sys.exit(f"Over {MAX_SECONDS} s, or not linear: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
