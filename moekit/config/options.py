"""A layer's options: `MoEConfig` has them all, and `MoESpec` those that are fixed once it is built."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.config.checks import BACKENDS, GROUP_SCORES, check_choice, check_config, check_count, check_offloading
from moekit.config.megatron_fields import LISTED

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

Config: TypeAlias = "MoEConfig | TransformerConfig"
MAX_OVERLAP_CHUNKS = 64

INVARIANCE = ("batch_invariant_mode", "moe_ep_invariant_combine")  # Megatron's config has fields of these names too


@dataclass(kw_only=True)
class DispatchOptions:
    """How tokens travel, and what their bits may depend on. Only `ranks_per_node` is on by default.

    They are fields of `MoEConfig`, and keywords of `swap_moe`, the spec functions, `shard` and `hf.register`.
    """

    overlap_chunks: int = 1
    max_rows_per_pass: int | None = None
    ranks_per_node: int | Literal["auto"] | None = "auto"
    dispatch_dtype: Literal["fp8"] | None = None
    max_rank_load: float | None = None
    static_dispatch: bool = False
    batch_invariant_mode: bool = False
    moe_ep_invariant_combine: bool = False  # which turns on `batch_invariant_mode`, since EP changes an expert's batch

    def __post_init__(self) -> None:
        if not (type(self.overlap_chunks) is int and 1 <= self.overlap_chunks <= MAX_OVERLAP_CHUNKS):
            raise ValueError(
                f"overlap_chunks={self.overlap_chunks!r} must be a whole number from 1 to {MAX_OVERLAP_CHUNKS}."
            )
        check_count("max_rows_per_pass", self.max_rows_per_pass, optional=True)
        check_choice("dispatch_dtype", self.dispatch_dtype, (None, "fp8"))
        for name in ("static_dispatch", *INVARIANCE):
            check_choice(name, getattr(self, name), (False, True))
        self.batch_invariant_mode |= self.moe_ep_invariant_combine
        size = self.ranks_per_node
        if size not in (None, "auto") and not (type(size) is int and size >= 1):
            raise ValueError(f"ranks_per_node={size!r} must be 'auto', None, or a whole number, 1 or more.")
        load = self.max_rank_load
        if load is not None and not (type(load) in (int, float) and 1 <= load < math.inf):
            raise ValueError(f"max_rank_load={load!r} must be a number, 1 or more: a multiple of the mean load.")
        if load and self.batch_invariant_mode and not self.moe_ep_invariant_combine:
            raise ValueError(
                "With max_rank_load, the batch decides which rank adds which of a token's routes. "
                "So beside batch_invariant_mode it needs moe_ep_invariant_combine=True."
            )
        for name in ("max_rows_per_pass", "max_rank_load"):
            if self.static_dispatch and getattr(self, name):
                raise ValueError(
                    f"{name} plans each micro-batch on the host, so it cannot go with static_dispatch, which CUDA "
                    "graphs of the whole layer also turn on. Unset one of them."
                )

    @staticmethod
    def of(holder: object) -> "DispatchOptions":
        """From the attributes of these names. One that `holder` lacks is off."""
        names = [field.name for field in fields(DispatchOptions)]
        return DispatchOptions(**{name: getattr(holder, name) for name in names if hasattr(holder, name)})

    def switched_on(self) -> dict[str, Any]:
        """What needs moekit's dispatcher. `ranks_per_node` does so only as a number."""
        defaults = vars(DispatchOptions())
        given = vars(DispatchOptions.of(self))
        return {name: value for name, value in given.items() if value not in (None, defaults[name])}


