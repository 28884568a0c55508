"""What moekit does with each field of Megatron's `TransformerConfig` that bears on an MoE layer.

A field is a field of `MoEConfig`, or in one of these tables. docs/megatron-options.md shows them to users.
"""

# Honoured by `moekit.megatron`, with the values that plain `moekit.MoELayer` takes.
ONLY_UNDER_MEGATRON: dict[str, tuple[object, ...]] = {
    "tensor_model_parallel_size": (1,),
    "expert_tensor_parallel_size": (1, None),
    "context_parallel_size": (1,),
    "moe_token_dispatcher_type": ("alltoall", "allgather"),
    "cuda_graph_impl": ("none",),
    **dict.fromkeys(("fp4", "fp8", "moe_expert_rank_capacity_factor", "moe_router_force_biased"), (None,)),
    **dict.fromkeys(("delay_wgrad_compute", "moe_enable_deepep", "moe_enable_routing_replay"), (False,)),
}

# Honoured by the parts of Megatron that stay in use: its specs, schedules, log, optimizer and shared expert.
READ_BY_MEGATRON = (
    "expert_model_parallel_size",
    "moe_grad_scale_func",
    "moe_layer_freq",
    "moe_layer_recompute",
    "moe_per_layer_logging",
    "moe_router_skip_muon",
    "moe_shared_expert_glu_interleave_size",
    "overlap_moe_expert_parallel_comm",
    "use_grouped_gemm_for_shared_expert",
)

# These tune Megatron's own router, dispatchers and experts, and do not change the maths. They act where those run.
SPEED_HINTS = (
    "moe_deepep_num_sms",
    "moe_flex_dispatcher_backend",
    "moe_flex_dispatcher_num_sms",
    "moe_hybridep_num_blocks_permute",
    "moe_hybridep_num_blocks_unpermute",
    "moe_hybridep_num_sms",
    "moe_hybridep_num_sms_preprocessing",
    "moe_hybridep_pad_uneven_dispatch_inputs",
    "moe_hybridep_routing_map_mode",
    "moe_permute_fusion",
    "moe_permute_fusion_into_hybridep",
    "moe_router_aux_loss_fusion",
    "moe_router_fusion",
    "moe_router_padding_for_fp8",
    "moe_router_padding_for_quantization",
    "moe_use_grouped_tensor",
    "moe_use_legacy_grouped_gemm",
)

# Settings of features that are refused. They have no effect alone, in Megatron either.
DETAILS_OF_REFUSED = (
    "gtp_expert_remat_nccl_ub",
    "expert_tensor_parallel_num_weight_shards",
    "hash_moe_vocab_size",
    "inference_moe_disable_fused_quant_kernels",
    "inference_moe_nvfp4_recipe",
    "inference_moe_router_backend",
    "inference_moe_token_dispatcher_type",
    "moe_megakernel_backend_config",
    "moe_paged_stash_buffer_size_factor_cpu",
    "moe_paged_stash_buffer_size_factor_cuda",
    "moe_paged_stash_page_size",
    "moe_router_qb_num_bins",
    "moe_router_quantile_balancing_ema",
    "moe_router_quantile_balancing_estimation_scope",
    "moe_shortcut_disable_mtp",
    "moe_shortcut_parallel",
    "moe_shortcut_post_norm",
    "moe_use_norm_before_up_proj",
)

# Refused unless they have one of these values. The first is the one that a config without the field stands for.
REFUSED: dict[str, tuple[object, ...]] = {
    "gtp_weight_remat_size": (1,),
    "expert_gtp_weight_remat_size": (1,),
    "transformer_impl": ("transformer_engine", "local"),
    "moe_num_hash_layers": (0,),
    "moe_combine_bwd_dtype": ("bf16",),
    "moe_dispatch_fwd_dtype": ("bf16",),
    **dict.fromkeys(
        (
            "activation_func_tanh_clamp_scale",
            "activation_func_tanh_clamp_scale_linear",
            "moe_latent_size",
            "moe_megakernel_backend",
            "moe_mlp_glu_interleave_size",
            "quant_recipe",
        ),
        (None,),
    ),
    **dict.fromkeys(
        (
            "batch_invariant_mode",
            "dynamic_context_parallel",
            "fine_grained_activation_offloading",
            "hybrid_context_parallel",
            "init_model_with_meta_device",
            "moe_ep_invariant_combine",
            "moe_extended_tp",
            "moe_ncclep_zero_copy",
            "moe_pad_experts_for_cuda_graph_inference",
            "moe_paged_stash",
            "moe_shortcut_connection",
            "moe_single_grouped_bias",
            "moe_single_grouped_weight",
            "moe_token_dropping",
            "moe_training_matches_inference",
            "moe_virtual_expert_load_balance",
            "overlap_dispatch_backward_with_experts_wgrad",
            "use_kitchen",
        ),
        (False,),
    ),
}
