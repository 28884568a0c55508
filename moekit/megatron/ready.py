"""A spec that Megatron's launchers can import by name: `--spec moekit.megatron.ready gpt_layer_spec`.

It is `swap_moe` of the default GPT layer with MoE in every layer, on Transformer Engine if that is installed.
"""

from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.gpt import gpt_layer_specs

from moekit.megatron.specs import swap_moe

__all__ = ["gpt_layer_spec"]

# `num_experts` says only that the layer has some. Their number comes from the config.
gpt_layer_spec = swap_moe(
    gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(num_experts=1, moe_grouped_gemm=True)
    if HAVE_TE
    else gpt_layer_specs.get_gpt_layer_local_spec(num_experts=1, moe_grouped_gemm=False)
)
