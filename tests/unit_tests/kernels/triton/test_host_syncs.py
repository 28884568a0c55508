"""A whole layer on tensors that have shapes and no values, so that any wait for the device raises."""

import pytest
import torch
import triton
from torch._library.custom_ops import OPDEFS
from triton.runtime.interpreter import InterpretedFunction

import moekit
from moekit.kernels import backends
from moekit.torch_internals import TorchDispatchMode, tree_leaves

META = torch.device("meta")


class InsideOurOps(TorchDispatchMode):
    """Runs the bodies of moekit's ops, which tracing would skip, and refuses blocking copies from the host."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "moekit":
            with self:
                return OPDEFS[op.name()]._init_fn(*args, **kwargs)
        result = op(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, result)) if isinstance(each, torch.Tensor)]
        if op is torch.ops.aten.mul.Tensor:  # which hands a scalar on the host to its kernel as an argument
            tensors = [each for each in tensors if each.ndim or not each.is_cpu]
        devices = {each.device for each in tensors}
        assert len(devices) < 2 or kwargs.get("non_blocking"), f"{op} waits for a copy"
        return result


@pytest.fixture
def launched(monkeypatch):
    names = set()
    monkeypatch.setattr(backends, "why_no_triton", lambda device: None)
    for kind in (triton.JITFunction, InterpretedFunction):
        monkeypatch.setattr(kind, "run", lambda kernel, *_, **__: names.add(kernel.fn.__name__))
    backends.forget_choices()
    yield names
    backends.forget_choices()


LIMIT = {"moe_router_num_groups": 2, "moe_router_group_topk": 1, "moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.1}
QUANTILES = {"moe_router_load_balancing_type": "quantile_balancing", "moe_router_score_function": "sigmoid"}


def on_meta(backend, fields):
    config = moekit.MoEConfig(hidden_size=16, num_moe_experts=4, moe_ffn_hidden_size=8, backend=backend, **fields)
    layer = moekit.MoELayer(config, layer_number=1).to(META, torch.bfloat16)
    layer.router.router_parts.statistics.move_to(META)  # as they would follow it to a GPU
    layer.router.router_parts.balancer.move_to(META)
    for name, value in vars(layer.router).items():
        if isinstance(value, torch.Tensor):
            setattr(layer.router, name, value.to(META))
    return layer


def train(backend):
    layer = on_meta(backend, LIMIT)
    x = torch.empty(7, 16, dtype=torch.bfloat16, device=META, requires_grad=True)
    with InsideOurOps():
        y = layer(x, torch.empty(7, dtype=torch.bool, device=META))
        ids, weights = layer.router.route(y)
        per_expert = [list(each) for each in layer.experts.parameters()]
        moekit.expert_mlp(y, ids, weights, *per_expert, activation="gelu", backend=backend).sum().backward()
    return [x.grad, *(each.grad for each in layer.parameters())]


@pytest.mark.parametrize(("backend", "kernels"), [("triton", 13), ("grouped_mm", 0)])
def test_nothing_waits_for_the_device(backend, kernels, launched):
    assert all(gradient.is_meta for gradient in train(backend))
    assert len(launched) == kernels


@pytest.mark.parametrize(
    "fields",
    [
        QUANTILES,
        QUANTILES | {"moe_router_quantile_balancing_estimation_scope": "global_batch"},
        {"moe_num_hash_layers": 1, "hash_moe_vocab_size": 9, "moe_latent_size": 8},
        {"moe_ep_invariant_combine": True},
    ],
    ids=["micro-batch quantiles", "global quantiles", "hash and latent", "the same bits"],
)
def test_nor_do_the_newer_options(fields, launched):
    layer = on_meta("triton", fields)
    x = torch.empty(7, 16, dtype=torch.bfloat16, device=META)
    ids = torch.empty(7, dtype=torch.int64, device=META)
    with InsideOurOps():
        layer(x, ids.bool(), input_ids=ids).sum().backward()
        moekit.update_expert_bias(layer)
    assert layer.router.weight.grad.is_meta


def test_a_back_end_that_reads_the_group_sizes_is_caught():
    with pytest.raises(NotImplementedError, match="meta tensor"):
        train("cpu")
