"""What changes for Megatron's own parts when a micro-batch calls the experts once for each of several chunks."""

from collections.abc import Callable

from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from moekit.config import DispatchOptions, check_values
from moekit.kernels import eager
from moekit.megatron import compat
from moekit.megatron.experts import MegatronExperts
from moekit.megatron.graphs import protocol
from moekit.moe.routed import LocalExperts, Microbatch, RoutedExperts
from moekit.token_dispatcher.base import Received


def check_config_for_chunks(config: TransformerConfig, options: DispatchOptions) -> None:
    if options.max_rows_per_pass and config.overlap_moe_expert_parallel_comm:
        raise ValueError("max_rows_per_pass needs moekit's dispatcher, and overlap_moe_expert_parallel_comm=False.")
    if options.max_rows_per_pass:  # its recompute would run outside Transformer Engine's autocast
        check_values(config, dict.fromkeys(("fp8", "fp4", "quant_recipe"), (None, False)), "max_rows_per_pass")
    if options.overlap_chunks > 1 and protocol.rank_capacity_factor(config) is not None:
        raise ValueError(
            "overlap_chunks does not work with moe_expert_rank_capacity_factor, whose one buffer for a micro-batch "
            "cannot be shared out among chunks before their routes are known. Unset one of them."
        )


def always_accumulate(experts: nn.Module) -> None:
    """Transformer Engine overwrites `main_grad` for a step's first call, and that chunk's backward comes last."""
    for module in experts.modules():
        if hasattr(module, "disable_parameter_transpose_cache"):
            vars(module)["disable_parameter_transpose_cache"] = True


def check_experts_for_chunks(config: TransformerConfig, options: DispatchOptions, experts: nn.Module) -> None:
    """At each call, since FSDP, hooks and wrappers come after the layer is built."""
    name = "max_rows_per_pass" if options.max_rows_per_pass else "overlap_chunks"
    if options.max_rows_per_pass and compat.is_fsdp_2_unit(experts):
        raise ValueError(
            "max_rows_per_pass does not work with version 2 of Megatron-FSDP, which needs the same calls "
            "of the experts on every rank and in every step. Unset it, or use version 1."
        )
    if compat.is_fsdp_2_unit(experts) and (not isinstance(experts, MegatronExperts) or experts.has_outside_code()):
        raise ValueError(
            f"{name} does not work with version 2 of Megatron-FSDP on Megatron's own experts, or with a hook or a "
            "wrapper on moekit's. Each chunk would call them, and it expects exactly one call. Use version 1."
        )
    if config.delay_wgrad_compute and (options.max_rows_per_pass or not isinstance(experts, MegatronExperts)):
        raise ValueError(
            f"{name} does not work with delay_wgrad_compute=True here: each chunk would leave its own gradients, "
            "and the schedule asks for them only once. Unset one of them."
        )
    runs_linears = not isinstance(experts, MegatronExperts) or experts.why_stock_linears() is not None
    may_overwrite = runs_linears and config.gradient_accumulation_fusion
    if may_overwrite and any(hasattr(each, "__fsdp_param__") for each in experts.parameters()):
        raise ValueError(
            f"{name} does not work with Megatron's own linears under Megatron-FSDP and gradient_accumulation_fusion, "
            "where each chunk would overwrite the last one's gradient. Set gradient_accumulation_fusion=False."
        )


def compute_in_one_call(routed: RoutedExperts, whole: Received, batch: Microbatch, experts: LocalExperts) -> Tensor:
    """`routed.compute` for version 2 of Megatron-FSDP, which expects one call of the experts' module."""

    def loop(forward: Callable[..., Tensor], rows: Tensor, ids: Tensor, weights: Tensor, *_: object) -> Tensor:
        return routed.compute(Received(rows, ids, weights, None), batch, eager.replaced(experts, compute=forward))

    return experts.module(*whole, loop=loop)
