"""moekit's `Router` against each family's own, with the options that docs/huggingface.md lists."""

import pytest
import torch

from moekit import MoEConfig, Router
from tests.environment import need
from tests.ranks import device
from tests.tensors import assert_near, randn
from tests.unit_tests.hf.families import EXPERTS, HIDDEN, K, tiny_model

SCALED = {"moe_router_topk_scaling_factor": 2.5, "moe_router_dtype": "fp32"}
GROUPS = {"moe_router_num_groups": 2, "moe_router_group_topk": 1}
V3 = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True, "group_score": "top2_sum"}
THEIR_DEEPSEEK = {"routed_scaling_factor": 2.5, "n_group": 2, "topk_group": 1}

# The family, its config's options, and moekit's.
CASES = [
    ("mixtral", {}, {}),
    ("granitemoe", {}, {}),
    ("gpt_oss", {}, {"router_bias": True}),
    *(
        (family, {"norm_topk_prob": normalised}, {"moe_router_pre_softmax": not normalised})
        for family in ("qwen2_moe", "qwen3_moe", "olmoe")
        for normalised in (False, True)
    ),
    ("deepseek_v2", THEIR_DEEPSEEK | {"topk_method": "greedy"}, SCALED | {"moe_router_pre_softmax": True}),
    (
        "deepseek_v2",
        THEIR_DEEPSEEK | {"topk_method": "group_limited_greedy"},
        SCALED | GROUPS | {"moe_router_pre_softmax": True, "group_score": "max"},
    ),
    ("deepseek_v3", THEIR_DEEPSEEK, SCALED | GROUPS | V3),
]


@pytest.mark.parametrize(("family", "their_options", "options"), CASES, ids=[case[0] for case in CASES])
def test_the_same_experts_weights_and_gradients(family, their_options, options):
    if family == "granitemoe":  # in 5.17 its router returns these in another order
        need("transformers>=5.27")
    theirs = next(each for each in tiny_model(family, **their_options).modules() if "Router" in type(each).__name__)
    ours = Router(MoEConfig(hidden_size=HIDDEN, num_moe_experts=EXPERTS, moe_router_topk=K, **options), device=device())
    state = theirs.state_dict()
    if "e_score_correction_bias" in state:
        state["expert_bias"] = state.pop("e_score_correction_bias").normal_(0, 0.2)
    ours.load_state_dict(state)

    x, slope = randn(200, HIDDEN), randn(200, EXPERTS)
    (_, weights, ids), (probs, chosen) = theirs(x), ours(x)
    expected = torch.zeros_like(probs).scatter(1, ids, weights)
    assert torch.equal(chosen, expected > 0)
    assert_near(probs, expected)
    assert_near(*torch.autograd.grad([probs, expected], [ours.weight, theirs.weight], [slope, slope]))
