"""`add_lora` against plain wrappers on stock's linears."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing

from moekit.megatron import add_lora, merge_lora, swap_moe
from tests.megatron_setup import Training, build_gpt, build_layer, make_config, slow_paths, start, stock_spec
from tests.ranks import device, run_on
from tests.tensors import assert_near, randn
from tests.unit_tests.megatron.test_layer import both_layers, run
from tests.unit_tests.megatron.test_specs import te_grouped_spec

GATED = {"gated_linear_unit": True, "activation_func": "silu", "add_bias_linear": False}
RANK, ALPHA = 3, 5
FULL = {"recompute_granularity": "full", "recompute_num_layers": 1}


class Adapted(torch.nn.Module):
    def __init__(self, base, a, b, scale=1.0):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.a, self.b = (torch.nn.Parameter(each.detach().clone()) for each in (a, b))
        self.scale = scale

    def forward(self, x):
        y, bias = self.base(x)
        return y + x @ self.a.T @ self.b.T * self.scale, bias


def add_trained_lora(layer):
    """With the same values in any layout."""
    add_lora(layer, RANK, ALPHA)
    lora, placement = layer.experts.lora, layer.experts.placement
    generator = torch.Generator().manual_seed(0)
    for parameter, slices in ((lora.fc1_b, placement.tp_size), (lora.fc2_b, 1)):
        shape = [placement.num_experts, *parameter.shape[1:]]
        shape[2] *= slices
        whole = torch.randn(shape, generator=generator)[list(placement.local_experts)]
        parameter.data.copy_(whole.chunk(slices, 2)[placement.tp_rank % slices] * 0.3)
    return lora


def _beside_wrappers(ep, fields, layout, hooked, options):
    ours, stock = both_layers(ep, fields, layout=layout, **options)
    torch.manual_seed(0)
    lora = add_trained_lora(ours)
    for index, expert in enumerate(stock.experts.local_experts):
        expert.linear_fc1 = Adapted(expert.linear_fc1, lora.fc1_a[index], lora.fc1_b[index].flatten(0, 1), ALPHA / RANK)
        expert.linear_fc2 = Adapted(expert.linear_fc2, lora.fc2_a[index], lora.fc2_b[index], ALPHA / RANK)
    if hooked:
        ours.experts.local_experts[0].linear_fc1.register_forward_hook(lambda *_: None)
    torch.manual_seed(dist.get_rank())
    x, dy = randn(9, 2, 16), randn(9, 2, 16)
    actual, theirs = run(ours, x, dy), run(stock, x, dy)

    expected = {name: each for name, each in theirs.items() if not name.startswith("experts")}
    for name, parameter in lora.named_parameters():
        parts = [getattr(getattr(each, f"linear_{name[:3]}"), name[-1]).grad for each in stock.experts.local_experts]
        expected[f"experts.lora.{name}"] = torch.stack(parts).view_as(parameter)
        if name in ("fc1_a", "fc2_b"):  # each slice of an expert has a part of these
            dist.all_reduce(expected[f"experts.lora.{name}"], group=ours.groups.expt_tp)
    assert_near(dict(sorted(actual.items())), dict(sorted(expected.items())))
    assert len(slow_paths()) == hooked

    merge_lora(ours)
    assert_near(ours(x)[0], actual["y"])
    assert all(each.requires_grad for each in ours.parameters())
    build_layer(stock_spec(ours.config), ours.config).load_state_dict(ours.state_dict())


@pytest.mark.parametrize(
    ("ep", "fields", "layout", "hooked", "options"),
    [
        (2, GATED, {}, False, {}),
        (2, {}, {}, True, {}),
        (1, GATED, {"etp": 2}, False, {}),
        (2, GATED, {}, False, {"max_rows_per_pass": 7}),
        (2, GATED, {}, False, {"overlap_chunks": 2}),
        (2, GATED, {}, False, {"max_rank_load": 1.0}),
        (2, GATED, {}, False, {"dispatcher": "stock"}),
    ],
    ids=["fused", "with a hook and biases", "expert tp", "chunks", "overlap", "replicas", "stock's dispatcher"],
)
def test_outputs_and_gradients_are_a_plain_wrappers_and_merging_keeps_the_output(ep, fields, layout, hooked, options):
    run_on(2, _beside_wrappers, ep, fields, layout, hooked, options)


def _grouped_with_and_without_a_hook():
    start()
    layer = build_layer(swap_moe(te_grouped_spec()), make_config())
    add_trained_lora(layer)
    x, dy = randn(9, 2, 16), randn(9, 2, 16)
    fused = run(layer, x, dy)
    layer.zero_grad()
    layer.experts.linear_fc2.register_forward_hook(lambda *_: None)
    assert_near(run(layer, x, dy), fused)
    return len(slow_paths())


def test_grouped_linears_keep_the_adapters_under_a_hook():
    assert run_on(1, _grouped_with_and_without_a_hook) == [1]


def _train(ep, etp, save=None, load=None):
    """The gradient's norms of two steps, from the same model and batches in any layout."""
    start(ep, etp=etp, seed=3)
    gpt = build_gpt(make_config(ep, **GATED | {"activation_func": F.silu}), True).requires_grad_(False)
    add_lora([gpt], RANK)
    if load:
        gpt.load_state_dict(dist_checkpointing.load(gpt.sharded_state_dict(), load, strict="raise_all"))
    training = Training(gpt, distributed_optimizer=True, overlap=True)
    frozen = {name: each.clone() for name, each in gpt.named_parameters() if "lora" not in name}
    norms = [training.step(step)["grad_norm"] for step in range(2)]
    assert all(torch.equal(gpt.get_parameter(name), each) for name, each in frozen.items())
    if save:
        training.models[0].disable_forward_pre_hook()
        dist_checkpointing.save(gpt.sharded_state_dict(), save)
    return norms


