import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import moekit
from tests.ranks import device
from tests.tensors import assert_near, gradients, randn
from tests.unit_tests.conversion.models import FAMILIES, CosineRouter, OwnMLP, batch, dense, disturb, moe_layers

pytestmark = pytest.mark.any_version


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options", [{}, {"layers": [1, 3], "top_k": 4, "granularity": 2, "shared_expert_size": 5}], ids=["copies", "slices"]
)
def test_logits_and_gradients_stay(family, options):
    before = dense(family).train()
    after = moekit.moefy(copy.deepcopy(before), 8, moe_aux_loss_coeff=0.0, **options)
    assert len(moe_layers(after)) == len(options.get("layers", range(4)))
    expected, actual = before(**batch()), after(**batch())
    assert_near(actual.logits, expected.logits)  # on padding too
    expected.loss.backward()
    actual.loss.backward()
    assert_near(after.get_input_embeddings().weight.grad, before.get_input_embeddings().weight.grad)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "t5"])
@pytest.mark.parametrize("gate", ["naive", "noisy", "gshard"])
def test_generate_gives_the_dense_tokens(family, gate):
    model, inputs = dense(family), {"input_ids": batch()["input_ids"], "attention_mask": batch()["attention_mask"]}
    expected = model.generate(**inputs, max_new_tokens=4)
    assert torch.equal(moekit.moefy(model, 4, gate=gate).generate(**inputs, max_new_tokens=4), expected)


def test_a_converted_model_can_be_cast():
    model = moekit.moefy(dense("llama"), 4)
    expected = model(**batch()).logits
    assert_near(model.bfloat16()(**batch()).logits, expected, torch.bfloat16)


def test_indices_run_through_the_encoder_and_the_decoder_and_survive_a_second_call():
    model = moekit.moefy(moekit.moefy(dense("t5"), 4, layers=[1]), 2, layers=range(2, 3))
    experts = {name: len(layer.router.weight) for name, layer in moe_layers(model).items()}
    assert experts == {"encoder.block.1.layer.1.DenseReluDense": 4, "decoder.block.0.layer.2.DenseReluDense": 2}
    assert len(moe_layers(moekit.moefy(model))) == 4


def test_fresh_experts_have_the_dense_flops_and_differ():
    experts = moekit.moefy(dense(), 8, 3, init="fresh").model.layers[0].mlp.experts
    assert experts.weight1.shape == (8, 2 * 24 // 3, 16)
    assert len({float(each.sum()) for each in experts.weight2.detach()}) == 8
    assert experts.weight1.std().item() == pytest.approx(0.02, rel=0.1)


def test_a_shared_expert_learns_from_the_first_step():
    model = moekit.moefy(dense(), shared_expert_size=4).train()
    model(**batch()).loss.backward()
    assert model.model.layers[0].mlp.shared_experts.linear_fc2.weight.grad.any()


@pytest.mark.parametrize(("family", "field"), [("gpt2", "resid_pdrop"), ("bloom", "hidden_dropout")])
def test_dropout_on_the_output_stays(family, field):
    before = dense(family, **{field: 0.5}).train()
    after, logits = moekit.moefy(copy.deepcopy(before)), []
    for model in (before, after):
        torch.manual_seed(1)
        logits.append(model(**batch()).logits)
    assert_near(*logits)


def test_dropout_between_the_matrices_gets_a_warning():
    with pytest.warns(UserWarning, match="no dropout between .* T5DenseActDense"):
        moekit.moefy(dense("t5", dropout_rate=0.1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_dtype_is_kept(dtype):
    before = dense("gpt2").to(dtype)
    after = moekit.moefy(copy.deepcopy(before))
    assert {each.dtype for each in after.parameters()} == {dtype}
    assert_near(after(**batch()).logits, before(**batch()).logits, dtype)


def test_a_registered_mlp_that_two_layers_share_and_an_own_gate():
    mlp, x = OwnMLP(), randn(5, 8)
    model = nn.Sequential(mlp, nn.LayerNorm(8), mlp).to(device())
    expected = model(x)
    moekit.moefy(model, 4, gate=CosineRouter)
    assert model[0] is model[2]
    assert_near(model(x), expected)
    disturb(model)(x).sum().backward()
    assert model[0].router.temperature.grad != 0


def test_a_model_on_the_meta_device():
    model = moekit.moefy(dense().to("meta"))
    assert all(each.is_meta for each in model.parameters())


class Doubling(OwnMLP):
    def forward(self, x):
        return 2 * super().forward(x)


def _with(model, path, module):
    model.set_submodule(path, module)
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(2, 2)), {}, "Sequential has no dense MLP.*register_mlp"),
        (OwnMLP, {}, "itself an MLP"),
        (lambda: nn.Sequential(OwnMLP(), Doubling()), {}, r"1 \(Doubling\) does not compute"),
        (lambda: nn.Sequential(_with(OwnMLP(), "norm", nn.LayerNorm(8))), {}, "no place for: norm.weight"),
        (lambda: _with(dense(), "model.layers.3.mlp.up_proj", nn.Sequential(nn.Linear(16, 24))), {}, "not a plain"),
        (lambda: dense("bert", chunk_size_feed_forward=2), {}, "chunk_size_feed_forward"),
        (lambda: moekit.moefy(dense("bert")), {}, "all converted already"),
        (lambda: moekit.moefy(dense("bert"), layers=[2]), {"layers": [1, 2]}, "Layer 2 .* converted already"),
        (dense, {"layers": [0, 4]}, "Layer index 4 is out of range: the model has layers 0 to 3"),
        (dense, {"layers": [-1]}, "Layer index -1 is out of range"),
        (dense, {"layers": []}, "must be a list of layer indices"),
        (dense, {"gate": "swich"}, "gate='swich' is not known"),
        (dense, {"gate": "switch", "top_k": 2}, "top-1 gate, but top_k=2"),
        (dense, {"top_k": 1}, "moe_router_pre_softmax"),
        (dense, {"num_experts": 2, "top_k": 3}, "top_k=3 is more than num_experts=2"),
        (dense, {"num_experts": 10, "granularity": 5}, "must divide the dense MLP's width, 24"),
        (dense, {"granularity": 3}, "must divide num_experts=8"),
        (dense, {"activation_func": F.relu}, "activation_func cannot be passed"),
        (dense, {"moe_ffn_hidden_size": 3}, "moe_ffn_hidden_size cannot be passed"),
        (dense, {"experts": 4}, "experts is neither an argument"),
    ],
)
def test_a_refusal_leaves_the_model_untouched(build, options, message):
    model = build()
    modules, config = list(model.modules()), repr(getattr(model, "config", None))
    with pytest.raises(ValueError, match=message):
        moekit.moefy(model, **options)
    assert list(model.modules()) == modules
    assert repr(getattr(model, "config", None)) == config


