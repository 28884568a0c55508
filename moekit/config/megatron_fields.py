"""What moekit does with each field of Megatron's `TransformerConfig` that bears on an MoE layer.

A field is a field of `MoEConfig`, or in one of these tables. docs/megatron-options.md shows them to users.
"""

# Only Megatron's own experts or dispatcher have these. Unless a field has the value given here, that part is kept.
_FOR_BOTH: dict[str, object] = {
    "expert_gtp_weight_remat_size": 1,
    "gtp_weight_remat_size": 1,
    "moe_combine_bwd_dtype": "bf16",
    "moe_dispatch_fwd_dtype": "bf16",
    "moe_ncclep_zero_copy": False,
    "moe_paged_stash": False,
}
FOR_STOCK_EXPERTS = {"fp8": None, "fp4": None, "quant_recipe": None, "use_kitchen": False} | _FOR_BOTH
FOR_STOCK_DISPATCHER = {"moe_pad_experts_for_cuda_graph_inference": False, "moe_shortcut_connection": False} | _FOR_BOTH

# Honoured by `moekit.megatron`, with the values that plain `moekit.MoELayer` takes.
ONLY_UNDER_MEGATRON: dict[str, tuple[object, ...]] = {
    "tensor_model_parallel_size": (1,),
    "expert_tensor_parallel_size": (1, None),
    "context_parallel_size": (1,),
    "moe_token_dispatcher_type": ("alltoall", "allgather"),
    "cuda_graph_impl": ("none",),
    **dict.fromkeys(("moe_expert_rank_capacity_factor", "moe_router_force_biased"), (None,)),
    **dict.fromkeys(("delay_wgrad_compute", "moe_enable_deepep", "moe_enable_routing_replay"), (False,)),
    **{name: (value,) for name, value in (FOR_STOCK_EXPERTS | FOR_STOCK_DISPATCHER).items()},
    **dict.fromkeys(("fp8", "fp4"), (None, False)),  # Megatron's own tests pass False
}

_LEFT_TO_MEGATRON = (
    # Honoured by the parts of Megatron that stay in use: its specs, schedules, log, optimizer and shared expert.
    "expert_model_parallel_size",
    "moe_grad_scale_func",
    "moe_layer_freq",
    "moe_layer_recompute",
    "moe_per_layer_logging",
    "moe_router_skip_muon",
    "moe_shared_expert_glu_interleave_size",
    "moe_single_grouped_bias",
    "moe_single_grouped_weight",
    "overlap_moe_expert_parallel_comm",
    "use_grouped_gemm_for_shared_expert",
    # These tune Megatron's own router, dispatchers and experts, and do not change the maths. They act where those run.
    "moe_deepep_num_sms",
    "moe_flex_dispatcher_backend",
    "moe_flex_dispatcher_num_sms",
    "moe_hybridep_num_blocks_permute",
    "moe_hybridep_num_blocks_unpermute",
    "moe_hybridep_num_sms",
    "moe_hybridep_num_sms_preprocessing",
    "moe_hybridep_pad_uneven_dispatch_inputs",
    "moe_hybridep_routing_map_mode",
    "moe_ncclep_static_shape",
    "moe_ncclep_use_symm_mem",
    "moe_permute_fusion",
    "moe_permute_fusion_into_hybridep",
    "moe_router_aux_loss_fusion",
    "moe_router_fusion",
    "moe_router_padding_for_fp8",
    "moe_router_padding_for_quantization",
    "moe_use_grouped_tensor",
    "moe_use_legacy_grouped_gemm",
    # Settings of features that Megatron's own parts have, or that are refused. They have no effect alone.
    "gtp_expert_remat_nccl_ub",
    "expert_tensor_parallel_num_weight_shards",
    "inference_moe_disable_fused_quant_kernels",
    "inference_moe_nvfp4_recipe",
    "inference_moe_router_backend",
    "inference_moe_token_dispatcher_type",
    "moe_megakernel_backend_config",
    "moe_paged_stash_buffer_size_factor_cpu",
    "moe_paged_stash_buffer_size_factor_cuda",
    "moe_paged_stash_page_size",
    "moe_shortcut_disable_mtp",
    "moe_shortcut_parallel",
    "moe_shortcut_post_norm",
)

_UNEQUAL_GROUPS = "the router takes its losses over fixed groups of ranks, and with this each batch has its own"
_SAME_BITS = "it promises the bits of Megatron's own kernels, and moekit's add in another order"
_WHOLE_LAYER = "it takes the place of the router's output, the dispatcher and the experts, and leaves moekit no part"
_GONE = "Megatron has no such feature either"

# Refused unless they have one of these values, and why. A config without the field stands for the first value.
REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
    "dynamic_context_parallel": ((False,), _UNEQUAL_GROUPS),
    "hybrid_context_parallel": ((False,), _UNEQUAL_GROUPS),
    "moe_extended_tp": ((False,), _GONE),
    "moe_megakernel_backend": ((None,), _WHOLE_LAYER),
    "moe_token_dropping": ((False,), f"{_GONE}, and moe_expert_capacity_factor is what drops tokens"),
    "moe_training_matches_inference": ((False,), _SAME_BITS),
    "moe_virtual_expert_load_balance": ((False,), _WHOLE_LAYER),
    "transformer_impl": (("transformer_engine", "local"), _WHOLE_LAYER),
}

LISTED = {*ONLY_UNDER_MEGATRON, *_LEFT_TO_MEGATRON, *REFUSED}
