"""Tiny models and padded batches, and the one-process results that sharded ones must match."""

import copy
import math
from functools import cache

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor

import moekit
from tests.ranks import device, run_on
from tests.tensors import assert_near

VOCABULARY, PAD = 101, 3  # a prime, so that every split of it is uneven

_LLAMA = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 26, "num_hidden_layers": 3}
_FAMILIES = {
    "Bloom": {"n_head": 4, "n_layer": 3},
    "Llama": _LLAMA | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "Mistral": _LLAMA,
    "Mixtral": _LLAMA | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    "Qwen3Moe": _LLAMA
    | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12, "head_dim": 8, "mlp_only_layers": [1]}
    | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def build(name, moefy=None, seed=0, **fields):
    """Every parameter is random, so that no two experts, heads or norms can stand in for each other."""
    family = name.removesuffix("Model").partition("For")[0]
    fields = {"hidden_size": 16, "vocab_size": VOCABULARY, "pad_token_id": PAD, "num_labels": 3} | fields
    config = getattr(transformers, f"{family}Config")(**_FAMILIES[family] | fields, experts_implementation="eager")
    torch.manual_seed(seed)
    model = getattr(transformers, name)(config)
    if moefy is not None:
        moekit.moefy(model, **{"num_experts": 4, "moe_aux_loss_coeff": 0.5} | moefy)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return model if model.device.type == "meta" else model.to(device())


def batch_for(name, rows=8, length=7, seed=1):
    """Rows of different lengths, padded on the right. The second has no target."""
    generator = torch.Generator().manual_seed(seed)

    def draw(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    mask = torch.arange(length) < draw(min(2, length), length + 1, rows, 1)
    ids = draw(PAD + 1, VOCABULARY, rows, length).masked_fill(~mask, PAD)
    targets = {
        "CausalLM": {"labels": ids.masked_fill(~mask, -100)},
        "TokenClassification": {"labels": draw(0, 3, rows, length).masked_fill(~mask, -100)},
        "SequenceClassification": {"labels": draw(0, 3, rows)},
        "QuestionAnswering": {"start_positions": draw(0, length, rows), "end_positions": draw(0, length + 3, rows)},
        "": {},
    }[name.partition("For")[2]]
    for key, value in targets.items():
        value[1:2] = -100 if key == "labels" else length
    return {
        key: each.to(device()) for key, each in {"input_ids": ids, "attention_mask": mask.long(), **targets}.items()
    }


def hidden_loss(output, rows):
    """A loss for a model with no head: a mean over the real tokens."""
    return output.last_hidden_state[rows["attention_mask"].bool()].sin().mean()


def real_tokens(rows):
    return rows["attention_mask"].sum()


@cache
def mesh_of(**sizes):
    return init_device_mesh(device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def on_mesh(sizes, function, *args, **kwargs):
    """Call `function(mesh, ...)` on each rank of a mesh of these `sizes`."""
    return run_on(math.prod(sizes.values()), _with_mesh, sizes, function, args, kwargs)


def _with_mesh(sizes, function, args, kwargs):
    return function(mesh_of(**sizes), *args, **kwargs)


def one_process(model, batch, microbatches=1):
    """The batch's loss, by transformers alone. Balance losses are by definition those of each micro-batch."""
    model.train()
    if type(model).__name__.endswith("Model"):
        loss = hidden_loss(model(**batch), batch)
    elif microbatches == 1 or (not hasattr(model.config, "moekit") and not hasattr(model, "router_aux_loss_coef")):
        loss = model(**batch).loss
    else:
        if hasattr(model.config, "moekit"):
            moekit.set_aux_loss_scale(model, 1 / microbatches)
        loss, targets = 0, (batch["labels"][:, 1:] != -100).sum()
        for rows in zip(*(each.chunk(microbatches) for each in batch.values()), strict=True):
            output = model(**dict(zip(batch, rows, strict=True)), num_items_in_batch=targets)
            loss = loss + output.loss
            if output.get("aux_loss") is not None:
                loss = loss - model.router_aux_loss_coef * output.aux_loss * (1 - 1 / microbatches)
    loss.backward()
    return loss.detach()


def assert_same_gradients(sharded, reference, dtype=torch.float32):
    """Each is compared to 1e-5 of the largest in its module, since some biases' are zero but for rounding."""
    expected = dict(reference.named_parameters())
    for name, parameter in sharded.named_parameters():
        if expected[name].grad is None:
            assert parameter.grad is None, name
            continue
        siblings = reference.get_submodule(name.rpartition(".")[0]).parameters()
        largest = max(each.grad.abs().max() for each in siblings if each.grad is not None)[None]
        assert parameter.grad.placements == parameter.placements, name
        share = distribute_tensor(expected[name].grad, parameter.device_mesh, parameter.placements, src_data_rank=None)
        pair = (torch.cat([each.to_local().flatten(), largest]) for each in (parameter.grad, share))
        assert_near(*pair, dtype, name)


def compare(mesh, name, microbatches=1, model=None, prepare=None, batches=({},), **options):
    """Loss, gradients and norm against one process, with gradients piling up over `batches`. Returns names."""
    reference = build(name, **model or {})
    if prepare:
        prepare(reference)
    sharded = moekit.sharding.shard(copy.deepcopy(reference), mesh, **options)
    own_loss = {"loss_fn": hidden_loss, "loss_weight": real_tokens} if name.endswith("Model") else {}
    for each in batches:
        batch = each if "input_ids" in each else batch_for(name, **each)
        batch = {key: value.to(device()) for key, value in batch.items()}
        loss = sharded.forward_backward(batch, microbatches, **own_loss)
        assert_near(loss, one_process(reference, batch, microbatches), what="the loss")
        assert_same_gradients(sharded, reference)
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
    assert_near(sharded.clip_grad_norm_(0.01), norm, what="the norm")
    assert_same_gradients(sharded, reference)
    return {name for name, _ in sharded.named_parameters()}, {name for name, _ in reference.named_parameters()}


def assert_matches(sizes, name, *args, **kwargs):
    held, expected = zip(*on_mesh(sizes, compare, name, *args, **kwargs), strict=True)
    assert set().union(*held) == expected[0]
