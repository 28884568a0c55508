import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import moekit
from tests.ranks import device, run_on
from tests.tensors import assert_near, gradients, randn, tensor


def build(pre_norm, **options):
    torch.manual_seed(0)
    config = moekit.MoEConfig(hidden_size=8, num_moe_experts=4, init_method_std=0.3)
    return moekit.MoEBlock(config, pre_norm, **options).to(device()), randn(2, 5, 8)


@pytest.mark.parametrize("pre_norm", [False, True])
def test_against_the_formula(pre_norm):
    block, x = build(pre_norm, dropout=0.5)
    torch.manual_seed(1)
    actual = block(x)

    experts, h = block.moe.experts, F.layer_norm(x, [8]) if pre_norm else x
    inner = F.gelu(torch.einsum("bsh,efh->bsef", h, experts.weight1) + experts.bias1)
    outputs = torch.einsum("bsef,ehf->bseh", inner, experts.weight2) + experts.bias2
    best = (h @ block.moe.router.weight.T).topk(2)
    mixed = (outputs.take_along_dim(best.indices[..., None], 2) * best.values.softmax(2)[..., None]).sum(2)
    torch.manual_seed(1)
    y = x + F.dropout(mixed, 0.5)
    assert_near(actual, y if pre_norm else F.layer_norm(y, [8]))


@pytest.mark.parametrize("pre_norm", [False, True])
def test_padding_may_hold_anything(pre_norm):
    (padded, x), (plain, _) = build(pre_norm), build(pre_norm)
    padding = tensor([[False] * 5, [False] * 2 + [True] * 3])
    y, expected = padded(x.masked_fill(padding[..., None], math.nan), padding), plain(x[~padding])
    for each in (y, expected):
        each.sin().sum().backward()
    assert not y[padding].any()
    assert_near({"y": y[~padding], **gradients(padded)}, {"y": expected, **gradients(plain)})


def _own_row():
    block, x = build(True, ep_group=dist.group.WORLD)
    return block(x[dist.get_rank()]).detach().cpu()


def test_over_a_group():
    block, x = build(True)
    assert_near(torch.stack(run_on(2, _own_row)), block(x))
