"""A script for `moekit run` on two ranks: Transformer Engine's spec, on the stand-in, beside Megatron's local spec."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import MLATransformerConfig

from moekit.checkpoint.model.names import name_of
from moekit.megatron import MoELayer
from moekit.megatron.patching import applied
from tests.megatron_setup import make_config, start
from tests.stand_ins import local_latent_attention
from tests.tensors import assert_near

TOKENS = torch.arange(16).view(2, 8)
GATED = {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False, "normalization": "RMSNorm"}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_head_dim": 4, "qk_pos_emb_head_dim": 4, "v_head_dim": 6}
# In the order in which Transformer Engine 2.8's source registers its parameters.
NAMES = """
self_attention.linear_proj.weight self_attention.linear_proj.bias self_attention.linear_qkv.layer_norm_weight
self_attention.linear_qkv.layer_norm_bias self_attention.linear_qkv.weight self_attention.linear_qkv.bias
pre_mlp_layernorm.weight pre_mlp_layernorm.bias mlp.router.weight mlp.router.bias
mlp.experts.linear_fc1.weight0 mlp.experts.linear_fc1.bias0 mlp.experts.linear_fc1.weight1 mlp.experts.linear_fc1.bias1
mlp.experts.linear_fc2.weight0 mlp.experts.linear_fc2.bias0 mlp.experts.linear_fc2.weight1 mlp.experts.linear_fc2.bias1
""".split()  # noqa: SIM905


def build(uses_te, **fields):
    kind = {"transformer_impl": "transformer_engine" if uses_te else "local", "moe_grouped_gemm": uses_te}
    fields = {"num_moe_experts": 4, "num_attention_heads": 4, "moe_layer_freq": [0, 1]} | kind | fields
    latent = {name: fields.pop(name) for name in LATENT if name in fields}
    config = make_config(**fields)
    if latent:
        kept = {name: getattr(config, name) for name in ("num_layers", "hidden_size", "use_cpu_initialization")}
        dropout = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
        config = MLATransformerConfig(expert_model_parallel_size=fields.pop("ep"), **kept | dropout | fields | latent)
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, uses_te, normalization=config.normalization)
    return GPTModel(config, spec, 32, 8, position_embedding_type="rope")


def results(model):
    losses = model(TOKENS, TOKENS, None, labels=TOKENS)
    losses.sum().backward()
    named = sorted((name_of(name), each) for name, each in model.named_parameters())
    summed_later = [name for name, each in named if getattr(each, "sequence_parallel", False) and "experts" not in name]
    return {"losses": losses} | {name: each.grad for name, each in named}, summed_later


def compare(folder, ep=1, tp=1, **fields):
    """The weights come through a checkpoint of the local spec, which is what a rehearsal once saved for either."""
    start(ep, tp=tp)
    local, model = (build(uses_te, ep=ep, **fields) for uses_te in (False, True))
    torch.manual_seed(1)
    for parameter in local.parameters():
        parameter.data.normal_(std=0.4)  # or the norms' weights would all be 1
    folder.mkdir(exist_ok=True)
    dist_checkpointing.save(local.sharded_state_dict(), str(folder))
    model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(folder)))
    (actual, ours), (expected, theirs) = results(model), results(local)
    assert_near(actual, expected, what=folder.name)
    assert ours == theirs
    return model


def packed_sequences_do_not_see_each_other(model):
    ends = torch.tensor([0, 3, 8], dtype=torch.int32)
    packing = PackedSeqParams("thd", ends, ends, max_seqlen_q=5, max_seqlen_kv=5)
    together = model(TOKENS[:1], None, None, packed_seq_params=packing)
    assert_near(together, torch.cat([model(part, None, None) for part in TOKENS[:1].split([3, 5], 1)], 1))


def hybrid_stack():
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    start()
    config = make_config(num_layers=3, mtp_num_layers=1, add_bias_linear=False, transformer_impl="transformer_engine")
    model = HybridModel(config, hybrid_stack_spec, 32, 8, hybrid_layer_pattern="*E-/*E")
    model(TOKENS, TOKENS, None, labels=TOKENS).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert sum(isinstance(module, MoELayer) for module in model.modules()) == 2


if __name__ == "__main__":
    root = Path(sys.argv[1])
    dist.init_process_group("nccl")
    model = compare(root / "biases", ep=2)
    assert [name for name, _ in model.decoder.layers[1].named_parameters()] == NAMES
    packed_sequences_do_not_see_each_other(model)
    compare(root / "split", tp=2, qk_layernorm=True, num_query_groups=2, **GATED)
    compare(root / "split with biases", tp=2, num_moe_experts=None, moe_ffn_hidden_size=None, moe_layer_freq=[0, 0])
    with applied(local_latent_attention()):
        compare(root / "latent", ep=2, qk_layernorm=True, **GATED, **LATENT)
    with pytest.raises(TypeError, match="k_channels"):  # as on a GPU
        build(uses_te=False, ep=2, **GATED, **LATENT)
    if "--hybrid" in sys.argv:
        hybrid_stack()
    print("all equal", flush=True)
    dist.destroy_process_group()
