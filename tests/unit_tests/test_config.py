import subprocess
import sys

import pytest
import torch

import moekit


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"moe_router_topk": 1}, "needs moe_router_pre_softmax"),
        ({"moe_router_topk": 9}, "moe_router_topk=9 is more than num_moe_experts=8"),
        ({"moe_router_topk": 0}, "moe_router_topk=0 must be"),
        ({"num_moe_experts": 2.5}, "num_moe_experts=2.5 must be"),
        ({"moe_router_num_groups": 3, "moe_router_group_topk": 1}, "moe_router_num_groups=3 must divide"),
        ({"moe_router_group_topk": 1}, "moe_router_num_groups=None"),
        ({"moe_router_num_groups": 8, "moe_router_group_topk": 1}, "the 1 experts that moe_router_group_topk=1"),
        ({"moe_router_group_topk": 1, "moe_router_topk_limited_devices": 1}, "not both"),
        ({"moe_router_dtype": "bf16"}, "moe_router_dtype='bf16' is not known"),
        ({"moe_aux_loss_coeff": float("nan")}, "moe_aux_loss_coeff=nan"),
        ({"moe_router_load_balancing_type": "fair"}, "does not support moe_router_load_balancing_type='fair'"),
        ({"moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"]}, "one number for each"),
        ({"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 1}, "Sinkhorn .* moe_aux_loss_coeff=1"),
        ({"moe_router_enable_expert_bias": True}, "needs moe_router_score_function='sigmoid'"),
        ({"moe_apply_probs_on_input": True}, "needs moe_router_topk=1"),
        ({"moe_pad_expert_input_to_capacity": True}, "needs a moe_expert_capacity_factor"),
        ({"max_rows_per_pass": 0}, "max_rows_per_pass=0 must be"),
        ({"moe_token_dispatcher_type": "flex"}, "moe_token_dispatcher_type='flex' is not known"),
        ({"activation_func": "silu"}, "must be a function"),
        ({"activation_func": torch.nn.PReLU()}, "without parameters"),
        ({"group_score": "mean"}, "group_score='mean' is not known"),
        ({"backend": "gpu"}, "backend='gpu' is not known"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(ValueError, match=message):
        moekit.MoEConfig(**{"hidden_size": 4, "num_moe_experts": 8} | fields)


@pytest.mark.parametrize(
    ("ep_size", "message"), [(3, "not divisible by the 3"), (8, "moe_router_topk_limited_devices=1 allows")]
)
def test_checks_that_depend_on_the_ranks(ep_size, message):
    config = moekit.MoEConfig(hidden_size=4, num_moe_experts=8, moe_router_topk_limited_devices=1)
    with pytest.raises(ValueError, match=message):
        moekit.Router(config, ep_size=ep_size)


@pytest.mark.any_version
def test_the_core_imports_no_optional_library():
    code = "import sys; from moekit import *; print({'megatron', 'transformers', 'triton', 'rich'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
