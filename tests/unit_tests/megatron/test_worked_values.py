"""Values that are worked out on paper, after Megatron's own reductions."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.transformer.moe.moe_utils import track_moe_metrics

import moekit
from moekit.megatron import swap_moe
from tests.megatron_setup import Training, build_layer, make_config, start, stock_spec
from tests.ranks import run_on
from tests.tensors import assert_near, tensor
from tests.unit_tests.router.test_router import A, B

TOP_1 = {"num_moe_experts": 2, "moe_router_topk": 1, "moe_router_pre_softmax": True, "add_bias_linear": False}


def _scalar_experts(ep):
    """Rank 0 has x = [1, 2] and rank 1 has [3, 4]. Each sends one to each expert y = w·x, and the loss is the mean."""
    start(ep)
    sizes = {"hidden_size": 1, "num_attention_heads": 1, "moe_ffn_hidden_size": 1}
    config = make_config(ep, **TOP_1, **sizes, activation_func=F.relu, moe_router_topk_scaling_factor=2.0)
    layer = build_layer(swap_moe(stock_spec(config)), config)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_("fc1" in name).data.fill_(1)
    layer.pre_process = layer.post_process = layer.share_embeddings_and_output_weights = False
    training = Training(layer)
    with moekit.replay_routing(layer, {"": tensor([[0], [1]])}):
        y, _ = training.models[0](tensor([[[1.0]], [[2.0]]]) + 2 * dist.get_rank())
    y.mean().backward()
    finalize_model_grads(training.models)
    dw = [expert.linear_fc1.weight.main_grad.item() for expert in layer.experts.local_experts]
    return dw, float(training.optimizer.step()[1])


@pytest.mark.parametrize(("ep", "dw"), [(1, [[1.0, 1.5]] * 2), (2, [[1.0], [1.5]])])
def test_expert_gradients_and_their_norm(ep, dw):
    actual, norms = zip(*run_on(2, _scalar_experts, ep), strict=True)
    assert_near(actual, dw)
    assert_near(norms, [1.802776] * 2)


def _reported_balance_loss(layout, micro_batches):
    """Layer 0 is dense, and layer 1 gets the tokens [a, a, a, b]."""
    start(**layout)
    config = make_config(**TOP_1, hidden_size=2, moe_aux_loss_coeff=1.0)
    if parallel_state.is_pipeline_last_stage():
        layer = build_layer(swap_moe(stock_spec(config)), config)
        layer.set_layer_number(2)
        layer.router.weight.data.copy_(torch.eye(2))
        group = parallel_state.get_tensor_and_context_parallel_group()
        for _ in range(micro_batches):
            layer(tensor([[A], [A], [A], [B]]).chunk(group.size())[group.rank()])
    report, model = {}, {"num_layers": 2, "moe_layer_freq": [0, 1]}
    names = {"force_initialize": True, "track_names": ["load_balancing_loss"]}
    track_moe_metrics(1 / micro_batches, 0, None, total_loss_dict=report, **names, **model)
    return float(report["load_balancing_loss"])


@pytest.mark.parametrize(
    ("layout", "micro_batches"),
    [({}, 1), ({}, 4), ({"pp": 2}, 1), ({"tp": 2}, 1), ({"cp": 2}, 1)],
    ids=["data parallel", "accumulation", "dense stage", "sequence parallel", "context parallel"],
)
def test_megatron_reports_the_balance_loss_of_the_whole_batch(layout, micro_batches):
    assert_near(run_on(2, _reported_balance_loss, layout, micro_batches), [1.125] * 2)
