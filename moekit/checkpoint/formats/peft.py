"""LoRA on the routed experts as a PEFT adapter, for a transformers model of one of the families.

As with the weights, the files have either a module for each expert's gate, up and down, or stacks of all experts.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moekit.checkpoint.files.safetensors import write_file
from moekit.checkpoint.formats.hf_config import Config
from moekit.checkpoint.settings.meaning import meaning
from moekit.families.family import ExpertNames
from moekit.io.messages import RunError
from moekit.io.staging import staged_folder


class LayerAdapters(NamedTuple):
    """Of all of a layer's experts. Gate and up share their A."""

    fc1_a: Tensor  # [E, r, H]
    fc1_b: Tensor  # [E, gate and up, F, r]
    fc2_a: Tensor  # [E, r, F]
    fc2_b: Tensor  # [E, H, r]


def write_adapter(
    folder: Path, layers: Mapping[int, LayerAdapters], alpha: float, base: Config, base_name: str, stack_experts: bool
) -> None:
    """`layers` are numbered from 0, and all have one rank."""
    rank = next(iter(layers.values())).fc1_a.shape[1]
    names = _checked_names(layers, rank, base, base_name)
    is_stacked = stack_experts or names.is_stacked
    tensors = {}
    for layer, adapters in layers.items():
        for module, a, b in (_stacked if is_stacked else _by_expert)(adapters, names):
            for kind, tensor in (("A", a), ("B", b)):
                own = tensor.clone(memory_format=torch.contiguous_format)  # safetensors takes no views
                tensors[f"base_model.model.model.layers.{layer}.{module}.lora_{kind}.weight"] = own
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": rank,
        "lora_alpha": alpha if alpha % 1 else int(alpha),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": [] if is_stacked else [f"experts.{each}" for each in names.projections],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"] if is_stacked else None,
    }
    with staged_folder(folder, sum(each.nbytes for each in tensors.values())) as draft:
        write_file(draft / "adapter_model.safetensors", tensors)
        (draft / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")


def _by_expert(adapters: LayerAdapters, names: ExpertNames) -> Iterator[tuple[str, Tensor, Tensor]]:
    for expert, (fc1_a, fc1_b, fc2_a, fc2_b) in enumerate(zip(*adapters, strict=True)):
        gate, up, down = names.of_expert(expert)
        yield gate, fc1_a, fc1_b[0]
        yield up, fc1_a, fc1_b[1]
        yield down, fc2_a, fc2_b


def _stacked(adapters: LayerAdapters, names: ExpertNames) -> Iterator[tuple[str, Tensor, Tensor]]:
    """A is [E·r, inputs] and B is [outputs, r·E]. PEFT wraps the experts once for each parameter, in their order."""
    fc1_b = (adapters.fc1_b.transpose(1, 2) if names.is_interleaved else adapters.fc1_b).flatten(1, 2)
    for wrapper, a, b in (("experts.base_layer", adapters.fc1_a, fc1_b), ("experts", adapters.fc2_a, adapters.fc2_b)):
        yield f"{names.module}.{wrapper}", a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def _checked_names(layers: Mapping[int, LayerAdapters], rank: int, base: Config, base_name: str) -> ExpertNames:
    if base.family.experts is None:
        raise RunError(f"{base_name} has no experts.")
    args = meaning(base.args)
    sparse = [layer for layer, has_experts in enumerate(args["moe_layer_freq"]) if has_experts]
    if sorted(layers) != sparse:
        raise RunError(f"The adapters are of layers {sorted(layers)}, but {base_name} has experts in {sparse}.")
    experts, hidden, width = (args[name] for name in ("num_experts", "hidden_size", "moe_ffn_hidden_size"))
    shapes = [experts, rank, hidden], [experts, 2, width, rank], [experts, rank, width], [experts, hidden, rank]
    for layer, adapters in layers.items():
        for name, tensor, shape in zip(LayerAdapters._fields, adapters, shapes, strict=True):
            if list(tensor.shape) != shape:
                raise RunError(f"{name} of layer {layer} is {list(tensor.shape)}, but {base_name} needs {shape}.")
    return base.family.experts
