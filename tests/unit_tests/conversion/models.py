"""Tiny random dense models of each family that `moefy` knows."""

import torch
import transformers as tf
from torch import nn

import moekit
from tests.ranks import device

VOCAB = 40
_COMMON = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_LLAMA = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
_LLAMA |= {"num_key_value_heads": 1, "initializer_range": 0.3}
_T5 = {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
_T5 |= {"dropout_rate": 0.0}
_GPT2 = {"n_embd": 16, "n_inner": 24, "n_layer": 4, "n_head": 2, "initializer_range": 0.3}
_GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_BERT = _LLAMA | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

FAMILIES = {
    "llama": (tf.LlamaForCausalLM, _LLAMA | {"tie_word_embeddings": True}),
    "llama_biased": (tf.LlamaForCausalLM, _LLAMA | {"mlp_bias": True}),
    "mistral": (tf.MistralForCausalLM, _LLAMA | {"sliding_window": 3}),
    "qwen2": (tf.Qwen2ForCausalLM, _LLAMA),
    "qwen3": (tf.Qwen3ForCausalLM, _LLAMA),
    "gpt2": (tf.GPT2LMHeadModel, _GPT2),
    "bloom": (tf.BloomForCausalLM, {"hidden_size": 16, "n_layer": 4, "n_head": 2, "initializer_range": 0.3}),
    "bert": (tf.BertForMaskedLM, _BERT),
    "t5": (tf.T5ForConditionalGeneration, _T5),
    "t5_gated": (tf.T5ForConditionalGeneration, _T5 | {"feed_forward_proj": "gated-gelu"}),
}


def dense(family="llama", **fields):
    """With four MLPs, and always the same weights."""
    model_class, defaults = FAMILIES[family]
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**_COMMON | defaults | fields))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.3)
    return model.to(device()).eval()


def batch(seed=0):
    """Three sequences with 6, 4 and 5 tokens, padded on no side, the right and the left."""
    ids = torch.randint(2, VOCAB, (3, 6), generator=torch.Generator().manual_seed(seed)).to(device())
    mask = torch.ones_like(ids)
    mask[1, 4:] = mask[2, :1] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@torch.no_grad()
def disturb(model):
    """Make the experts differ, as training does."""
    for name, parameter in model.named_parameters():
        if "experts." in name or "router." in name:
            parameter.add_(0.2 * torch.randn(parameter.shape).to(parameter))
    return model


def moe_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, moekit.MoELayer)}


class OwnMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 12, bias=False), nn.Linear(12, 8)

    def forward(self, x):
        return self.fc2(self.fc1(x).tanh())


class CosineRouter(moekit.Router):
    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.temperature = nn.Parameter(torch.tensor(5.0))
        self.register_buffer("offset", torch.arange(config.num_moe_experts) / 10, persistent=False)

    def logits(self, tokens, padding=None):
        return super().logits(nn.functional.normalize(tokens), padding) * self.temperature + self.offset


moekit.register_mlp(OwnMLP, lambda mlp: moekit.DenseMLP(mlp.fc1, mlp.fc2, torch.tanh))
