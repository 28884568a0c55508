"""A GPU job's checkpoint in a rehearsal, whose modules are Megatron's own and not Transformer Engine's."""

from typing import Any

import torch
from torch import nn

from moekit.checkpoint.names import name_of

_ORDER_PARAMETERS = ("transformer_impl", "moe_grouped_gemm")


def respell(stored: dict[str, Any], model: nn.Module) -> None:
    """Give a state dict of the `torch` format the model's own names, in place."""
    spellings = {name_of(key): key for key in model.state_dict()}
    for key in list(stored):
        stored[spellings.get(name_of(key), key)] = stored.pop(key)


def replace_gpu_generators(state: dict[str, Any]) -> None:
    """The CPU's generator stands for the GPU's, and cannot take its state."""

    def for_cpu(saved: torch.Tensor) -> torch.Tensor:
        if saved.shape == torch.get_rng_state().shape:
            return saved
        return torch.Generator().manual_seed(hash(tuple(saved.tolist())) % 2**63).get_state()

    by_rank = state.get("rng_state")
    for own in by_rank if isinstance(by_rank, list) else ():
        own["cuda_rng_state"] = for_cpu(own["cuda_rng_state"])
        own["rng_tracker_states"] = {name: for_cpu(each) for name, each in own["rng_tracker_states"].items()}


def would_scramble_optimizer(saved: Any, args: Any) -> bool:
    """Whether the checkpoint's optimizer state goes by an order of parameters that this model does not have."""
    settings = vars(saved)
    in_buckets = settings.get("use_distributed_optimizer") and not settings.get("dist_ckpt_optim_fully_reshardable")
    goes_by_order = in_buckets or settings.get("ckpt_format") == "torch"
    return bool(goes_by_order) and any(
        name in settings and settings[name] != vars(args)[name] for name in _ORDER_PARAMETERS
    )
