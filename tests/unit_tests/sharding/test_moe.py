"""Mixtral, Qwen3-MoE and converted models against one process."""

import copy
from unittest.mock import patch

import pytest
import torch
import transformers
from torch import nn

import moekit
from tests.crossings import crossed
from tests.ranks import device
from tests.replicas import watching_replicas
from tests.tensors import assert_near
from tests.unit_tests.sharding.models import (
    assert_matches,
    assert_same_gradients,
    batch_for,
    build,
    compare,
    on_mesh,
    one_process,
)
from tests.unit_tests.sharding.test_dense import recompute

LAYOUTS = {
    "ep": ({"ep": 2}, {}),
    "dp": ({"dp": 2}, {}),
    "dp and ep": ({"dp": 2, "ep": 2}, {"batches": [{}, {"seed": 2}]}),
    "ep outside dp": ({"ep": 2, "dp": 2}, {"microbatches": 2}),
    "ep and tp": ({"ep": 2, "tp": 2}, {}),
    "ep and sequence": ({"tp": 2, "ep": 2}, {"sequence_parallel": True, "prepare": recompute}),
    "ep and pp": ({"pp": 2, "ep": 2}, {"microbatches": 2, "prepare": recompute}),
    "one microbatch in a pipeline": ({"pp": 2, "dp": 2}, {}),
}


@pytest.mark.parametrize(
    ("name", "layout"), crossed(["MixtralForCausalLM", "Qwen3MoeForCausalLM", "BloomForCausalLM"], LAYOUTS)
)
def test_loss_and_gradients_with_the_balance_loss(name, layout):
    sizes, options = LAYOUTS[layout]
    assert_matches(sizes, name, model={"moefy": {}} if "Bloom" in name else {}, **options)


@pytest.mark.parametrize("sizes", [{"tp": 2}, {"pp": 2, "tp": 2}], ids=str)
@pytest.mark.parametrize(
    ("name", "model"),
    [("MixtralForCausalLM", {"num_local_experts": 3}), ("LlamaForCausalLM", {"moefy": {"num_experts": 3}})],
)
def test_experts_that_tp_does_not_divide(name, model, sizes):
    assert_matches(sizes, name, 2, model=model)


CONVERSIONS = {
    "shared": {"layers": [0], "shared_expert_size": 6, "moe_z_loss_coeff": 0.1},
    "all-gather": {"moe_router_load_balancing_type": "seq_aux_loss", "moe_token_dispatcher_type": "allgather"},
    "chunks": {"moe_router_load_balancing_type": "global_aux_loss", "max_rows_per_pass": 8},
}


@pytest.mark.parametrize(("kind", "sizes"), crossed(CONVERSIONS, [{"ep": 2, "tp": 2}, {"ep": 2, "pp": 2}]), ids=str)
def test_options_of_converted_layers(sizes, kind):
    assert_matches(sizes, "BloomForCausalLM", 2, model={"moefy": CONVERSIONS[kind]}, sequence_parallel="tp" in sizes)


@pytest.mark.parametrize(
    ("name", "sizes", "model"),
    [
        ("MixtralForCausalLM", {"ep": 2, "tp": 2}, {}),
        ("BloomForCausalLM", {"ep": 4}, {"moefy": {"max_rows_per_pass": 20}}),
        ("BloomForCausalLM", {"dp": 2, "ep": 2}, {"moefy": {}}),
    ],
)
def test_two_levels_and_replicas(name, sizes, model):
    assert all(on_mesh(sizes, _lends, name, model=model, prepare=recompute, ranks_per_node=2, max_rank_load=1.0))


def _lends(*args, **kwargs):
    with watching_replicas() as replicated:
        compare(*args, **kwargs)
    return replicated.called


@pytest.mark.parametrize("prepare", [None, recompute], ids=["plain", "recompute"])
@pytest.mark.parametrize("sizes", [{"ep": 2}, {"dp": 2, "ep": 2}], ids=str)
def test_chunks_through_transformers_experts(sizes, prepare):
    assert_matches(sizes, "MixtralForCausalLM", prepare=prepare, max_rows_per_pass=14, max_rank_load=1.1)


def test_overlapped_chunks_through_transformers_experts():
    assert_matches({"dp": 2, "ep": 2}, "MixtralForCausalLM", prepare=recompute, overlap_chunks=2)


@pytest.mark.parametrize(
    ("sizes", "moefy", "options"),
    [
        ({"dp": 2}, {"max_rows_per_pass": 8}, {}),
        ({"dp": 2, "ep": 2}, {}, {"max_rows_per_pass": 14, "max_rank_load": 1.1, "prepare": recompute}),
        ({"tp": 2}, {"num_experts": 3}, {"max_rows_per_pass": 8}),
        ({"dp": 2, "ep": 2}, {}, {"overlap_chunks": 2}),
    ],
    ids=["dp", "dp, ep and recompute", "tp", "overlap"],
)
def test_chunks_through_converted_experts_that_are_sharded(sizes, moefy, options):
    assert_matches(sizes, "BloomForCausalLM", model={"moefy": moefy}, **options)


def _static(mesh, name, fields, rows):
    compare(mesh, name, model=fields, batches=[{"rows": rows, "length": 5}], static_dispatch=True)
    reference, batch = build(name, **fields).eval(), batch_for(name, rows=3, length=1)
    del batch["labels"]
    sharded = moekit.sharding.shard(copy.deepcopy(reference), mesh, static_dispatch=True)
    assert_near(sharded.forward(batch).logits, reference(**batch).logits)
    with patch.object(torch.distributed, "all_gather_object", side_effect=AssertionError("a host sync")):
        sharded.forward(batch)


