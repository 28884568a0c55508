"""Hugging Face folders laid out as the released models are: their configs' settings, at tiny sizes."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB = 48
TOKENS = torch.randint(41, (2, 8), generator=torch.Generator().manual_seed(0))

_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_hidden_layers": 2}
_SHARED = {
    **_SIZES,
    **{"vocab_size": VOCAB, "hidden_act": "silu", "attention_dropout": 0.0, "tie_word_embeddings": False},
    **{"initializer_range": 0.02, "use_cache": True, "eos_token_id": 1},
}
_SIGMOID = {
    **{"n_routed_experts": 8, "moe_intermediate_size": 8, "n_shared_experts": 1, "first_k_dense_replace": 1},
    **{"num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "norm_topk_prob": True},
}
_DEEPSEEK = {
    **_SHARED,
    **_SIGMOID,
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
    **{"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 8, "attention_bias": False},
    **{"qk_nope_head_dim": 6, "qk_rope_head_dim": 16, "v_head_dim": 10, "rms_norm_eps": 1e-6},
    **{"ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"},
}
_YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
_MOONSHOT = {"aux_loss_alpha": 0.001, "seq_aux": True, "num_nextn_predict_layers": 0, "rope_theta": 50000.0}
_GLM = {
    **_SHARED,
    **_SIGMOID,
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    **{"num_key_value_heads": 2, "head_dim": 8, "attention_bias": True, "rms_norm_eps": 1e-5},
    **{"partial_rotary_factor": 0.5, "rope_theta": 1000000, "rope_scaling": None, "max_position_embeddings": 131072},
    **{"num_nextn_predict_layers": 1, "pad_token_id": 45, "eos_token_id": [45, 46, 47]},
}
CONFIGS = {
    "DeepSeek-V3": {
        **_DEEPSEEK,
        **{"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "num_nextn_predict_layers": 1},
        **{"rope_theta": 10000, "rope_scaling": _YARN | {"factor": 40, "beta_fast": 32, "beta_slow": 1}},
        "max_position_embeddings": 163840,
    },
    "Kimi-K2": {
        **_DEEPSEEK,
        **_MOONSHOT,
        **{"model_type": "kimi_k2", "routed_scaling_factor": 2.827, "max_position_embeddings": 131072},
        "rope_scaling": _YARN | {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0},
    },
    "Moonlight": {
        **_DEEPSEEK,
        **_MOONSHOT,
        **{"q_lora_rank": None, "n_shared_experts": 2, "routed_scaling_factor": 2.446, "rms_norm_eps": 1e-5},
        "max_position_embeddings": 8192,
    },
    "GLM-4.5": _GLM | {"use_qk_norm": True, "routed_scaling_factor": 2.5},
    "GLM-4.5-Air": _GLM | {"use_qk_norm": False, "routed_scaling_factor": 1.0},
    "gpt-oss": {
        **_SHARED,
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        # Square experts, as released, so that a missing transpose leaves every shape right.
        **{"hidden_size": 32, "intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16},
        **{"num_local_experts": 4, "num_experts_per_tok": 2, "experts_per_token": 2, "router_aux_loss_coef": 0.9},
        **{"attention_bias": True, "swiglu_limit": 7.0, "rms_norm_eps": 1e-5, "initial_context_length": 4096},
        **{"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
        **{"rope_theta": 150000, "max_position_embeddings": 131072, "output_router_logits": False, "pad_token_id": 45},
        "rope_scaling": {
            **{"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
            "original_max_position_embeddings": 4096,
        },
    },
    "Granite": {
        **_SHARED,
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        **{"num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": True},
        **{"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0, "rope_theta": 1500000.0},
        # Larger than the released ones, so that a wrong value of either shows in the logits.
        **{"attention_multiplier": 0.3, "rms_norm_eps": 0.5},
    },
    "Mixtral": {
        **_SHARED,
        "model_type": "mixtral",
        **{"num_key_value_heads": 2, "num_local_experts": 4, "router_aux_loss_coef": 0.02, "sliding_window": 4},
    },
    "Qwen3 with YaRN": {
        **_SHARED,
        "model_type": "qwen3_moe",
        **{"num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True, "norm_topk_prob": True},
        **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "max_position_embeddings": 256},
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    },
}
_MTP_MODULES = {"enorm": (16,), "hnorm": (16,), "eh_proj": (16, 32), "shared_head.norm": (16,)}


def transformers_config(fields):
    """transformers knows Kimi-K2 only as DeepSeek-V3."""
    kind = fields["model_type"].replace("kimi_k2", "deepseek_v3")
    plain = {name: each for name, each in fields.items() if name not in ("model_type", "auto_map")}
    return AutoConfig.for_model(kind, **json.loads(json.dumps(plain)))


@torch.no_grad()
def save(folder, name, dtype=torch.float32, **changes):
    """transformers' own save, with an MTP layer made from one more of its layers. It has none to save."""
    fields = CONFIGS[name] | {"torch_dtype": str(dtype).removeprefix("torch.")} | changes
    layers = fields["num_hidden_layers"]
    has_mtp = bool(fields.get("num_nextn_predict_layers"))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(transformers_config(fields | {"num_hidden_layers": layers + has_mtp}))
    for key, tensor in model.to(dtype).state_dict().items():
        tensor.normal_(mean="norm" in key, std=3 if "gate_up_proj_bias" in key else 0.3)  # some gates are clamped
    model.save_pretrained(folder)
    tensors = {key: each.float() if "e_score" in key else each for key, each in weights(folder).items()}
    if has_mtp:
        own = {module: torch.randn(shape).to(dtype) for module, shape in _MTP_MODULES.items()}
        own |= {"embed_tokens": tensors["model.embed_tokens.weight"], "shared_head.head": tensors["lm_head.weight"]}
        tensors |= {f"model.layers.{layers}.{module}.weight": each.clone() for module, each in own.items()}
    rewrite(folder, tensors, fields)
    return folder


def rewrite(folder, tensors, fields):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(fields))


def config(folder):
    return json.loads((folder / "config.json").read_text())


def weights(folder):
    return {key: each.clone() for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}


def load(folder):
    """By stock transformers, which must find every weight, and may pass over only the MTP layer."""
    fields = config(folder)
    options = {"config": transformers_config(fields)} if fields["model_type"] == "kimi_k2" else {}
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=False, output_loading_info=True, experts_implementation="eager", **options
    )
    assert all(key.startswith(f"model.layers.{fields['num_hidden_layers']}.") for key in report.pop("unexpected_keys"))
    assert not any(report.values())
    return model


@torch.no_grad()
def logits(folder):
    """With the model's epsilon in latent attention's norms, where transformers has 1e-6. A conversion notes that."""
    model = load(folder)
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = model.config.rms_norm_eps
    return model(TOKENS).logits
