"""A spec that Megatron's launchers can import by name: `--spec moekit.megatron.ready gpt_layer_spec`.

It is `swap_moe` of the default GPT layer with MoE in every layer, on Transformer Engine if that is installed.
It is made at import, before there is a config. So what a config asks of a spec is settled as each layer is built.
"""

import dataclasses
from typing import Any

from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec

from moekit.megatron.specs import swap_moe

__all__ = ["gpt_layer_spec"]

# With any of these, Megatron would build another kind of layer.
_NEED_ANOTHER_SPEC = (
    "multi_latent_attention",
    "experimental_attention_variant",
    "heterogeneous_block_specs",
    "use_kitchen",
)


def _stock_layer(normalization: str | None = None, **qk_norms: bool) -> ModuleSpec:
    # `num_experts` says only that the layer has some. Their number comes from the config.
    if HAVE_TE:
        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(1, moe_grouped_gemm=True, **qk_norms)
    return gpt_layer_specs.get_gpt_layer_local_spec(1, moe_grouped_gemm=False, normalization=normalization, **qk_norms)


def _check_fits(config: TransformerConfig) -> None:
    refused = [name for name in _NEED_ANOTHER_SPEC if getattr(config, name)]
    if config.moe_layer_freq not in (1, [1] * config.num_layers):
        refused.append("moe_layer_freq")
    if refused:
        settings = ", ".join(f"{name}={getattr(config, name)!r}" for name in refused)
        raise ValueError(
            f"moekit.megatron.ready's gpt_layer_spec is one kind of layer, and cannot follow {settings}. "
            "Give swap_moe the spec that Megatron builds for this config, or the function that builds it."
        )


class _Attention(SelfAttention):
    """Builds stock's attention, with the norms of queries and keys that the config asks for."""

    def __new__(cls, config: TransformerConfig, submodules: SelfAttentionSubmodules, **options: Any) -> Any:
        _check_fits(config)
        layer = _stock_layer(config.normalization, qk_layernorm=config.qk_layernorm, qk_l2_norm=config.qk_l2_norm)
        wanted = layer.submodules.self_attention.submodules
        submodules = dataclasses.replace(submodules, q_layernorm=wanted.q_layernorm, k_layernorm=wanted.k_layernorm)
        return SelfAttention(config, submodules, **options)


gpt_layer_spec = swap_moe(_stock_layer())
gpt_layer_spec.submodules.self_attention.module = _Attention