@pytest.mark.parametrize(
    ("sizes", "name", "fields"),
    [
        ({"tp": 2}, "MixtralForCausalLM", {}),
        ({"ep": 2}, "MixtralForCausalLM", {}),
        ({"ep": 2, "tp": 2}, "BloomForCausalLM", {"moefy": {}}),
    ],
    ids=str,
)
def test_static_dispatch_takes_batches_that_do_not_split_evenly(sizes, name, fields):
    on_mesh(sizes, _static, name, fields, sizes.get("ep", 1))


def test_a_stage_with_no_experts_and_a_head_with_no_balance_loss():
    assert_matches({"pp": 2, "ep": 2}, "Qwen3MoeForCausalLM", 2, model={"mlp_only_layers": [2]})
    assert_matches({"pp": 2, "ep": 2}, "MixtralForTokenClassification", 2, model={"classifier_dropout": 0.0})


def _two_calls(mesh, name, fields, targets):
    """Twice the same batch, as halves of one step, is that batch once."""
    reference, batch = build(name, **fields), batch_for(name)
    sharded = moekit.sharding.shard(copy.deepcopy(reference), mesh)
    if "end_positions" in batch:
        batch["end_positions"] = batch["start_positions"]
    half = batch | {"num_items_in_batch": 2 * (targets or (batch["labels"][:, 1:] != -100).sum())}
    assert_near(sharded.forward_backward(half) + sharded.forward_backward(half), one_process(reference, batch))
    assert_same_gradients(sharded, reference)


@pytest.mark.parametrize(
    ("name", "fields", "targets"), [("MixtralForCausalLM", {}, None), ("BloomForQuestionAnswering", {"moefy": {}}, 7)]
)
def test_calls_that_make_one_step_share_the_balance_loss(name, fields, targets):
    on_mesh({"ep": 2}, _two_calls, name, fields, targets)


class Plain(nn.Sequential):
    def forward(self, x, target):
        return super().forward(x)


def _without_policy(mesh, kind):
    torch.manual_seed(0)
    batch, loss_fn = batch_for("ForCausalLM"), None
    if kind == "gpt2":
        off = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=101, n_embd=16, n_layer=2, n_head=2, **off)
        )
    elif kind == "t5":
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(
                vocab_size=101, d_model=16, d_kv=4, d_ff=24, num_layers=2, dropout_rate=0.0, decoder_start_token_id=0
            )
        )
    else:
        model = Plain(
            nn.Linear(5, 16),
            moekit.MoEBlock(moekit.MoEConfig(hidden_size=16, num_moe_experts=4, moe_ffn_hidden_size=8)),
        )
        batch = {"x": torch.randn(8, 3, 5).to(device()), "target": torch.randn(8, 3, 16).to(device())}

        def loss_fn(output, rows):
            return (output * rows["target"]).mean()

    reference = (model if kind == "plain" else moekit.moefy(model, 4, init="fresh")).to(device())
    sharded = moekit.sharding.shard(copy.deepcopy(reference), mesh)
    expected = loss_fn(reference(**batch), batch) if loss_fn else reference(**batch).loss
    expected.backward()
    assert_near(sharded.forward_backward(batch, loss_fn=loss_fn), expected)
    assert_same_gradients(sharded, reference)


@pytest.mark.parametrize("kind", ["gpt2", "t5", "plain"])
def test_any_converted_model_needs_no_policy_for_dp_and_ep(kind):
    on_mesh({"dp": 2, "ep": 2}, _without_policy, kind)


def _train_with_bias(mesh, **optimizer_options):
    moefy = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    reference = build("BloomForCausalLM", moefy | {"moe_router_bias_update_rate": 0.05})
    sharded = moekit.sharding.shard(copy.deepcopy(reference), mesh)
    ours = torch.optim.SGD(sharded.parameters(), lr=0.1, momentum=0.9, **optimizer_options)
    theirs = torch.optim.SGD(reference.parameters(), lr=0.1, momentum=0.9)
    for step in range(3):
        for seed in (step, step + 10):
            batch = batch_for("ForCausalLM", seed=seed)
            assert_near(sharded.forward_backward(batch, 2), one_process(reference, batch, 2))
            sharded.forward(batch)  # which counts for nothing, and leaves no stale weights
        for optimizer in (theirs, ours):
            optimizer.step()
            optimizer.zero_grad()
        moekit.update_expert_bias(
            reference, torch.distributed.new_group([mesh.get_rank()], use_local_synchronization=True)
        )
        moekit.update_expert_bias(sharded.model)  # needless, and harmless
    biases = dict(sharded.model.named_buffers())
    assert any(bias.any() for bias in biases.values())
    assert all(torch.equal(bias, reference.get_buffer(name)) for name, bias in biases.items())


@pytest.mark.parametrize("sizes", [{"dp": 2, "ep": 2}, {"pp": 2, "tp": 2}], ids=str)
def test_the_expert_bias_moves_once_for_each_optimizer_step(sizes):
    on_mesh(sizes, _train_with_bias, foreach=True)


def _reentrant(mesh):
    model = build("MixtralForCausalLM")
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(RuntimeError, match="Reentrant checkpointing gives the balance loss no gradient"):
        moekit.sharding.shard(model, mesh).forward_backward(batch_for("ForCausalLM"))


def test_reentrant_checkpointing_cannot_lose_the_balance_loss():
    on_mesh({"ep": 2}, _reentrant)
