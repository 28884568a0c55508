"""`install`: Megatron builds moekit's layer from its own specs."""

import copy
import dataclasses
import io
import os
import warnings
from contextlib import nullcontext, redirect_stdout
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, get_cuda_rng_tracker
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import experts as stock_experts
from megatron.core.transformer.moe import moe_layer as stock
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.spec_utils import ModuleSpec

from moekit.megatron import MoELayer, Router, announcement, install, latent, swap_moe
from tests.environment import since
from tests.megatron_setup import Training, build_gpt, build_layer, make_config, slow_paths, start, stock_spec
from tests.ranks import device, run_on
from tests.tensors import assert_near, randn
from tests.unit_tests.megatron.te_parts import latent_parts
from tests.unit_tests.megatron.test_gpt import DEEPSEEK, FIELDS
from tests.unit_tests.megatron.test_layer import run
from tests.unit_tests.megatron.test_outside_code import changing, doubled
from tests.unit_tests.megatron.test_specs import spec_with


def printed_by(function):
    announcement.said.clear()
    with redirect_stdout(io.StringIO()) as output:
        function()
    return [line.partition(" | ")[2] for line in output.getvalue().splitlines() if line.startswith("moekit")]


def _from_the_same_seed(layout, fields):
    def build():
        start(**layout, seed=5)
        gpt = build_gpt(make_config(layout["ep"], **FIELDS | fields), ours=False)
        return gpt, [torch.get_rng_state(), *get_cuda_rng_tracker().get_states().values()]

    with install():
        ours, our_streams = build()
    theirs, their_streams = build()
    kinds = [{type(each) for each in gpt.modules() if isinstance(each, stock.MoELayer)} for gpt in (ours, theirs)]
    assert kinds in ([{MoELayer}, {stock.MoELayer}], [set(), set()])
    assert vars(ours.config).keys() == vars(theirs.config).keys()
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))
    assert all(map(torch.equal, our_streams, their_streams))
    trainings = [Training(gpt) for gpt in (ours, theirs)]
    lines = printed_by(lambda: [assert_near(*(each.step(step) for each in trainings)) for step in range(2)])
    assert slow_paths() == []
    return lines


@pytest.mark.parametrize(
    ("layout", "fields", "printer", "dispatcher"),
    [
        ({"ep": 2}, {"mtp_num_layers": 1}, 0, "all-to-all within one node"),
        ({"ep": 1, "tp": 2}, DEEPSEEK | {"use_cpu_initialization": False}, 0, "all-to-all within one node"),
        ({"ep": 1, "pp": 2}, {"moe_layer_freq": [0, 1]}, 1, "local"),
    ],
    ids=["mtp", "drawn on the device", "a dense first stage"],
)
def test_a_model_starts_and_trains_as_stocks_and_one_rank_names_its_parts(layout, fields, printer, dispatcher):
    lines = run_on(2, _from_the_same_seed, layout, fields)
    (line,) = lines.pop(printer)
    assert line.startswith(
        f"router: moekit's | dispatcher: moekit's, {dispatcher} | experts: moekit's, fused | back end"
    )
    assert lines == [[]]


def _latent_weights_are_stocks():
    def build():
        start(seed=5)
        config = make_config(moe_latent_size=6, add_bias_linear=False)
        return build_layer(stock_spec(config), config)

    with mock.patch.object(latent, "te", HAVE_TE=True), latent_parts():  # both layers get the same projections
        theirs = build()
        with install():
            ours = build()
    assert isinstance(ours, MoELayer)
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))


def test_latent_experts_start_as_stocks():
    run_on(1, _latent_weights_are_stocks)


class NegatedRouter(TopKRouter):
    def gating(self, x):
        return -super().gating(x)


class DoubledLinear(ColumnParallelLinear):
    def forward(self, x):
        return doubled(super().forward(x))


class DoubledLayer(stock.MoELayer):
    def postprocess(self, *args):
        return super().postprocess(*args) * 2


