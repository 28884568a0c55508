"""What becomes of a GPU recipe's settings on a CPU.

The names are those of `TransformerConfig`'s fields and of the training loop's arguments, which mostly agree.
"""

from typing import Any

# These choose a kernel, or a way to send or save, and leave the maths alone: {name: (on a GPU, on a CPU)}.
REPLACED: dict[str, tuple[object, object]] = {
    "cross_entropy_fusion_impl": ("te", "native"),
    "moe_token_dispatcher_type": ("flex", "alltoall"),
    "no_persist_layer_norm": (False, True),
    **dict.fromkeys(
        (
            "apply_rope_fusion",
            "async_save",
            "delay_wgrad_compute",
            "fine_grained_activation_offloading",
            "fused_residual_rmsnorm",
            "fused_single_qkv_rope",
            "gradient_accumulation_fusion",
            "masked_softmax_fusion",
            "memory_efficient_layer_norm",
            "moe_enable_deepep",
            "moe_permute_fusion",
            "moe_router_aux_loss_fusion",
            "moe_router_fusion",
            "moe_single_grouped_bias",
            "moe_single_grouped_weight",
            "moe_use_grouped_tensor",
            "nccl_ub",
            "overlap_dispatch_backward_with_experts_wgrad",
            "persist_layer_norm",
            "te_rng_tracker",
            "tp_comm_overlap",
            "use_grouped_gemm_for_dense_mlp",
            "use_grouped_gemm_for_shared_expert",
            "use_persistent_ckpt_worker",
            "use_precision_aware_optimizer",  # with fp32 state, the only kind that is not refused below
            "use_te_rng_tracker",
            "use_transformer_engine_op_fuser",
        ),
        (True, False),
    ),
}

# CUDA graphs, and the buffers of fixed size that they need, leave the maths alone too: {name: its value when off}.
SWITCHED_OFF: dict[str, object] = {
    "cuda_graph_impl": "none",
    "moe_expert_rank_capacity_factor": None,
    **dict.fromkeys(("enable_cuda_graph", "external_cuda_graph", "moe_paged_stash", "optimizer_cuda_graph"), False),
}

# Refused unless they are unset or have one of these values.
REFUSED: dict[str, tuple[object, ...]] = {
    # Without these it would be another model, optimizer or layout.
    **dict.fromkeys(("fp4", "fp8"), (False,)),
    **dict.fromkeys(("layernorm_zero_centered_gamma", "qk_clip", "use_kitchen", "use_te_activation_func"), (False,)),
    **dict.fromkeys(("exp_avg_dtype", "exp_avg_sq_dtype", "main_grads_dtype", "main_params_dtype"), ("fp32",)),
    "context_parallel_size": (1,),
    "transformer_impl": ("transformer_engine", "local"),
    # The other kind is loose files, which a rehearsal could not tell from a GPU job's.
    "non_persistent_ckpt_type": ("global",),
}


def fit_to_cpu(settings: Any) -> dict[str, object]:
    """Change a config or parsed arguments in place, and return the new values."""
    values = vars(settings)
    refused = [f"{name}={values[name]!r}" for name, fits in REFUSED.items() if values.get(name) not in (None, *fits)]
    if refused:
        raise ValueError(
            f"There is no GPU, and Megatron cannot run {', '.join(refused)} on a CPU. "
            "Leave that out to rehearse the rest of the recipe."
        )
    changes = {name: on_cpu for name, (on_gpu, on_cpu) in REPLACED.items() if values.get(name) == on_gpu}
    changes |= {name: off for name, off in SWITCHED_OFF.items() if values.get(name) not in (None, off)}
    values.update(changes)
    return changes
