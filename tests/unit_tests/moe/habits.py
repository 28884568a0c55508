"""The small layer on which PyTorch's habits are tried, and all that one step of it leaves behind."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import moekit
from tests.ranks import device
from tests.tensors import gradients, randn

BIASED = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


def make_layer(group=None, seed=0, **fields):
    defaults = {"moe_aux_loss_coeff": 0.5, "init_method_std": 0.3, "gated_linear_unit": True, "activation_func": F.silu}
    config = moekit.MoEConfig(hidden_size=16, num_moe_experts=4, moe_ffn_hidden_size=8, **defaults | fields)
    torch.manual_seed(seed)
    layer = moekit.MoELayer(config, group)
    return layer if layer.router.weight.is_meta else layer.to(device())


def tokens(length=9, seed=0, dtype=torch.float32):
    """Each rank has its own."""
    torch.manual_seed(seed + 100 * (dist.get_rank() if dist.is_initialized() else 0))
    return randn(2, length, 16, dtype=dtype, grad=True)


def step(layer, call=None, length=9):
    x = tokens(length)
    y = (layer if call is None else call)(x)
    y.square().sum().backward()
    return {"y": y, "dx": x.grad, **gradients(layer), **side_effects(layer)}


def side_effects(layer):
    (stats,) = moekit.collect_stats(layer)
    load = layer.router.local_tokens_per_expert
    return {
        "tokens": stats.tokens_per_expert,
        "dropped": stats.dropped,
        "aux loss": stats.aux_loss or 0,
        "load": 0 if load is None else load.clone(),
        "global load": layer.router.router_parts.balancer.step_counts.clone(),
    }