def _custom(kind):
    start(2)
    config = make_config(2, add_bias_linear=False, moe_aux_loss_coeff=0.5)
    linears = MLPSubmodules(linear_fc1=DoubledLinear, linear_fc2=RowParallelLinear)
    parts = {
        "router": {"router": NegatedRouter},
        "linear": {"experts": ModuleSpec(stock_experts.SequentialMLP, submodules=linears)},
    }
    spec = spec_with(**parts.get(kind, {}))
    if kind == "subclass":
        spec.submodules.mlp = dataclasses.replace(spec.submodules.mlp, module=DoubledLayer)
    with changing(stock.MoELayer, "combine", lambda y: y * 2) if kind == "patch" else mock.patch.dict({}):
        with install():
            ours = build_layer(spec, config)
        theirs = build_layer(spec, config)
        ours.load_state_dict(theirs.state_dict())
        torch.manual_seed(dist.get_rank())
        x, dy = randn(9, 2, 16), randn(9, 2, 16)
        assert isinstance(ours, MoELayer)
        return printed_by(lambda: assert_near(run(ours, x, dy), run(theirs, x, dy)))


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("router", "router: NegatedRouter, because the spec has its own, NegatedRouter | dispatcher: moekit's"),
        ("linear", "experts: SequentialMLP, because the spec has DoubledLinear"),
        (
            "subclass",
            "moekit's | dispatcher: MoEAlltoAllTokenDispatcher, because the layer is a DoubledLayer | experts: m",
        ),
        ("patch", "dispatcher: MoEAlltoAllTokenDispatcher, because MoELayer.combine is patched"),
    ],
)
def test_a_custom_part_stays_and_the_line_says_why(kind, text):
    (line,), silence = run_on(2, _custom, kind)
    assert text in line
    assert silence == []


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.set_layer_number = inner.set_layer_number

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def _with_a_patched_constructor(entry, router):
    start()
    config = make_config(add_bias_linear=False)
    spec = spec_with(router=router)
    real = stock.MoELayer.__init__

    def constructor(self, *args, **kwargs):
        real(self, *args, **kwargs)
        self.router = Wrapper(self.router)
        self.seen_dispatcher = self.token_dispatcher

    with mock.patch.object(stock.MoELayer, "__init__", constructor):
        theirs = build_layer(spec, config)
        with install() if entry == "install" else nullcontext():
            ours = build_layer(spec if entry == "install" else swap_moe(spec), config)
    assert ours.seen_dispatcher is ours.token_dispatcher
    ours.load_state_dict(theirs.state_dict())
    padding = torch.arange(9, device=device()).expand(2, -1) > 5
    x, dy = (randn(9, 2, 16).masked_fill(padding.T[..., None], 0) for _ in range(2))
    assert_near(run(ours, x, dy, padding_mask=padding), run(theirs, x, dy))


@pytest.mark.parametrize(
    ("entry", "router"), [("install", TopKRouter), ("install", NegatedRouter), ("swap_moe", TopKRouter)]
)
def test_a_patched_constructor_gets_stocks_dispatcher_and_may_wrap_the_router(entry, router):
    run_on(1, _with_a_patched_constructor, entry, router)


def _scope_and_options():
    start()
    config = make_config()
    before = build_layer(stock_spec(config), config)
    with install(backend="grouped_mm", router_bias=False):
        ours = build_layer(stock_spec(config), config)
        assert type(copy.copy(before)) is stock.MoELayer
        assert build_layer(swap_moe(stock_spec(config)), config).router.bias is not None  # its own options
        with install(experts="stock"):
            assert type(build_layer(stock_spec(config), config).experts) is stock_experts.SequentialMLP
    assert type(build_layer(stock_spec(config), config)) is stock.MoELayer
    assert isinstance(ours.router, Router)
    assert ours.router.bias is None
    assert printed_by(lambda: ours(randn(3, 1, 16)))[0].endswith("back end: grouped_mm")
    with (
        changing(stock.MoELayer, "forward", doubled),
        pytest.raises(RuntimeError, match=r"MoELayer\.forward is patched"),
    ):
        ours(randn(3, 1, 16))


def test_options_apply_within_the_block():
    run_on(1, _scope_and_options)


def _warnings_of_an_idle_block():
    with warnings.catch_warnings(record=True, action="always") as caught, mock.patch.dict(os.environ, RANK="0"):
        with install():
            pass
        with pytest.raises(KeyError), install():  # the error says enough
            raise KeyError
    return [str(each.message).partition(",")[0] for each in caught]


def test_a_block_that_builds_no_moe_layer_gets_a_warning():
    assert run_on(1, _warnings_of_an_idle_block) == [["Megatron built no MoE layer in this process"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": "cpu"}, "'backends' is not one of moekit's options, which are router_bias"),
        ({"initial_weights": "mine"}, "initial_weights"),
        *([] if since("0.20") else [({"per_document_loss": True}, "needs megatron-core 0.20")]),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        install(**options)
