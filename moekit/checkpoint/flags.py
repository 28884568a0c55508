"""The flags with which Megatron builds the model that a converted checkpoint holds.

`--use-checkpoint-args` restores only some of them, and Megatron loads the weights without the others and says nothing.
"""

import shlex
from collections.abc import Mapping
from typing import Any

from moekit.checkpoint.arguments import EP, ETP, PP, TP

# Arguments whose flag is their own name. One that is False or None needs none.
_NAMES = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "kv_channels", "group_query_attention"),
    *("num_query_groups", "normalization", "norm_epsilon", "swiglu", "add_qkv_bias", "qk_layernorm", "window_size"),
    *("position_embedding_type", "max_position_embeddings", "rotary_base", "use_rope_scaling", "rope_scaling_factor"),
    *("vocab_size", "make_vocab_size_divisible_by", "untie_embeddings_and_output_weights", "num_experts"),
    *("moe_ffn_hidden_size", "moe_layer_freq", "moe_router_topk", "moe_router_pre_softmax", "moe_grouped_gemm"),
    *("moe_shared_expert_intermediate_size", "moe_shared_expert_gate", "transformer_impl", "bf16", "fp16"),
    *(TP, PP, EP, ETP, "num_layers_per_virtual_pipeline_stage", "ckpt_format"),
)
_ALWAYS = "--finetune --disable-bias-linear --hidden-dropout 0 --attention-dropout 0"


def launch_note(args: Mapping[str, Any]) -> str:
    words = []
    for name in _NAMES:
        if value := args.get(name):
            words.append(f"--{name.replace('_', '-')}")
            if value is not True:
                words.append(",".join(map(str, value)) if name == "window_size" else str(value).replace(" ", ""))
    note = f"--use-checkpoint-args is not enough. Run Megatron with {_ALWAYS} {shlex.join(words)}"
    if args.get("moe_router_topk") == 1 and not args.get("moe_router_pre_softmax"):
        note += ". Megatron refuses top-1 without --moe-router-pre-softmax, which would change the logits."
    return note
