"""The interface of Megatron's `TEGroupedLinear` in plain torch, so that stock's `TEGroupedMLP` runs without a GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe import experts, moe_layer
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from moekit.megatron.hook_detection import ORIGINAL_PACKAGES


class GroupedLinear(nn.Module):
    """One expert-parallel rank's linears, with no expert tensor parallelism."""

    __module__ = "megatron.core.extensions.transformer_engine"  # or moekit would refuse it as a custom linear

    def __init__(
        self, count: int, inputs: int, outputs: int, *, config: Any, init_method: Any, bias: bool, **options: Any
    ) -> None:
        super().__init__()
        self.config = config
        self.num_gemms = count
        self.groups = options["pg_collection"]
        self.skip_bias_add = options["skip_bias_add"]
        self.kinds = ("weight", "bias") if bias else ("weight",)
        for expert in range(count):
            weight = torch.zeros(outputs, inputs, dtype=config.params_dtype)
            if config.perform_initialization:
                init_method(weight)
            self.register_parameter(f"weight{expert}", nn.Parameter(weight))
            self.register_parameter(f"bias{expert}", nn.Parameter(weight.new_zeros(outputs)) if bias else None)

    def forward(self, rows: Tensor, counts: list[int]) -> tuple[Tensor, list[Tensor] | None]:
        biases = [getattr(self, f"bias{expert}") for expert in range(self.num_gemms)]
        outputs = [
            F.linear(own, getattr(self, f"weight{expert}"), None if self.skip_bias_add else biases[expert])
            for expert, own in enumerate(rows.split(counts))
        ]
        return torch.cat(outputs), biases if self.skip_bias_add and "bias" in self.kinds else None

    def get_extra_state(self) -> None:
        return None

    def set_extra_state(self, state: object) -> None:
        pass

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for expert in range(1, self.num_gemms):  # a distributed checkpoint has one for each
            state_dict.pop(f"{prefix}_extra_state{expert}", None)
        state_dict.setdefault(f"{prefix}_extra_state")
        super()._load_from_state_dict(state_dict, prefix, *args)

    def sharded_state_dict(self, prefix: str, sharded_offsets: tuple, metadata: dict) -> dict[str, Any]:
        state = {}
        for expert in range(self.num_gemms):
            number = self.groups.ep.rank() * self.num_gemms + expert
            stored = f"{number}.{prefix}"
            offsets = sharded_offsets
            if not metadata.get("singleton_local_shards"):
                stored = prefix
                offsets = (*offsets, (len(offsets), number, self.config.num_moe_experts))
            entries = {kind: getattr(self, f"{kind}{expert}") for kind in self.kinds} | {"_extra_state": None}
            groups = {"tp_group": self.groups.expt_tp, "dp_cp_group": self.groups.expt_dp}
            shards = make_sharded_tensors_for_checkpoint(entries, stored, {}, offsets, **groups)
            for kind in entries:
                suffix = "" if kind == "_extra_state" and not expert else expert
                state[f"{prefix}{kind}{suffix}"] = shards[stored + kind]
        return state


def grouped_experts() -> moe_layer.MoESubmodules:
    """What stock's Transformer Engine spec has with `moe_grouped_gemm`."""
    if __name__ not in ORIGINAL_PACKAGES:
        ORIGINAL_PACKAGES.append(__name__)
    linears = getattr(experts, "GroupedMLPSubmodules", None) or experts.MLPSubmodules
    submodules = linears(linear_fc1=GroupedLinear, linear_fc2=GroupedLinear)
    return moe_layer.MoESubmodules(experts=ModuleSpec(module=experts.TEGroupedMLP, submodules=submodules))
