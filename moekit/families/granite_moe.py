"""Granite's MoE: Mixtral with multipliers on the embedding, the attention scores, each block's output and the logits.

Megatron's options for muP are three of those. It has none for the blocks' outputs, and needs none: its residual stream
is Granite's divided by `residual_multiplier`. Only RMS norms read that stream, and with their epsilon scaled to match
they give what they gave before. So no weight changes, and nor does any gradient.
"""

from typing import Any

from moekit.families.family import ExpertNames, Family
from moekit.families.fields import Fields
from moekit.families.settings import Args, Setting
from moekit.families.settings.attention import GROUPED_QUERIES
from moekit.families.settings.decoder import DECODER, OFF, SILU, SWIGLU_WITHOUT_BIASES
from moekit.families.settings.experts import experts
from moekit.families.settings.rope import ROPE
from moekit.families.settings.routing import BALANCE_LOSS, SOFTMAX_OF_CHOSEN


def _read_multipliers(fields: Fields) -> dict[str, Any]:
    residual = fields.number("residual_multiplier")
    head = GROUPED_QUERIES.read(fields)["kv_channels"]
    return {
        "layernorm_epsilon": fields.number("rms_norm_eps") / residual**2,
        "mup_embedding_mult": fields.number("embedding_multiplier") / residual,
        "mup_output_mult": 1 / fields.number("logits_scaling"),
        # The scale of the scores has no flag. It is the root of this, divided by the head's size.
        "mup_base_head_dim": float(fields.number("attention_multiplier") * head) ** 2,
    }


def _write_multipliers(args: Args) -> dict[str, Any]:
    return {
        "residual_multiplier": 1.0,
        "embedding_multiplier": args["mup_embedding_mult"],
        "logits_scaling": 1 / args["mup_output_mult"],
        "attention_multiplier": args["softmax_scale"] or args["kv_channels"] ** -0.5,
    }


GRANITE_MOE = Family(
    name="GraniteMoe",
    model_type="granitemoe",
    defaults={
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001,
        **dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0),
    },
    requires=SILU | {"attention_bias": OFF},
    constants=SWIGLU_WITHOUT_BIASES | SOFTMAX_OF_CHOSEN | {"use_mup": True},
    settings=(
        *DECODER,
        GROUPED_QUERIES,
        ROPE,
        experts("num_local_experts", "intermediate_size"),
        BALANCE_LOSS,
        Setting(_read_multipliers, _write_multipliers),  # after DECODER, whose epsilon it replaces
    ),
    experts=ExpertNames(
        block="block_sparse_moe",
        module="block_sparse_moe",
        router="router",
        is_stacked=True,
        renamed={
            "experts.gate_up_proj": "input_linear.weight",
            "experts.down_proj": "output_linear.weight",
            "router.weight": "router.layer.weight",
        },
    ),
)
