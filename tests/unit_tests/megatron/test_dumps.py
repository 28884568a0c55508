"""Megatron's own dumps, metrics and trace record from moekit's layer what they record from stock's."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from moekit.megatron.patching import applied
from tests.environment import needs_megatron
from tests.megatron_setup import SEQUENCE, VOCAB, build_gpt, make_config, slow_paths, start
from tests.ranks import device, run_on
from tests.tensors import assert_near, randn
from tests.unit_tests.megatron.test_layer import both_layers
from tests.unit_tests.megatron.test_outside_code import FIELDS

pytestmark = needs_megatron("0.20")


def both_models():
    start(2)
    fields = {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}
    ours, stock = (build_gpt(make_config(2, **fields, moe_aux_loss_coeff=0.1), ours) for ours in (True, False))
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def step(gpt):
    tokens = torch.randint(VOCAB, (2, SEQUENCE), generator=torch.Generator().manual_seed(dist.get_rank())).to(device())
    gpt(tokens, torch.arange(SEQUENCE, device=device())[None], None).square().sum().backward()


def only_classes(module):
    """Without Transformer Engine, some of the classes whose activations and gradients are to be saved are None."""
    yield module, "LINEAR_TYPES", tuple(each for each in module.LINEAR_TYPES if isinstance(each, type))


def _dumps():
    from megatron.training import activation_logging, dgrad_logging

    found = []
    for gpt in both_models():
        activations, gradients = activation_logging.ActivationLogger(""), dgrad_logging.DataGradLogger("")
        with applied(only_classes(activation_logging), only_classes(dgrad_logging)):
            activations.register_activation_hooks([gpt])
            gradients.register_hooks([gpt])
        step(gpt)
        dumps = {"activation": activations._activations_state_dict, "gradient": gradients._dgrads_state_dict}
        found.append(
            {
                f"{kind} {name}": torch.zeros(()) if value is None else value
                for kind, dump in dumps.items()
                for name, value in sorted(dump["model_chunk0"].items())
                if ".mlp." in name
            }
        )
    assert_near(*found)
    return len(found[0])


def test_activations_and_their_gradients():
    per_layer = 4 * 2 * 4 + 5 + 2  # of the experts' linears, and of the router's call and of its backward
    assert run_on(2, _dumps) == [2 * per_layer] * 2


def _trace(folder):
    from megatron.core.transformer.moe.router_trace import RouterTracer

    records = []
    for index, gpt in enumerate(both_models()):
        out = Path(folder, f"{index}-{dist.get_rank()}")
        tracer = RouterTracer(str(out), max_steps=5, rank=dist.get_rank(), training_mode=True)
        tracer.register_hooks(gpt)
        step(gpt)
        tracer.advance_step()
        tracer.flush()
        records.append([json.loads(line) for file in out.glob("*.jsonl") for line in file.read_text().splitlines()])
    assert records[0] == records[1]
    return len(records[0])


def test_the_routing_trace(tmp_path):
    assert run_on(2, _trace, str(tmp_path)) == [2, 2]


def _observations(padded):
    from megatron.core.tensor_observation import capture_tensor_observations

    layers = both_layers(1, FIELDS)
    x = randn(9, 2, 16)
    mask = torch.arange(18, device=device()).view(2, 9) % 4 == 0 if padded else None
    tensors, dims = [{}, {}], [[], []]
    for layer, own_tensors, own_dims in zip(layers, tensors, dims, strict=True):

        def observe(owner, name, kind, tensor, *axes, layer=layer, own_tensors=own_tensors, own_dims=own_dims):
            own_tensors[name] = tensor
            own_dims.append((owner is layer.router, kind, axes))

        with capture_tensor_observations(observe, frozenset({"router_logits", "router_scores", "router_diagnostics"})):
            layer(x, padding_mask=mask)
    assert_near(*tensors)
    assert dims[0] == dims[1]
    assert slow_paths() == []
    return len(dims[0])


@pytest.mark.parametrize("padded", [False, True])
def test_the_router_metrics(padded):
    assert run_on(1, _observations, padded) == [3]