@pytest.mark.parametrize(
    ("family", "attention"), [("bloom", "eager"), *((each, "sdpa") for each in ("mistral", "gpt2", "bert", "t5"))]
)
def test_padding_is_in_no_count(family, attention):
    model = moekit.moefy(dense(family, attn_implementation=attention), layers=[0, 1]).train()
    model(**batch())
    assert [int(each.tokens_per_expert.sum()) for each in moekit.collect_stats(model)] == [2 * 15, 2 * 15]


def test_padding_in_a_flex_attention_mask_is_in_no_count():
    """transformers' own rule, for an attention that needs no compiler."""
    from torch.nn.attention.flex_attention import create_block_mask
    from transformers.masking_utils import and_masks, causal_mask_function, padding_mask_function

    model = moekit.moefy(dense(), layers=[0]).train()
    block = model.model.layers[0]
    block.self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    rule = and_masks(causal_mask_function, padding_mask_function(batch()["attention_mask"].bool()))
    block(randn(3, 6, 16), attention_mask=create_block_mask(rule, 3, None, 6, 6, device=model.device))
    assert moekit.collect_stats(model)[0].tokens_per_expert.sum() == 2 * 15


def test_the_balance_loss_joins_the_gradient_without_padding():
    """With copies for experts, the routers' whole gradient is the balance loss's."""
    model, inputs = moekit.moefy(dense(), 4, layers=[2], moe_aux_loss_coeff=0.3).train(), []
    layer = model.model.layers[2].mlp
    layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach()))
    moekit.set_aux_loss_scale(model, 128 / 4)
    (0 * model(**batch()).loss).backward()

    weight = layer.router.weight.detach().double().requires_grad_()
    probs = (inputs[0][batch()["attention_mask"].bool()].double() @ weight.T).softmax(1)
    loss = 4 * (probs.topk(2).indices.flatten().bincount(minlength=4) / 30 * probs.mean(0)).sum()
    assert_near(layer.router.weight.grad, torch.autograd.grad(0.3 * 32 * loss, weight)[0])
    assert moekit.collect_stats(model)[0].aux_loss == pytest.approx(loss.item())


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable:FutureWarning")
@pytest.mark.parametrize("gate", ["noisy", "switch", "gshard"])
@pytest.mark.parametrize("kind", ["reentrant", "plain", "only the MLP"])
def test_checkpointing_changes_nothing_even_with_two_passes_before_backward(gate, kind):
    plain = disturb(moekit.moefy(dense(use_cache=False), 4, gate=gate, moe_aux_loss_coeff=0.5)).train()
    repeated = copy.deepcopy(plain)
    if kind == "only the MLP":
        for block in repeated.model.layers:
            block.mlp = Checkpointed(block.mlp)
    else:
        repeated.gradient_checkpointing_enable({"use_reentrant": kind == "reentrant"})
    results = []
    for model in (plain, repeated):
        torch.manual_seed(1)
        (model(**batch()).loss + model(**{name: each.flip(0) for name, each in batch(1).items()}).loss).backward()
        stats = [[*each.tokens_per_expert, each.aux_loss] for each in moekit.collect_stats(model)]
        results.append({name.replace("inner.", ""): each for name, each in gradients(model).items()} | {"stats": stats})
    assert_near(*results)
