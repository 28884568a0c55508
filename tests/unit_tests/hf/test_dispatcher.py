"""Expert parallelism through transformers' own `from_pretrained`, against one process with eager experts."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from moekit.cli.bench.meters import sent_bytes
from moekit.config import DispatchOptions
from moekit.distributed.placement import ExpertPlacement
from moekit.hf import register
from moekit.hf.experts import as_routing, experts_forward, local_experts
from moekit.moe.routed import RoutedExperts
from tests.environment import needs
from tests.ranks import device, run_on
from tests.tensors import assert_near, randn
from tests.unit_tests.hf.families import EXPERTS, HIDDEN, K, some_text, tiny_model, train_step
from tests.unit_tests.token_dispatcher.test_reliability import Shifted

pytestmark = needs("transformers>=5.27")

OWN_BATCHES, ONE_BATCH = {"fsdp_size": 2}, {"tp_size": 2, "tp_plan": {}}


def save(family, folder, **options):
    tiny_model(family, **options).save_pretrained(folder, save_original_format=False)  # which loads faster


def load(folder, experts="moekit", dispatcher="moekit", layout=ONE_BATCH, dtype=torch.float32, **dispatch):
    """The model at EP=2, and the same on this rank alone."""
    register(**dispatch)
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    config = DistributedConfig(ep_size=2, ep_implementation=dispatcher, **layout)
    options = {"experts_implementation": experts, "distributed_config": config}
    spread = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
    alone = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    return spread.train(), alone.to(device()).train()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _train(folder, experts, dispatcher, layout, **dispatch):
    spread, alone = load(folder, experts, dispatcher, layout, **dispatch)
    assert {each.num_experts for name, each in spread.named_modules() if name.endswith(".experts")} == {EXPERTS // 2}
    torch.manual_seed(0)
    text = some_text(2 if layout == OWN_BATCHES else 1)  # seven tokens do not split evenly
    mine = slice(dist.get_rank(), dist.get_rank() + 1) if layout == OWN_BATCHES else slice(None)
    expected, actual = train_step(alone, text), train_step(spread, text[mine])
    expected["logits"] = expected["logits"][mine]
    assert_near({name: whole(each) for name, each in actual.items()}, expected)
    if layout == ONE_BATCH:  # in decoding, one of the ranks has no token to send
        options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        assert_near(*(torch.stack(model.eval().generate(text, **options).logits) for model in (spread, alone)))


@pytest.mark.parametrize(
    ("family", "experts", "dispatcher", "layout"),
    [
        *((family, "moekit", "moekit", OWN_BATCHES) for family in ("mixtral", "deepseek_v3", "gpt_oss")),
        *((family, "moekit", "moekit", ONE_BATCH) for family in ("qwen3_moe", "ergo")),
        ("qwen3_moe", "moekit", "auto", OWN_BATCHES),
        ("gpt_oss", "moekit", "all_reduce", ONE_BATCH),
        ("gpt_oss", "eager", "moekit", OWN_BATCHES),
    ],
)
def test_logits_and_gradients(family, experts, dispatcher, layout, tmp_path):
    save(family, tmp_path)
    run_on(2, _train, tmp_path, experts, dispatcher, layout)


@pytest.mark.parametrize(("family", "layout"), [("gpt_oss", OWN_BATCHES), ("qwen3_moe", ONE_BATCH)])
def test_replicas(family, layout, tmp_path):
    save(family, tmp_path)
    run_on(2, _train, tmp_path, "moekit", "moekit", layout, max_rank_load=1.0, ranks_per_node="auto")


@pytest.mark.parametrize(
    ("experts", "options"),
    [
        ("moekit", {"max_rows_per_pass": 5, "max_rank_load": 1.0}),
        ("eager", {"max_rows_per_pass": 5}),
        ("moekit", {"overlap_chunks": 3, "max_rank_load": 1.0}),
        ("grouped_mm", {"static_dispatch": True}),
    ],
    ids=str,
)
def test_chunks_and_fixed_sizes_which_leave_spare_rows(experts, options, tmp_path):
    save("qwen3_moe", tmp_path)
    run_on(2, _train, tmp_path, experts, "moekit", OWN_BATCHES, **options)


def first_experts(model):
    return model.model.layers[0].mlp.experts


def test_chunks_train_an_adapter_that_has_left_the_experts_by_backward():
    """PEFT's `target_parameters` is such a parametrization."""
    experts = first_experts(tiny_model("qwen3_moe", num_hidden_layers=1)).to(device()).requires_grad_(False)
    shift = randn(1, grad=True)
    x = randn(7, HIDDEN)
    routing = as_routing(randn(7, EXPERTS).topk(K).indices, randn(7, K))
    results = []
    for max_rows in (2, None):
        routed = RoutedExperts(ExpertPlacement(EXPERTS), None, DispatchOptions(max_rows_per_pass=max_rows))
        parametrize.register_parametrization(experts, "down_proj", Shifted(shift))
        y = routed(x, routing, local_experts(experts, partial(experts_forward, experts)))
        parametrize.remove_parametrizations(experts, "down_proj", leave_parametrized=False)
        results.append(torch.autograd.grad(y.square().sum(), shift)[0])
    assert_near(*results)