def _in_three_layouts(folder):
    fresh = _train(2, 1, save=folder)
    resumed = [_train(*layout, load=folder) for layout in ((2, 1), (1, 2), (1, 1))]
    assert_near(_train(1, 2), fresh)
    assert_near(resumed[1:], resumed[:1] * 2)
    assert abs(resumed[0][0] - fresh[0]) > 1e-3 * fresh[0]


def test_adapters_train_under_ddp_and_reshard_in_a_checkpoint(tmp_path):
    run_on(2, _in_three_layouts, str(tmp_path))


def _resumed_with_only_adapters(folder):
    def build():
        start(2, seed=3)
        gpt = build_gpt(make_config(2), True).requires_grad_(False)
        add_lora(gpt, RANK)
        return Training(gpt, distributed_optimizer=True)

    def state_of(training, **options):
        model = training.gpt.sharded_state_dict()
        metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
        return {"model": model, "optimizer": training.optimizer.sharded_state_dict(model, metadata=metadata, **options)}

    first = build()
    first.step(0)
    dist_checkpointing.save(state_of(first), folder)
    expected = [first.step(step)["grad_norm"] for step in (1, 2, 3)]
    second = build()
    state = dist_checkpointing.load(state_of(second, is_loading=True), folder)
    second.gpt.load_state_dict(state["model"])
    second.optimizer.load_state_dict(state["optimizer"])
    assert_near([second.step(step)["grad_norm"] for step in (1, 2, 3)], expected)


def test_a_distributed_optimizer_that_has_only_adapters_resumes(tmp_path):
    run_on(2, _resumed_with_only_adapters, str(tmp_path))


def _adapter_gradients(recompute, pp):
    start(pp=pp)
    gpt = build_gpt(make_config(num_layers=4, **recompute), True).requires_grad_(False)
    for layer in gpt.decoder.layers:  # which leaves add_lora no way to the block around them
        add_trained_lora(layer.mlp)
    Training(gpt).backward(0)
    return {name: each.main_grad for name, each in gpt.named_parameters() if each.requires_grad}


