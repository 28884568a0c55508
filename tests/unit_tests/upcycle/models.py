"""Tiny dense checkpoints, and the command run in this process."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from moekit.cli import app

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def save_dense(folder, model_type="llama", shard_size=None, dtype=torch.float32, **fields):
    """config.json holds just the sizes and `fields`, so the rest are the dense family's defaults."""
    folder.mkdir()
    text = json.dumps({"model_type": model_type} | SIZES | fields)
    (folder / "config.json").write_text(text)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)
    for name, parameter in model.named_parameters():  # biases too; small embeddings, for which the norm's eps counts
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.003 if "embed" in name else 0.2)
    model.save_pretrained(folder, max_shard_size=shard_size or "1GB")
    (folder / "config.json").write_text(text)
    return folder


def upcycle(*arguments):
    app(["upcycle", *map(str, arguments)], standalone_mode=False)


def load(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def logits(model):
    with torch.no_grad():
        return model(torch.arange(48).view(2, 24) * 7 % 64).logits


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