def _run_experts(folder, experts, ids, dtype=torch.float32):
    """Both ranks hold all tokens. Rank 0 sends the first half, rounded up."""
    torch.manual_seed(0)
    inputs = randn(len(ids), HIDDEN, dtype=dtype), randn(*ids.shape, dtype=dtype)
    results = []
    for module in map(first_experts, load(folder, experts, dtype=dtype)):
        x, weights = (each.clone().requires_grad_() for each in inputs)
        y = module(x, ids.to(device()), weights)
        y.square().sum().backward()
        results.append({"y": y, "x": x.grad, "weights": weights.grad, "down": whole(module.down_proj.grad)})
    assert_near(*results, dtype)


@pytest.mark.parametrize("experts", ["moekit", "grouped_mm"])
def test_a_rank_that_sends_nothing_or_receives_nothing(experts, tmp_path):
    save("qwen3_moe", tmp_path, num_hidden_layers=1)
    for ids in ([[0, 1, 3]], [[4, 5, 7]]):
        run_on(2, _run_experts, tmp_path, experts, torch.tensor(ids))


def test_ids_that_bf16_cannot_hold(tmp_path):
    save("qwen3_moe", tmp_path, num_experts=264, num_local_experts=264, num_hidden_layers=1)
    run_on(2, _run_experts, tmp_path, "moekit", torch.tensor([[256, 3, 262], [260, 258, 1]]), torch.bfloat16)


def _count_bytes(folder):
    experts, tokens = first_experts(load(folder, layout=OWN_BATCHES)[0]), 50
    x, weights = randn(tokens, HIDDEN), randn(tokens, K)
    elsewhere = torch.arange(K, device=device()).expand(tokens, K) + (1 - dist.get_rank()) * EXPERTS // 2
    with torch.no_grad():
        rows = sent_bytes(lambda: experts.forward(x, elsewhere, weights)) / x.nbytes
        with pytest.raises(ValueError, match=f"between 0 and {EXPERTS - 1}"):
            experts.forward(x, elsewhere + EXPERTS, weights)
        quantised = first_experts(load(folder, layout=OWN_BATCHES, dispatch_dtype="fp8")[0])
        assert sent_bytes(lambda: quantised.forward(x, elsewhere, weights)) / x.nbytes < rows - 0.5
        with pytest.raises(ValueError, match="max_rank_load needs moekit's experts"):
            first_experts(load(folder, "eager", max_rank_load=1.0)[0]).forward(x, elsewhere, weights)
    assert 2 < rows < 2.25  # there and back, with the routes and the counts. A copy for each expert would make 2·K


def test_a_token_crosses_once(tmp_path):
    save("qwen3_moe", tmp_path, num_hidden_layers=1)
    run_on(2, _count_bytes, tmp_path)
