"""Stock Megatron trains and saves, the checkpoint is rewritten here, and stock resumes it in the new layout."""

import pytest
import torch

from moekit import checkpoint
from tests.ranks import run_on
from tests.tensors import assert_near
from tests.unit_tests.checkpoint.megatron_runs import EP, ETP, LAYOUT, MODEL, PP, TP, VIRTUAL, resume, train_and_save

DISTRIBUTED, DIST = {"use_distributed_optimizer": True}, {"ckpt_format": "torch_dist"}
UNTIED, BF16 = {"untie_embeddings_and_output_weights": True}, {"bf16": True}
BUCKETS = {"overlap_grad_reduce": True, "ddp_bucket_size": 100}
QWEN = {"qk_layernorm": True, "moe_shared_expert_intermediate_size": 8, "moe_shared_expert_gate": True}
BIAS = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
MTP = UNTIED | {"mtp_num_layers": 1, "position_embedding_type": "rope"}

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
    "fp16 with a loss scaler, files to torch_dist": (
        {"fp16": True} | UNTIED,
        {PP: 2},
        {"to": "torch_dist", "pp": 1, "ep": 2},
    ),
}


@pytest.mark.parametrize(("model", "layout", "options"), RUNS.values(), ids=RUNS)
@pytest.mark.slow
def test_stock_continues_with_the_unbroken_runs_losses(tmp_path, model, layout, options):
    """It runs with the layout that the new checkpoint's arguments give. What it then saves is the source, bit for
    bit, which proves what bf16's rounding hides in the losses."""
    model = MODEL | {"num_layers": 2} | model
    ranks = 4 if ETP in layout else 2
    expected = run_on(ranks, train_and_save, tmp_path / "a", model | layout)[0]
    args = checkpoint.convert(tmp_path / "a", tmp_path / "b", **options).target.args
    new = {name: args[name] for name in (TP, PP, EP, ETP, VIRTUAL, LAYOUT, "ckpt_format") if args.get(name)}
    found = run_on(ranks, resume, tmp_path / "b", model | new, tmp_path / "c")[0]
    dtype = torch.bfloat16 if "bf16" in model else torch.float16 if "fp16" in model else torch.float32
    assert_near(torch.tensor(found), torch.tensor(expected), dtype)
    assert checkpoint.read(tmp_path / "c").optimizer.steps_taken == 2
    assert checkpoint.verify(tmp_path / "a", tmp_path / "c").differences == ()
