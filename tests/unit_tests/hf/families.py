"""Tiny random models and experts modules of transformers' MoE families."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from tests.environment import need
from tests.ranks import device
from tests.tensors import gradients

VOCABULARY, HIDDEN, WIDTH, EXPERTS, K = 40, 32, 24, 8, 3

# Families have different names for one size, and each takes those that it knows.
SIZES = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size"], WIDTH),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], WIDTH),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk"], K),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_hidden_layers"], 2),
    **dict.fromkeys(["head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 8),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "first_k_dense_replace": 0,
    "n_group": 4,
    "topk_group": 2,
    "swiglu_limit": 0.7,  # low enough to bite
}

FAMILIES = {
    "mixtral": {},
    "qwen2_moe": {},
    "qwen3_moe": {},
    "olmoe": {},
    "deepseek_v2": {"head_dim": 8},
    "deepseek_v3": {"head_dim": 8},
    "granitemoe": {},
    "gpt_oss": {},  # transposed and interleaved, with biases
    "aria_text": {},  # transposed
    "ergo": {},  # no gate, and a norm for each expert
    "ernie4_5_moe": {},
    "flex_olmo": {},
    "glm4_moe": {},
    "granitemoeshared": {},
    "hunyuan_v1_moe": {},
    "minimax_m2": {},
    "phimoe": {"num_experts_per_tok": 2, "router_jitter_noise": 0.3},  # its router learns only from scores this close
}


def tiny_model(family, **options):
    """With eager experts, and every parameter drawn large enough to matter."""
    if family in ("aria_text", "ergo"):  # in 5.17 the first has no experts in the registry, and the second is absent
        need("transformers>=5.27")
    defaults = AutoConfig.for_model(family)
    known = {name: value for name, value in SIZES.items() if hasattr(defaults, name)}
    config = AutoConfig.for_model(family, **known | FAMILIES.get(family, {}) | options)
    return randomised(AutoModelForCausalLM.from_config(config, experts_implementation="eager"))


def randomised(module):
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.normal_(float("norm" in name), 0.2)
    return module.to(device())


def some_text(sequences=2, length=7):
    return torch.randint(VOCABULARY, (sequences, length)).to(device())


def train_step(model, text, implementation=None):
    """The logits and every gradient."""
    if implementation:
        model.set_experts_implementation(implementation)
    model.zero_grad()
    torch.manual_seed(1)  # for the routers that sample
    output = model(text, labels=text, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits, **{name: each for name, each in gradients(model).items() if each is not None}}


def experts_classes():
    """The module of each class that uses the registry, by the class's name. This imports none of them."""
    root = Path(transformers.__file__).parent
    return {
        name: f"transformers.models.{path.parent.name}.{path.stem}"
        for path in sorted(root.glob("models/*/modeling_*.py"))
        for name in re.findall(r"\n@use_experts_implementation[^@:]*?\nclass (\w+)", path.read_text())
    }


def tiny_experts(module, name, **options):
    experts_class = getattr(import_module(module), name)
    config = PreTrainedConfig()
    vars(config).update(SIZES | _FOR_EXPERTS | options)
    takes_index = "layer_idx" in inspect.signature(experts_class.__init__).parameters
    return randomised(experts_class(config, *[0] * takes_index))


_FOR_EXPERTS = {
    **dict.fromkeys(["mlp_gate_softcap", "mlp_up_softcap"], 0.9),
    **dict.fromkeys(["rms_norm_eps", "post_norm_eps"], 1e-5),
    "hidden_act": "silu",
    "hidden_activation": "gelu_pytorch_tanh",
    "mlp_hidden_act": "relu2",
    "moe_hidden_size": HIDDEN,
    "moe_latent_size": None,
    "swiglu_alpha": 1.5,
    "swiglu_limits": [0.7],
    "limit_after_act": True,
}
