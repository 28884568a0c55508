"""A spec that Megatron's launchers can import by name: `--spec moekit.megatron.ready gpt_layer_spec`.

It is `swap_moe` of the default GPT layer with MoE in every layer, on Transformer Engine if that is installed.
It is made at import, before there is a config. So what a config asks of a spec is settled as each layer is built.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec

from moekit.megatron.compat import HAS_LEGACY_GROUPED_MLP
from moekit.megatron.specs import swap_moe

__all__ = ["gpt_layer_spec"]

# With any of these, Megatron would build another kind of layer.
_NEED_ANOTHER_SPEC = (
    "multi_latent_attention",
    "experimental_attention_variant",
    "heterogeneous_block_specs",
    "use_kitchen",
)

# Other values would give the parameters another order. This spec has always built this one, so following them
# would load its default optimizer checkpoints scrambled, with no error.
_WITH_TRANSFORMER_ENGINE = {
    "transformer_impl": "transformer_engine",
    "moe_grouped_gemm": True,
    "moe_use_legacy_grouped_gemm": False,  # only 0.16.1 has it
}


def _stock_layer(normalization: str | None = None, **qk_norms: bool) -> ModuleSpec:
    # `num_experts` says only that the layer has some. Their number comes from the config.
    if HAVE_TE:
        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(1, moe_grouped_gemm=True, **qk_norms)
    return gpt_layer_specs.get_gpt_layer_local_spec(1, moe_grouped_gemm=False, normalization=normalization, **qk_norms)


def _misfits(config: TransformerConfig) -> Iterator[str]:
    """The fields for which Megatron's own spec would differ from this one, other than in the norms of attention."""
    yield from (name for name in _NEED_ANOTHER_SPEC if getattr(config, name))
    if not config.num_moe_experts:
        yield "num_moe_experts"
    if config.moe_layer_freq not in (1, [1] * config.num_layers):
        yield "moe_layer_freq"
    if HAVE_TE:
        yield from (name for name, value in _WITH_TRANSFORMER_ENGINE.items() if getattr(config, name, value) != value)
        return
    # Without Transformer Engine the default `transformer_impl` can only mean "local".
    if config.transformer_impl == "inference_optimized":
        yield "transformer_impl"
    if config.moe_grouped_gemm and HAS_LEGACY_GROUPED_MLP:  # 0.16.1's legacy experts, whose parameters are others
        yield "moe_grouped_gemm"
    norm = _stock_layer(config.normalization).submodules.input_layernorm
    if norm is not gpt_layer_spec.submodules.input_layernorm:  # Apex's, which has no RMSNorm
        yield "normalization"


def _check_fits(config: TransformerConfig) -> None:
    if settings := ", ".join(f"{name}={getattr(config, name)!r}" for name in _misfits(config)):
        raise ValueError(
            f"moekit.megatron.ready's gpt_layer_spec is one kind of layer, and cannot follow {settings}. "
            "Give swap_moe the spec that Megatron builds for this config, "
            "or leave out --spec and start the script with `moekit run`."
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
