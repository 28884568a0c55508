"""BLOOM and Llama against one process."""

import copy

import pytest
import torch

import moekit
from tests.crossings import crossed
from tests.tensors import assert_near
from tests.unit_tests.sharding.models import PAD, assert_matches, assert_same_gradients, batch_for, build, on_mesh

HEADS = ("Model", "ForCausalLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
BLOOMS = [f"Bloom{head}" for head in HEADS]
LAYOUTS = {
    "tp": ({"tp": 2}, {}),
    "sequence": ({"tp": 2}, {"sequence_parallel": True}),
    "uneven pp": ({"pp": 2}, {"stage_layers": [1, 2], "microbatches": 8}),
    "tp and pp": ({"tp": 2, "pp": 2}, {"microbatches": 2}),
    "dp and sequence": ({"dp": 2, "tp": 2}, {"sequence_parallel": True, "microbatches": 2}),
}


@pytest.mark.parametrize(("name", "layout"), crossed(["LlamaForCausalLM", *BLOOMS], LAYOUTS))
def test_loss_and_gradients(name, layout):
    sizes, options = LAYOUTS[layout]
    assert_matches(sizes, name, **options)


@pytest.mark.parametrize("sizes", [{"pp": 2, "tp": 2}, {"pp": 2, "dp": 2}], ids=str)
def test_lengths_change_between_steps_and_gradients_add_up(sizes):
    batches = [{"length": 7}, {"length": 4, "rows": 4}, {"length": 7, "seed": 2}]
    assert_matches(sizes, "BloomForCausalLM", 2, batches=batches, sequence_parallel="tp" in sizes)


def test_a_middle_stage_and_fewer_microbatches_than_stages():
    assert_matches({"pp": 4}, "BloomForCausalLM", 2, model={"n_layer": 5})


def test_a_sequence_shorter_than_tp():
    assert_matches({"tp": 4}, "BloomForCausalLM", batches=[{"rows": 3, "length": 2}], sequence_parallel=True)


@pytest.mark.parametrize("name", ["BloomForCausalLM", "LlamaForCausalLM"])
def test_no_attention_mask(name):
    """BLOOM then makes ALiBi in another way, and Llama's padding id is looked up but must get no gradient."""
    ids = batch_for(name)["input_ids"].cpu()
    assert (ids == PAD).any()
    assert_matches({"tp": 2}, name, batches=[{"input_ids": ids, "labels": ids}])


@pytest.mark.parametrize("labels", [torch.linspace(-1, 1, 8), torch.eye(8)[:, :3]], ids=["regression", "multi-label"])
def test_other_problem_types(labels):
    name = "BloomForSequenceClassification"
    model = {"num_labels": labels[0].numel()}
    assert_matches({"dp": 2}, name, 2, model=model, batches=[batch_for(name) | {"labels": labels}])


def recompute(model):
    model.gradient_checkpointing_enable()


def freeze_the_first_stage(model):
    for module in (
        model.transformer.word_embeddings,
        model.transformer.word_embeddings_layernorm,
        model.transformer.h[:2],
    ):
        module.requires_grad_(False)


@pytest.mark.parametrize("prepare", [recompute, freeze_the_first_stage])
@pytest.mark.parametrize("sizes", [{"pp": 2, "tp": 2}, {"pp": 2, "dp": 2}], ids=str)
def test_recompute_and_frozen_weights(sizes, prepare):
    assert_matches(sizes, "BloomForCausalLM", 2, prepare=prepare, sequence_parallel="tp" in sizes)


def test_the_residual_after_the_norm():
    model = {"apply_residual_connection_post_layernorm": True, "tie_word_embeddings": False}
    assert_matches({"pp": 2, "tp": 2}, "BloomForCausalLM", 2, model=model, sequence_parallel=True)


def _own_loss_and_token_count(mesh):
    reference, batch = build("BloomForCausalLM"), batch_for("BloomForCausalLM")
    sharded = moekit.sharding.shard(copy.deepcopy(reference), mesh)

    def loss_fn(output, rows):
        return output.logits.logsumexp(-1).square().mean()

    losses = [loss_fn(reference(**batch), batch), reference(**batch, num_items_in_batch=99).loss]
    sum(losses).backward()
    assert_near(sharded.forward_backward(batch, 2, loss_fn), losses[0])
    assert_near(sharded.forward_backward(batch | {"num_items_in_batch": 99}, 2), losses[1])
    assert_same_gradients(sharded, reference)


def test_a_loss_of_the_whole_logits_and_a_token_count_of_the_users():
    on_mesh({"dp": 2, "tp": 2}, _own_loss_and_token_count)


def _masked_mean(mesh):
    reference, batch = build("BloomModel"), batch_for("ForCausalLM", rows=2)
    sharded = moekit.sharding.shard(copy.deepcopy(reference), mesh)

    def loss_fn(output, rows):
        counted = rows["labels"] != -100
        return (output.last_hidden_state[..., 0] * counted).sum() / counted.sum()

    loss_fn(reference(**batch), batch).backward()
    sharded.forward_backward(batch, loss_fn=loss_fn, loss_weight=lambda rows: (rows["labels"] != -100).sum())
    assert_same_gradients(sharded, reference)
    assert_near(sharded.forward(batch).last_hidden_state, reference(**batch).last_hidden_state)


def test_a_rank_whose_own_loss_is_0_over_0():
    on_mesh({"dp": 2}, _masked_mean)


def _evaluate(mesh, name, **options):
    reference = build(name, attention_dropout=0.5).eval()
    sharded = moekit.sharding.shard(copy.deepcopy(reference), mesh, **options)
    for rows in (5, 1):
        batch = batch_for(name, rows)
        for each in (batch, {"input_ids": batch["input_ids"]}):
            output, expected = sharded.forward(each), reference(**each, use_cache=False)
            assert type(output) is type(expected)
            assert_near(dict(output), {key: value for key, value in expected.items() if key != "router_logits"})


@pytest.mark.parametrize(
    ("name", "sizes"),
    crossed([*BLOOMS, "MixtralForCausalLM"], [{"pp": 2, "tp": 2}, {"dp": 2, "pp": 2}, {"dp": 2, "tp": 2}]),
    ids=str,
)
def test_evaluation_gives_every_rank_the_whole_output_for_any_number_of_rows(name, sizes):
    on_mesh(sizes, _evaluate, name, sequence_parallel="tp" in sizes)


def _train_tied(mesh):
    sharded = moekit.sharding.shard(build("BloomForCausalLM", seed=mesh.get_rank()), mesh)
    optimizer = torch.optim.AdamW(sharded.parameters(), lr=0.01)
    tied = dict(sharded.named_parameters())["transformer.word_embeddings.weight"]
    history = [tied.full_tensor().detach().clone()]
    for step in range(2):
        sharded.forward_backward(batch_for("BloomForCausalLM", seed=step), 2)
        sharded.clip_grad_norm_(0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return [*history, tied.full_tensor().detach()]


def test_the_tied_weight_starts_as_rank_0s_and_stays_equal_to_the_bit():
    starts, ends = zip(*on_mesh({"pp": 2, "tp": 2}, _train_tied), strict=True)
    assert all(torch.equal(each.cpu(), build("BloomForCausalLM").lm_head.weight.cpu()) for each in starts)
    assert all(torch.equal(each.cpu(), ends[0].cpu()) for each in ends)
    assert not torch.equal(starts[0], ends[0])
