"""Every difference between megatron-core 0.16.1 and 0.21 that moekit has to know about."""

import inspect
from functools import partial
from typing import Any

from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
from megatron.core.transformer.moe import experts, moe_utils
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor
from torch.distributed import ProcessGroup

try:
    from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
except ImportError:  # 0.16.1 keeps its log in a dictionary
    get_moe_metrics_tracker = None

# Without Transformer Engine, 0.16.1's own router tests this name for None and never defines it.
UNDEFINED_NAMES = [(moe_utils, name) for name in ("te_general_gemm",) if not hasattr(moe_utils, name)]


def open_slot(slot: object) -> tuple[object, Any]:
    """The class in a spec's slot, and its submodules. 0.21 fills MoE slots with partials, 0.16.1 with specs."""
    if isinstance(slot, partial):
        return slot.func, slot.keywords.get("submodules")
    if isinstance(slot, ModuleSpec):
        return slot.module, slot.submodules
    return slot, None


def is_legacy_grouped_mlp(module: object) -> bool:
    """0.16.1's experts on the `grouped_gemm` package, which hold all experts in two flat parameters."""
    return module is getattr(experts, "GroupedMLP", NotImplemented)


def log_loss(name: str, value: Tensor, layer_number: int | None, num_layers: int) -> None:
    """Add to the per-layer sums that Megatron's training loop reports."""
    record = get_moe_metrics_tracker().record if get_moe_metrics_tracker else moe_utils.save_to_aux_losses_tracker
    record(name, value, layer_number, num_layers)


def pop_logged_losses() -> dict[str, Tensor]:
    """This rank's per-layer sums since the last call, by name."""
    if get_moe_metrics_tracker:
        sums = {name: entry.values for name, entry in get_moe_metrics_tracker().metrics.items()}
    else:
        sums = {name: entry["values"] for name, entry in moe_utils.get_moe_layer_wise_logging_tracker().items()}
    copies = {name: values.clone() for name, values in sums.items()}
    for values in sums.values():
        values.zero_()
    return copies


def split_gate_and_up(
    shard: Any, offsets: tuple, singleton: bool, tp_group: ProcessGroup, dp_group: ProcessGroup
) -> Any:
    """Store a gated weight's two halves as separate shards. Only 0.21 wants the groups."""
    wants_groups = "tp_group" in inspect.signature(apply_swiglu_sharded_factory).parameters
    groups = {"tp_group": tp_group, "dp_group": dp_group} if wants_groups else {}
    return apply_swiglu_sharded_factory(shard, offsets, singleton, **groups)