def _with_and_without_recompute(recompute, pp):
    expected = _adapter_gradients({}, pp)
    assert all(each.any() for each in expected.values())
    assert_near(_adapter_gradients(recompute, pp), expected)


@pytest.mark.parametrize(
    ("recompute", "pp"),
    [
        (FULL | {"recompute_method": "uniform"}, 1),
        (FULL | {"recompute_method": "uniform"}, 2),
        (FULL | {"recompute_method": "block"}, 2),
        ({"recompute_granularity": "selective", "recompute_modules": ["moe", "core_attn"]}, 2),
    ],
)
def test_adapters_in_a_frozen_model_get_their_gradients_under_recompute(recompute, pp):
    run_on(2, _with_and_without_recompute, recompute, pp)


def _adapted(ep=1, pp=1, **alpha):
    """With PP, the first stage is dense."""
    start(ep, pp)
    gpt = build_gpt(make_config(ep, moe_layer_freq=[0, 1]), True)
    if alpha:
        add_lora(gpt, RANK, **alpha)
    return gpt


def _without_alpha(state):
    """As adapters were first saved."""
    return {key: each for key, each in state.items() if not key.endswith("lora.alpha")}


def _alpha_in_checkpoints(folders):
    tokens = torch.arange(8, device=device())[None]
    saved = _adapted(alpha=32)
    for name, parameter in saved.named_parameters():
        if name.endswith("_b"):
            parameter.data.normal_(std=0.3)
    expected = saved(tokens, tokens, None)
    new, old, staged = folders
    dist_checkpointing.save(saved.sharded_state_dict(), new)
    dist_checkpointing.save(_without_alpha(saved.sharded_state_dict()), old)
    state = saved.state_dict()

    def load(gpt, source, **options):
        if isinstance(source, str):
            source = dist_checkpointing.load(gpt.sharded_state_dict(), source, **options)
        gpt.load_state_dict(source, strict=bool(options))  # as Megatron's loop does on its second try
        return gpt

    for source, alpha in ((new, 32), (new, None), (state, None), (old, 32), (_without_alpha(state), 32)):
        assert_near(load(_adapted(alpha=alpha), source, strict="raise_all")(tokens, tokens, None), expected)
    for source in (new, state):
        with pytest.raises(ValueError, match="saved with alpha=32, and add_lora was given alpha=8"):
            load(_adapted(alpha=8), source)
    for source in (old, _without_alpha(state)):
        with pytest.raises(ValueError, match="saved without their alpha"):
            load(_adapted(alpha=None), source)
    for source in (new, old, state):
        with pytest.raises(ValueError, match=r"adapters in decoder.layers.1.mlp.experts.*Call add_lora"):
            load(_adapted(), source)
    _, left, _ = dist_checkpointing.load(_adapted().sharded_state_dict(), new, strict="return_all")
    assert len(left) == 5

    dist_checkpointing.save(load(_adapted(pp=2, alpha=None), new).sharded_state_dict(), staged)
    assert_near(load(_adapted(ep=2, alpha=None), staged)(tokens, tokens, None), expected)


def test_adapters_load_with_their_own_alpha_and_are_never_discarded(tmp_path_factory):
    run_on(2, _alpha_in_checkpoints, [str(tmp_path_factory.mktemp("lora")) for _ in range(3)])


def _refusals():
    ours, stock = both_layers(1, {})
    for call, message in (
        (lambda: add_lora(stock, 2), "needs moekit's fused experts"),
        (lambda: add_lora(torch.nn.Linear(1, 1), 2), "no MoE layer"),
        (lambda: add_lora(ours, 0), "rank"),
        (lambda: add_lora(ours, 2, float("nan")), "alpha must be a positive number"),
        (lambda: merge_lora(ours), "no adapters"),
        (lambda: [add_lora(ours, 2), add_lora(ours, 2)], "has adapters already"),
        (lambda: add_lora(Training(build_gpt(make_config(), True)).models, 2), "before wrapping the model in DDP"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_refusals_name_their_cause():
    run_on(1, _refusals)
