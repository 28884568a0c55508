"""The part of a config that a layer is built from, and that cannot change afterwards.

The options that may change from call to call are in router/options.py.
"""

from dataclasses import dataclass
from typing import Self

from moekit.config.dispatch import DispatchOptions
from moekit.config.options import Config
from moekit.config.validation import check_config


@dataclass(frozen=True, kw_only=True)
class MoESpec:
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
    def resolve(cls, config: Config, ep_size: int = 1) -> Self:
        """Check `config` for `ep_size` ranks. A `TransformerConfig` gets the defaults of moekit's own fields."""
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
            dispatch=DispatchOptions.of(config),
        )