@dataclass(kw_only=True)
class MoEConfig(DispatchOptions):
    """The options of an MoE layer, with the names and meanings of Megatron's `TransformerConfig`.

    The router reads its options at each call, so a training script may change them on a live config.
    """

    hidden_size: int
    num_moe_experts: int

    # Experts
    ffn_hidden_size: int | None = None  # 4 * hidden_size if unset
    moe_ffn_hidden_size: int | None = None  # ffn_hidden_size if unset
    gated_linear_unit: bool = False
    activation_func: Callable[[Tensor], Tensor] = F.gelu
    activation_func_clamp_value: float | None = None
    activation_func_tanh_clamp_scale: float | None = None
    activation_func_tanh_clamp_scale_linear: float | None = None
    glu_linear_offset: float = 0.0
    moe_mlp_glu_interleave_size: int | None = None
    add_bias_linear: bool = True
    moe_apply_probs_on_input: bool = False
    moe_grouped_gemm: bool = True
    gradient_accumulation_fusion: bool = False  # add weight gradients straight to `main_grad`, where there is one
    overlap_dispatch_backward_with_experts_wgrad: bool = False

    # Latent experts
    moe_latent_size: int | None = None
    moe_use_norm_before_up_proj: bool = False
    normalization: str = "LayerNorm"  # these two are that norm's
    layernorm_epsilon: float = 1e-5

    # Shared expert
    moe_shared_expert_intermediate_size: int | None = None
    moe_shared_expert_gate: bool = False
    moe_shared_expert_overlap: bool = False

    # Router
    moe_router_topk: int = 2
    moe_router_score_function: str = "softmax"
    moe_router_pre_softmax: bool = False
    moe_router_topk_scaling_factor: float | None = None
    moe_router_topk_limited_devices: int | None = None
    moe_router_num_groups: int | None = None
    moe_router_group_topk: int | None = None
    moe_router_dtype: str | None = None
    moe_input_jitter_eps: float | None = None
    moe_router_force_load_balancing: bool = False
    moe_num_hash_layers: int = 0
    hash_moe_vocab_size: int | None = None

    # Capacity
    moe_expert_capacity_factor: float | None = None
    moe_token_drop_policy: str = "probs"
    moe_pad_expert_input_to_capacity: bool = False

    # Balancing
    moe_router_enable_expert_bias: bool = False
    moe_router_bias_update_rate: float = 1e-3
    moe_router_load_balancing_type: str | list[str] = "aux_loss"
    moe_aux_loss_coeff: float | list[float] = 0.0
    moe_z_loss_coeff: float | None = None
    moe_router_quantile_balancing_estimation_scope: str = "micro_batch"
    moe_router_quantile_balancing_ema: float = 0.0
    moe_router_qb_num_bins: int = 1000
    calculate_per_token_loss: bool = False

    moe_token_dispatcher_type: str = "alltoall"

    # Offloading
    fine_grained_activation_offloading: bool = False
    offload_modules: list[str] | None = None  # of "expert_fc1", "moe_act" and "fused_group_mlp"
    min_offloaded_tensor_size: int = 1024 * 1024  # in elements

    # Parameters
    params_dtype: torch.dtype = torch.float32
    perform_initialization: bool = True
    init_model_with_meta_device: bool = False
    init_method_std: float = 0.02
    init_method: Callable[[Tensor], object] | None = None  # normal(0, init_method_std) if unset
    output_layer_init_method: Callable[[Tensor], object] | None = None  # init_method if unset

    # Options that Megatron lacks, beside the inherited ones
    router_bias: bool = False
    group_score: str | None = None  # "max" for a device limit and "topk_sum" for a group limit if unset
    backend: str = "auto"

    def __post_init__(self) -> None:
        if self.ffn_hidden_size is None:
            self.ffn_hidden_size = 4 * self.hidden_size
        if self.moe_ffn_hidden_size is None:
            self.moe_ffn_hidden_size = self.ffn_hidden_size
        if self.moe_router_topk_limited_devices and self.moe_router_group_topk:
            raise ValueError("Set moe_router_topk_limited_devices or moe_router_group_topk, not both.")
        check_choice("group_score", self.group_score, (None, *GROUP_SCORES))
        check_choice("backend", self.backend, BACKENDS)
        check_choice("moe_token_dispatcher_type", self.moe_token_dispatcher_type, ("alltoall", "allgather"))
        super().__post_init__()
        check_offloading(self)
        check_config(self, ep_size=1)


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    """The part of a config that a layer is built from, and that cannot change afterwards."""

    hidden_size: int
    num_experts: int
    expert_width: int
    gated: bool
    has_linear_bias: bool
    has_router_bias: bool
    has_expert_bias: bool
    dispatcher_backend: str
    dispatch: DispatchOptions
    latent_size: int | None = None
    glu_interleave: int | None = None

    @property
    def expert_hidden_size(self) -> int:
        """The width of the rows that travel, and that an expert takes and gives."""
        return self.latent_size or self.hidden_size

    @classmethod
    def resolve(cls, config: Config, ep_size: int = 1, dispatch: DispatchOptions | None = None) -> Self:
        """Check `config` for `ep_size` ranks. A `TransformerConfig` gets the defaults of moekit's own fields.

        `dispatch` outranks the config's fields of those names.
        """
        check_config(config, ep_size)
        assert config.moe_ffn_hidden_size is not None  # which has just been checked
        return cls(
            hidden_size=config.hidden_size,
            num_experts=config.num_moe_experts,
            expert_width=config.moe_ffn_hidden_size,
            gated=config.gated_linear_unit,
            has_linear_bias=config.add_bias_linear,
            has_router_bias=getattr(config, "router_bias", False),
            has_expert_bias=config.moe_router_enable_expert_bias,
            latent_size=config.moe_latent_size,
            glu_interleave=getattr(config, "moe_mlp_glu_interleave_size", None) if config.gated_linear_unit else None,
            dispatcher_backend=getattr(config, "backend", "auto"),
            dispatch=dispatch or DispatchOptions.of(config),
        )


def is_unknown_field(name: str) -> bool:
    """Whether a field of Megatron's config is about experts, and neither `MoEConfig` nor the tables have it."""
    is_about_experts = any(word in name for word in ("moe", "expert", "rout"))
    return is_about_experts and name not in LISTED and name not in MoEConfig.__dataclass_fields__
