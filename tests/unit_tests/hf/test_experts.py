"""`experts_implementation="moekit"` on single experts modules, against their own eager `forward`."""

import pytest
import torch
import torch.nn.functional as F

from moekit.hf import register
from tests.environment import need, needs
from tests.ranks import device
from tests.tensors import assert_near, gradients, poisoned_memory, randn
from tests.unit_tests.hf.families import EXPERTS, HIDDEN, K, experts_classes, tiny_experts

CLASSES = experts_classes()
# Between them these have each layout flag both ways.
LAYOUTS = ["MixtralExperts", "AriaExperts", "GptOssExperts", "NemotronHExperts", "ErgoExperts", "MuseSparkExperts"]


@pytest.fixture(autouse=True)
def _registered():
    register()


def make(name, **options):
    if name not in CLASSES:
        need("transformers>=5.27")
    return tiny_experts(CLASSES[name], name, **options)


def routed(tokens=11, dtype=torch.float32):
    """Expert 0 is idle, and some slots hold the id that means no expert."""
    ids = torch.rand(tokens, EXPERTS).argsort(dim=1)[:, :K].to(device()) + 1
    return randn(tokens, HIDDEN, dtype=dtype, grad=True), ids, randn(tokens, K, grad=True)


def results(experts, implementation, x, ids, weights, call=None):
    experts.config._experts_implementation = implementation
    experts.zero_grad()
    x.grad = weights.grad = None
    if implementation == "eager":  # not every family's takes the id that means no expert
        y = experts(x, ids.clamp(max=EXPERTS - 1), weights.masked_fill(ids == EXPERTS, 0))
    else:
        y = (experts if call is None else call)(x, ids, weights)
    y.backward(torch.linspace(-1, 2, y.numel()).view_as(y).to(y))
    return {"y": y, "x": x.grad, "weights": weights.grad, **gradients(experts)}


def assert_matches_eager(experts, inputs, dtype=torch.float32, call=None):
    with poisoned_memory():
        actual = results(experts, "moekit", *inputs, call)
    assert_near(actual, results(experts, "eager", *inputs), dtype)
    return actual


@needs("transformers>=5.27")
def test_the_registry_was_found():
    assert len(CLASSES) >= 74


@pytest.mark.parametrize("name", CLASSES)
def test_every_class_in_the_registry(name):
    experts, (x, ids, weights) = make(name), routed()
    actual = assert_matches_eager(experts, (x, ids, weights))
    assert not actual["down_proj"][0].any()

    experts.config._experts_implementation = "moekit"
    with torch.inference_mode():
        full = (ids < EXPERTS).all(1)  # such a token, alone, takes the path for decoding
        assert_near(experts(x[full][:1], ids[full][:1], weights[full][:1]), actual["y"][full][:1])


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_grouped_mm_back_end(name):
    register("grouped_mm")
    assert_matches_eager(make(name), routed())


def test_triton_takes_transposed_weights():
    register("triton")
    assert_matches_eager(make("AriaExperts"), routed(4))


def test_triton_refuses_a_gate_that_it_lacks():
    register("triton")
    with pytest.raises(ValueError, match="backend='triton' has only the activations"):
        results(make("GptOssExperts"), "moekit", *routed())


@pytest.mark.parametrize("backend", ["cpu", "grouped_mm"])
def test_a_gate_may_mix_a_row_and_work_in_place(backend):
    register(backend)
    experts = make("DeepseekV4Experts")
    experts._apply_gate = lambda z: F.layer_norm(z.mul_(2), z.shape[1:]).unflatten(1, (-1, 2)).prod(2).flip(1)
    assert_matches_eager(experts, routed())


@pytest.mark.parametrize("name", LAYOUTS)
def test_bf16_and_autocast(name):
    # With no clamp in reach, since rounding would move values across it and the gradient jumps there.
    experts, (x, ids, weights) = make(name, swiglu_limit=100.0).bfloat16().float(), routed()
    expected = results(experts, "eager", x, ids, weights)
    mixed = results(experts, "moekit", x, ids, weights, torch.autocast(device().type, torch.bfloat16)(experts))
    assert all(each.dtype == torch.float32 for each in mixed.values())
    assert not torch.allclose(mixed["y"], expected["y"], atol=1e-4)
    assert_near(mixed, expected, torch.bfloat16)

    expected = {name: each.clone() for name, each in expected.items()}
    for own_x in (x, x.detach().bfloat16().requires_grad_()):
        actual = results(experts.bfloat16(), "moekit", own_x, ids, weights)
        assert actual["y"].dtype == own_x.dtype
        assert_near(actual, expected, torch.bfloat16)


@pytest.mark.parametrize("name", LAYOUTS)
def test_no_tokens_give_gradients_of_zero(name):
    experts = make(name)
    assert results(experts, "moekit", *routed(0))["y"].shape == (0, HIDDEN)
    assert not any(each.any() for each in gradients(experts).values())


@pytest.mark.parametrize("name", ["MixtralExperts", "ErgoExperts"])
def test_ids_past_the_last_expert_are_skipped_only_under_expert_parallelism(name):
    experts, (x, ids, weights) = make(name), routed()
    expected, beyond = results(experts, "eager", x, ids, weights), ids.masked_fill(ids == EXPERTS, EXPERTS + 5)
    with pytest.raises(ValueError, match=f"but one is {EXPERTS + 5}"):
        results(experts, "moekit", x, beyond, weights)
    experts._is_expert_parallel = True
    poisoned = weights.detach().masked_fill(ids == EXPERTS, torch.nan).requires_grad_()
    assert_near(results(experts, "moekit", x, beyond, poisoned), expected)


@pytest.mark.parametrize("name", ["MixtralExperts", "GptOssExperts"])
def test_weights_are_not_copied(name, monkeypatch):
    register("grouped_mm")
    experts, saved, multiplied, gemm = make(name), [], [], F.grouped_mm
    monkeypatch.setattr(F, "grouped_mm", lambda a, b, **rest: multiplied.append(b) or gemm(a, b, **rest))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        results(experts, "moekit", *routed())
    for tensors in (saved, multiplied):
        stacks = {each.data_ptr() for each in tensors if each.ndim == 3}
        assert stacks == {experts.gate_up_proj.data_ptr(), experts.down_proj.data_ptr()}


@pytest.mark.parametrize(("name", "whole"), [("MixtralExperts", True), ("GptOssExperts", False)])
def test_compiles(name, whole):
    experts = make(name)
    assert_matches_eager(experts, routed(), call=torch.compile(experts, backend="aot_eager", fullgraph=whole))


def test_what_cannot_run_is_refused():
    with pytest.raises(ValueError, match="has trainable parameters"):
        results(make("MixtralExperts", hidden_act="prelu"), "moekit", *routed())

    experts, gain = make("DeepseekV4Experts"), randn(1, grad=True)
    experts._apply_gate = lambda z: gain * z[:, ::2]
    with pytest.raises(ValueError, match="has trainable parameters"):
        results(experts, "moekit", *routed())
    experts._apply_gate = lambda z: z[:, :1]
    with pytest.raises(ValueError, match=r"must turn \[1, 48\] into \[1, 24\], but gives \[1, 1\]"):
        results(experts, "moekit", *routed())
    with pytest.raises(ValueError, match=r"DeepseekV4Experts.gate_up_proj is torch.float8_e4m3fn"):
        results(experts.to(torch.float8_e4m3fn), "moekit", *routed())
