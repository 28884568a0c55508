"""Flags in the manner of this year's recipes, from Megatron's own parser to a layer that `install` has built."""

import argparse
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from megatron.core import utils
from megatron.core.extensions.transformer_engine import HAVE_TE
from packaging.version import Version

import moekit.megatron
from moekit.megatron.announcement import describe
from tests.environment import needs_megatron
from tests.megatron_setup import build_layer, start
from tests.ranks import device, run_on
from tests.tensors import randn
from tests.unit_tests.megatron.te_parts import single_grouped_spec
from tests.unit_tests.megatron.test_layer import run
from tests.unit_tests.megatron.test_specs import te_grouped_spec

COMMON = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 2 --seq-length 8 --max-position-embeddings 8 --bf16
    --micro-batch-size 2 --disable-bias-linear --normalization RMSNorm --no-gradient-accumulation-fusion
    --num-experts 8 --moe-ffn-hidden-size 16 --moe-router-topk 3 --moe-router-dtype fp32 --moe-grouped-gemm
    --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall --use-cpu-initialization
"""
OURS = ("dispatcher: moekit's, all-to-all", "experts: moekit's, fused")
# The flags, some entries of the layer's state, and what the start-up line says.
RECIPES = {
    "latent, with graphs for attention": (
        """--moe-latent-size 8 --squared-relu --moe-shared-expert-intermediate-size 24
        --moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-router-topk-scaling-factor 4
        --cuda-graph-impl transformer_engine --cuda-graph-modules attn --te-rng-tracker""",
        {"fc1_latent_proj.weight": (8, 32), "experts.linear_fc1.weight0": (16, 8), "router.expert_bias": (8,)},
        OURS,
    ),
    "hash layers": (
        """--moe-num-hash-layers 1 --swiglu --activation-func-clamp-value 8
        --moe-router-score-function sqrtsoftplus --moe-router-load-balancing-type seq_aux_loss
        --moe-aux-loss-coeff 1e-4 --overlap-dispatch-backward-with-experts-wgrad""",
        {"router.tid2eid": (20, 3)},
        OURS,
    ),
    "quantiles, clamps and one weight": (
        """--moe-router-load-balancing-type quantile_balancing --moe-router-score-function sigmoid
        --moe-router-quantile-balancing-estimation-scope global_batch --swiglu --no-bias-swiglu-fusion
        --activation-func-tanh-clamp-scale 3 --activation-func-tanh-clamp-scale-linear 20
        --moe-mlp-glu-interleave-size 8 --moe-single-grouped-weight --moe-use-grouped-tensor""",
        {"router.qb_bin_bounds": (2,), "experts.linear_fc1.weight": (4, 32, 32)},
        OURS,
    ),
    "training beside graphed inference": (
        "--swiglu --moe-pad-experts-for-cuda-graph-inference --moe-router-pre-softmax --moe-z-loss-coeff 1e-3",
        {"experts.linear_fc2.weight3": (32, 16)},
        ("MoEAlltoAllTokenDispatcher, because moe_pad_experts_for_cuda_graph_inference=True", OURS[1]),
    ),
}


def config_from(flags):
    """Megatron checks some flags against the GPU and the version of Transformer Engine, and there may be neither."""
    from megatron.training import argument_utils, arguments  # which 0.16.1 lacks

    args = arguments.add_megatron_arguments(argparse.ArgumentParser()).parse_args(flags.split())
    vars(args).update(rank=0, world_size=2, _is_global_batch_size_explicitly_specified=False)
    args.hash_moe_vocab_size = 20  # which the loop takes from its tokenizer
    with ExitStack() as stack:
        if not HAVE_TE:
            stack.enter_context(patch.object(utils, "get_te_version", lambda: Version("2.20")))
        if device().type == "cpu":
            stack.enter_context(patch.object(torch.cuda, "get_device_capability", lambda *_: (9, 0)))
            stack.enter_context(patch.object(arguments, "get_device_arch_version", lambda: 9))
        return argument_utils.core_transformer_config_from_args(arguments.validate_args(args))


def _one_step(flags):
    start(2)
    config = config_from(COMMON + flags)
    with moekit.megatron.install(), single_grouped_spec() as single:
        layer = build_layer(single if config.moe_single_grouped_weight else te_grouped_spec(), config)
        for parameter in layer.experts.parameters():
            getattr(parameter, "rowwise_data", parameter.data).normal_()
        x = randn(8, 2, 32, dtype=torch.bfloat16)
        results = run(layer, x, x, input_ids=torch.arange(16, device=device()).view(2, 8))
    assert all(each.isfinite().all() for each in results.values())
    assert all(results[name].any() for name in ("y", "dx", "router.weight"))
    return {name: getattr(each, "shape", None) for name, each in layer.state_dict().items()}, describe(layer)


@needs_megatron("0.21")
@pytest.mark.parametrize(("flags", "entries", "parts"), RECIPES.values(), ids=RECIPES)
def test_a_recipe_builds_its_layer_and_takes_a_step(flags, entries, parts):
    state, line = run_on(2, _one_step, flags)[0]
    assert {name: state[name] for name in entries} == entries
    assert all(part in line for part in ("router: moekit's", *parts))
