"""A release's surface and a tiny sample of each of its formats. `python -m tests.released.samples` records them.

Run it on the commit that is released, once with each megatron-core: one cannot resume the optimizer of another.
"""

import contextlib
import json
import shutil
import tempfile
from importlib import metadata
from pathlib import Path

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh

import moekit
from tests.environment import ROOT
from tests.integration.commands import MOEKIT, succeed
from tests.ranks import close_all, device, run_on
from tests.released import surface

TOKENS = torch.tensor([[1, 5, 2, 7, 3], [6, 0, 4, 4, 2]])
RESUME = ("train", "--out=run", "--resume", "--steps=4", "--device=cpu")


def run_archive():
    return f"run-on-megatron-{metadata.version('megatron-core')[:4]}"


def converted_llama():
    """Two layers with different gates, and with experts that differ."""
    sizes = {"hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes))
    biased = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    moekit.moefy(model, num_experts=4, top_k=2, layers=[0], moe_router_topk_scaling_factor=1.5, **biased)
    moekit.moefy(model, num_experts=2, top_k=1, layers=[1], gate="switch")
    return _randomised(model)


def mixtral():
    sizes = {"hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 1, "num_local_experts": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    return _randomised(transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=8, **sizes, **heads)))


def _randomised(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.5)
    return model


def shard_mixtral(axis):
    """On two ranks: the sharded model and its optimizer."""
    mesh = init_device_mesh(device().type, (2,), mesh_dim_names=(axis,))
    sharded = moekit.sharding.shard(mixtral().to(device()), mesh)
    return sharded, torch.optim.AdamW(sharded.parameters(), lr=0.05, eps=1e-4)


def losses_of_two_steps(sharded, optimizer):
    losses = []
    for _ in range(2):
        losses.append(sharded.forward_backward({"input_ids": TOKENS, "labels": TOKENS}).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def _write_sharded():
    sharded, optimizer = shard_mixtral("ep")
    losses_of_two_steps(sharded, optimizer)
    sharded.save("sharded", optimizer, {"step": 2})
    return losses_of_two_steps(sharded, optimizer)


def _write_run():
    """A run of two steps, and the metrics that it has once it is resumed for two more."""
    Path("text.txt").write_text("The quick brown fox jumps over the lazy dog.\n" * 12)
    model = ["--layers=1", "--hidden-size=4", "--heads=1", "--experts=4", "--expert-size=4", "--lr=0.05"]
    steps = ["--steps=2", "--seq-length=8", "--batch-size=4", "--sample-tokens=0"]
    succeed(*MOEKIT, "train", "--data=text.txt", "--out=run", "--device=cpu", *model, *steps)
    Path("run/report.png").unlink()
    shutil.copytree("run", "stopped")
    succeed(*MOEKIT, *RESUME)
    Path("run/metrics.jsonl").rename("resumed.jsonl")
    shutil.rmtree("run")
    Path("stopped").rename("run")
    header = Path("run/run.json")
    header.write_text(header.read_text().replace(f"{Path.cwd()}/", ""))


def _write_samples():
    shape = ["-T", 8, "-H", 8, "-F", 8, "-E", 4, "-k", 2, "--ep", 2, "--device", "cpu", "--seconds", 0]
    succeed(*MOEKIT, "bench", *shape, "--only", "moekit-cpu,megatron-sequential,transformers,bmm", "--json=bench.json")

    model = converted_llama().eval()
    moekit.save_moefied(model, "converted")
    mixtral().save_pretrained("mixtral")
    moekit.checkpoint.convert("mixtral", "megatron", "torch", ep=2)
    moekit.checkpoint.reshard("megatron", "unfinished", tp=2, ep=1, only_ranks=[0])
    expected = {
        "converted logits": model(TOKENS).logits.tolist(),
        "sharded losses": run_on(2, _write_sharded)[0],
    }
    Path("expected.json").write_text(json.dumps(expected) + "\n")


def _archive(write, name):
    """`write` fills the working directory, so that the files hold only relative paths."""
    with tempfile.TemporaryDirectory() as draft, contextlib.chdir(draft):
        write()
        shutil.make_archive(str(name), "zip")


def record():
    folder = Path(__file__).resolve().with_name(moekit.__version__)
    if not folder.exists():
        folder.mkdir()
        pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
        promised = surface.documented(surface.describe(), "\n".join(page.read_text() for page in pages))
        (folder / "surface.json").write_text(surface.as_json(promised))
        _archive(_write_samples, folder / "samples")
    _archive(_write_run, folder / run_archive())


if __name__ == "__main__":
    from tests.released import samples  # so that the ranks find its functions by name

    try:
        samples.record()
    finally:
        close_all()
