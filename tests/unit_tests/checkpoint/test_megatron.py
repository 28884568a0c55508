"""Stock Megatron trains and saves, the checkpoint is rewritten here, and stock resumes it in the new layout."""

import pytest
import torch

from moekit import checkpoint
from tests.megatron_setup import VOCAB
from tests.ranks import run_on
from tests.tensors import assert_near
from tests.unit_tests.checkpoint.megatron_runs import (
    EP,
    ETP,
    HAS_TRAINING,
    LAYOUT,
    MODEL,
    PATTERN,
    PP,
    TP,
    VIRTUAL,
    resume,
    train_and_save,
)

DISTRIBUTED, DIST = {"use_distributed_optimizer": True}, {"ckpt_format": "torch_dist"}
UNTIED, BF16 = {"untie_embeddings_and_output_weights": True}, {"bf16": True}
BUCKETS = {"overlap_grad_reduce": True, "ddp_bucket_size": 100}
QWEN = {"qk_layernorm": True, "moe_shared_expert_intermediate_size": 8, "moe_shared_expert_gate": True}
BIAS = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
MTP = UNTIED | {"mtp_num_layers": 1, "position_embedding_type": "rope"}
LATENT = {
    **{"multi_latent_attention": True, "group_query_attention": False, "num_query_groups": 4, "add_qkv_bias": False},
    **{"q_lora_rank": 12, "kv_lora_rank": 8, "qk_head_dim": 6, "qk_pos_emb_head_dim": 4, "v_head_dim": 10},
    **{"qk_layernorm": True, "normalization": "RMSNorm", "moe_shared_expert_intermediate_size": 8},
}
DEEPSEEK = DISTRIBUTED | LATENT | MTP | BIAS | {"moe_layer_freq": [0, 1]}
SINKS = {"softmax_type": "learnable", "add_bias_linear": True, "swiglu": False, "quick_geglu": True}
HASH = {"moe_num_hash_layers": 1, "hash_moe_vocab_size": VOCAB}
HYBRID = DISTRIBUTED | UNTIED | HASH | {"transformer_impl": "transformer_engine", "moe_grouped_gemm": False}

# The model and its optimizer, the layout that saves, and what `convert` is asked for.
RUNS = {
    "plain, EP to uneven PP": ({"num_layers": 3}, {EP: 2}, {"to": "torch", "ep": 1, "stage_layers": [2, 1]}),
    "mixed, PP to TP and EP": (BF16 | BIAS, {PP: 2}, {"to": "torch", "pp": 1, "tp": 2, "ep": 2, "etp": 1}),
    "distributed, virtual stages to TP": (
        DISTRIBUTED | {"num_layers": 4},
        {PP: 2, VIRTUAL: 2},
        {"to": "torch", "pp": 1, "tp": 2},
    ),
    "buckets, one query group, TP to EP": (
        DISTRIBUTED | BUCKETS | {"num_query_groups": 1},
        {TP: 2},
        {"to": "torch", "tp": 1, "ep": 2},
    ),
    "dp_reshardable, EP to PP": (DISTRIBUTED | MTP, DIST | {EP: 2}, {"to": "torch_dist", "ep": 1, "pp": 2}),
    "dp_reshardable, EP and expert TP to files": (
        DISTRIBUTED,
        DIST | {EP: 2, ETP: 2},
        {"to": "torch", "tp": 2, "pp": 2, "ep": 1},
    ),
    "fully_reshardable to files": (
        DISTRIBUTED | QWEN | {"moe_layer_freq": [0, 1]},
        DIST | {TP: 2, "dist_ckpt_optim_fully_reshardable": True},
        {"to": "torch", "tp": 1, "ep": 2},
    ),
    # These keep TP, since with latent attention or the experts' biases stock's own gradients depend on it.
    "DeepSeek-V3, dp_reshardable to files by stage": (DEEPSEEK, DIST | {TP: 2, ETP: 2}, {"to": "torch", "pp": 2}),
    "DeepSeek-V3, files by stage to torch_dist": (DEEPSEEK, {PP: 2}, {"to": "torch_dist", "pp": 1, "ep": 2}),
    "gpt-oss, dp_reshardable to files": (DISTRIBUTED | SINKS, DIST | {EP: 2}, {"to": "torch", "ep": 1, "pp": 2}),
    "fp16 with a loss scaler, files to torch_dist": (
        {"fp16": True} | UNTIED,
        {PP: 2},
        {"to": "torch_dist", "pp": 1, "ep": 2},
    ),
}
NEWER_RUNS = {
    "latent experts and a hash layer, dp_reshardable to files": (
        HYBRID | {"moe_latent_size": 6},
        DIST | {PP: 2, PATTERN: "*E-|E"},
        {"to": "torch", "pp": 1, "tp": 2},
    ),
    "a hash layer, files to uneven stages": (
        HYBRID,
        {EP: 2, PATTERN: "*E-E"},
        {"to": "torch_dist", "ep": 1, "stage_layers": [3, 1]},
    ),
    "interleaved rows, EP to PP": (
        DISTRIBUTED | BF16 | {"moe_mlp_glu_interleave_size": 4},
        {EP: 2},
        {"to": "torch", "ep": 1, "pp": 2},
    ),
}
needs_newer = pytest.mark.skipif(not HAS_TRAINING, reason="megatron-core 0.16.1 has no such option")
# Other runs have each of their formats and directions.
FURTHER = ("DeepSeek-V3, dp_reshardable to files by stage", "gpt-oss, dp_reshardable to files")
MARKS = dict.fromkeys(NEWER_RUNS, needs_newer) | dict.fromkeys(FURTHER, pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("model", "layout", "options"),
    [pytest.param(*run, id=name, marks=MARKS.get(name, ())) for name, run in (RUNS | NEWER_RUNS).items()],
)
@pytest.mark.slow
def test_stock_continues_with_the_unbroken_runs_losses(tmp_path, model, layout, options):
    """It runs with the layout that the new checkpoint's arguments give. What it then saves is the source, bit for
    bit, which proves what bf16's rounding hides in the losses."""
    model = MODEL | {"num_layers": 2} | model
    ranks = 4 if ETP in layout else 2
    expected = run_on(ranks, train_and_save, tmp_path / "a", model | layout)[0]
    args = checkpoint.convert(tmp_path / "a", tmp_path / "b", **options).target.args
    new = {name: args[name] for name in (TP, PP, EP, ETP, VIRTUAL, LAYOUT, PATTERN, "ckpt_format") if args.get(name)}
    found = run_on(ranks, resume, tmp_path / "b", model | new, tmp_path / "c")[0]
    dtype = torch.bfloat16 if "bf16" in model else torch.float16 if "fp16" in model else torch.float32
    assert_near(torch.tensor(found), torch.tensor(expected), dtype)
    assert checkpoint.read(tmp_path / "c").optimizer.steps_taken == 2
    assert checkpoint.verify(tmp_path / "a", tmp_path / "c").differences == ()
