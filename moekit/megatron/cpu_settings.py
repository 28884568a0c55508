"""What becomes of a GPU recipe's settings on a CPU.

The names are those of `TransformerConfig`'s fields and of the training loop's arguments, which mostly agree.
"""

from typing import Any

# These choose a kernel or a way to communicate, and change the numbers only by rounding: {name: (on a GPU, on a CPU)}.
REPLACED: dict[str, tuple[object, object]] = {
    "transformer_impl": ("transformer_engine", "local"),
    "cross_entropy_fusion_impl": ("te", "native"),
    "moe_token_dispatcher_type": ("flex", "alltoall"),
    "no_persist_layer_norm": (False, True),
    **dict.fromkeys(
        (
            "apply_rope_fusion",
            "delay_wgrad_compute",
            "fused_residual_rmsnorm",
            "fused_single_qkv_rope",
            "gradient_accumulation_fusion",
            "masked_softmax_fusion",
            "memory_efficient_layer_norm",
            "moe_enable_deepep",
            "moe_grouped_gemm",
            "moe_permute_fusion",
            "moe_router_aux_loss_fusion",
            "moe_router_fusion",
            "nccl_ub",
            "persist_layer_norm",
            "te_rng_tracker",
            "tp_comm_overlap",
            "use_grouped_gemm_for_dense_mlp",
            "use_grouped_gemm_for_shared_expert",
            "use_te_rng_tracker",
            "use_transformer_engine_op_fuser",
        ),
        (True, False),
    ),
}

# Refused unless they have one of these values. Without the first group the maths would be another.
# The second group is refused by moekit's layer on GPUs too, which a rehearsal must not hide.
REFUSED: dict[str, tuple[object, ...]] = {
    "fp8": (None,),
    "fp4": (None,),
    "context_parallel_size": (1,),
    "layernorm_zero_centered_gamma": (False,),
    "qk_clip": (False,),
    "use_kitchen": (False,),
    "use_precision_aware_optimizer": (False,),
    "use_te_activation_func": (False,),
    "cuda_graph_impl": ("none",),
    "enable_cuda_graph": (False,),
    "external_cuda_graph": (False,),
    "fine_grained_activation_offloading": (False,),
    "transformer_impl": ("transformer_engine", "local"),
}


def fit_to_cpu(settings: Any) -> dict[str, object]:
    """Change a config or parsed arguments in place, and return the new values."""
    values = vars(settings)
    refused = [f"{name}={values[name]!r}" for name, fits in REFUSED.items() if values.get(name, fits[0]) not in fits]
    if refused:
        raise ValueError(
            f"There is no GPU, and Megatron cannot run {', '.join(refused)} on a CPU. "
            "Leave that out to rehearse the rest of the recipe."
        )
    changes = {name: on_cpu for name, (on_gpu, on_cpu) in REPLACED.items() if values.get(name) == on_gpu}
    values.update(changes)
    return changes
