"""Fused attention, compiled modules, and 16 bits."""

import copy
import re
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import moekit
from tests.crossings import exhaustive
from tests.ranks import device
from tests.tensors import assert_near
from tests.unit_tests.sharding.models import (
    assert_matches,
    batch_for,
    build,
    compare,
    on_mesh,
    one_process,
)


def _fused(mesh, name, fields, batch):
    with patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attention:
        compare(mesh, name, model=fields, batches=[batch], fused_attention=True, sequence_parallel=True)
    return attention.call_count


@pytest.mark.parametrize("name", ["BloomForCausalLM", "LlamaForCausalLM"])
def test_fused_attention(name):
    assert on_mesh({"tp": 2}, _fused, name, {"attn_implementation": "eager"}, {}) == [3, 3]


def test_fused_attention_with_padding_on_the_left_or_no_mask():
    flipped = {key: each.flip(1) for key, each in batch_for("ForTokenClassification").items()}
    batches = [flipped, flipped | {"attention_mask": torch.ones(8, 7).long()}]
    batches.append({key: each for key, each in flipped.items() if key != "attention_mask"})
    assert_matches({"tp": 2}, "BloomForTokenClassification", batches=batches, fused_attention=True)


def _compiled(mesh):
    """The ops for overlap run only on GPUs, so Inductor's pass for it is applied to a copy of each graph."""
    from torch._dynamo.utils import counters
    from torch._inductor.fx_passes.micro_pipeline_tp import micro_pipeline_tp_pass
    from torch.distributed._symmetric_memory import _test_mode

    rewritten = []

    def rewrite(graph):
        twin = torch.fx.GraphModule(graph.owning_module, copy.deepcopy(graph))
        with _test_mode():
            micro_pipeline_tp_pass(twin.graph)
        ops = (str(node.target) for node in twin.graph.nodes)
        rewritten.append([op.split(".")[1] for op in ops if re.search("all_gather|reduce_scatter", op)])

    torch._dynamo.reset()
    counters.clear()
    with torch.compiler.set_stance("default"), torch._inductor.config.patch(post_grad_custom_post_pass=rewrite):
        options = {"sequence_parallel": True, "fused_attention": True, "compile": True}
        compare(mesh, "BloomForCausalLM", batches=[{"length": 8}], **options)
    return counters["stats"]["unique_graphs"], dict(counters["graph_break"]), rewritten


@pytest.mark.slow
def test_compiled_modules_match_and_their_collectives_can_overlap():
    for graphs, breaks, collectives in on_mesh({"tp": 2}, _compiled):
        assert (graphs, breaks) == (3, {})  # a norm, the attention and the MLP
        both = ["fused_all_gather_matmul", "fused_matmul_reduce_scatter"]
        assert list(filter(None, collectives)) == [both] * 4, collectives  # forward and backward


def _half(mesh, name, fields, autocast):
    reference, batch = build(name, **fields), batch_for(name)
    model = copy.deepcopy(reference)
    sharded = moekit.sharding.shard(model if autocast else model.bfloat16(), mesh, sequence_parallel=True)
    with torch.autocast(device().type, torch.bfloat16, enabled=autocast):
        loss = sharded.forward_backward(batch, 2)
    assert_near(loss, one_process(reference, batch, 2), torch.bfloat16)
    expected = torch.nn.utils.get_total_norm(each.grad for each in reference.parameters())
    assert_near(sharded.clip_grad_norm_(1.0), expected, torch.bfloat16)
    for options in ({"foreach": True}, {"fused": True}):
        torch.optim.AdamW(sharded.parameters(), lr=0.01, **options).step()
    assert sharded.forward_backward(batch, 2) < loss


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("sizes", [{"pp": 2, "tp": 2}, {"dp": 2, "tp": 2}], ids=str)
@pytest.mark.parametrize(
    ("name", "fields"),
    [("BloomForCausalLM", {"moefy": {"top_k": 4}}), exhaustive("MixtralForCausalLM", {"num_experts_per_tok": 4})],
)
@pytest.mark.slow
def test_bf16_and_the_fast_optimizers(name, fields, sizes, autocast):
    """Every token takes all experts, since rounding would change its choice."""
    on_mesh(sizes, _half, name, fields, autocast)
