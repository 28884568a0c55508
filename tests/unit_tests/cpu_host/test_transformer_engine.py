"""The stand-in's attention and states. tests/integration has Megatron's modules on top of it."""

import math

import pytest
import torch
import torch.nn.functional as F

from moekit.cpu_host.transformer_engine import fp8_autocast
from moekit.cpu_host.transformer_engine.modules import DotProductAttention, GroupedLinear
from tests.tensors import assert_near


def qkv():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(5, 2, heads, width, generator=generator) for heads, width in ((4, 3), (2, 3), (2, 6))]


@pytest.mark.parametrize(
    ("options", "sees"),
    [
        ({}, lambda query, key: key <= query),
        ({"attn_mask_type": "no_mask"}, lambda query, key: True),
        ({"window_size": (2, 0)}, lambda query, key: query - 2 <= key <= query),
        ({"attn_mask_type": "padding"}, lambda query, key: key < 4),
    ],
)
def test_attention_equals_torchs(options, sees):
    mask = torch.tensor([[sees(query, key) for key in range(5)] for query in range(5)])
    expected = F.scaled_dot_product_attention(*(each.permute(1, 2, 0, 3) for each in qkv()), mask, enable_gqa=True)
    padding = (torch.arange(5) >= 4).expand(2, 1, 1, 5)
    assert_near(DotProductAttention(4, (3, 6), **options)(*qkv(), padding), expected.permute(2, 0, 1, 3).flatten(2))


def test_a_sink_takes_its_share_of_the_softmax():
    attention = DotProductAttention(1, 1, softmax_type="learnable")
    attention.softmax_offset.data.fill_(math.log(3))
    zeros = torch.zeros(2, 1, 1, 1)
    assert attention(zeros, zeros, zeros + 20).flatten().tolist() == pytest.approx([20 / 4, 40 / 5])


def test_padding_between_packed_sequences_is_skipped():
    tensors = [each[:, 0] for each in qkv()]
    lengths, places = torch.tensor([0, 2, 4]), torch.tensor([0, 3, 5])
    packing = {f"cu_seqlens_{side}": lengths for side in ("q", "kv")}
    packing |= {f"{name}_padded": places for name in packing}
    attention = DotProductAttention(4, (3, 6))
    first, second = (attention(*(each[start : start + 2, None] for each in tensors))[:, 0] for start in (0, 3))
    assert_near(attention(*tensors, qkv_format="thd", **packing), torch.cat([first, torch.zeros(1, 24), second]))


def test_an_fp8_jobs_scales_are_passed_over_and_fp8_itself_is_refused():
    linear = GroupedLinear(2, 3, 4, bias=False)
    scales = dict.fromkeys(("_extra_state", "_extra_state1"), torch.ones(9, dtype=torch.uint8))
    linear.load_state_dict({"weight0": torch.zeros(4, 3), "weight1": torch.ones(4, 3)} | scales)
    assert linear(torch.ones(3, 3), [1, 2])[:, 0].tolist() == [0, 3, 3]
    with pytest.raises(RuntimeError, match="no FP8"):
        fp8_autocast()
