"""Recording, replay and statistics on transformers' own MoE models, against those models left alone."""

import copy
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import moekit
from moekit.hf import register
from tests.crossings import exhaustive
from tests.environment import needs
from tests.ranks import device, run_on
from tests.tensors import assert_near, gradients, randn
from tests.unit_tests.hf.families import EXPERTS, FAMILIES, HIDDEN, K, some_text, tiny_model, train_step
from tests.unit_tests.hf.test_dispatcher import ONE_BATCH, OWN_BATCHES, load, save, whole

TOKENS = 14  # of `some_text`
EACH_RULE = ("qwen3_moe", "deepseek_v3", "granitemoe", "gpt_oss", "minimax_m2")
FOLLOWED = [name if name in EACH_RULE else exhaustive(name) for name in FAMILIES if name != "phimoe"]


@pytest.fixture(autouse=True)
def _registered():
    register()


def on_moekit(family, **options):
    model = tiny_model(family, **options)
    model.set_experts_implementation("moekit")
    return model


def blocks_of(model):
    return {name: module for name, module in model.named_modules() if "experts" in dict(module.named_children())}


def router_of(block):
    return block.router if hasattr(block, "router") else block.gate


@contextmanager
def ids_that_reach_the_experts(model):
    seen = {}
    hooks = [
        block.experts.register_forward_pre_hook(lambda _, args, name=name: seen.update({name: args[1]}))
        for name, block in blocks_of(model).items()
    ]
    yield seen
    for hook in hooks:
        hook.remove()


def random_routes(model, tokens=TOKENS):
    return {name: randn(tokens, EXPERTS).topk(K).indices for name in blocks_of(model)}


def loads(recording):
    return {name: ids.flatten().bincount(minlength=EXPERTS) for name, ids in recording.items()}


def collected(model, group=None):
    return {each.name: each.tokens_per_expert for each in moekit.collect_stats(model, group)}


@pytest.mark.parametrize("family", [*FOLLOWED, "phimoe"])
def test_recording_and_statistics_from_the_first_call(family):
    model = on_moekit(family)
    text = some_text()
    with ids_that_reach_the_experts(model) as seen:
        expected = train_step(model, text)
    assert seen
    assert_near(collected(model), loads(seen))
    with moekit.record_routing(model) as recording:
        assert_near(train_step(model, text), expected)
    assert_near(recording, seen)
    assert_near(collected(model), loads(seen))


@pytest.mark.parametrize("family", FOLLOWED)
def test_replay_has_the_familys_own_weights_and_gradients(family):
    model = tiny_model(family)
    text = some_text()
    with ids_that_reach_the_experts(model) as seen:
        expected = train_step(model, text)
    with moekit.replay_routing(model, {name: ids.flip(1).to(torch.uint8) for name, ids in seen.items()}):
        assert_near(train_step(model, text, "moekit"), expected)

    routes = random_routes(model)
    with moekit.replay_routing(model, routes), ids_that_reach_the_experts(model) as seen:
        train_step(model, text)
    assert_near(seen, routes)
    assert all(any(each.grad.any() for each in router_of(block).parameters()) for block in blocks_of(model).values())


def _shares(scores):
    return scores / scores.sum(1, keepdim=True)


# The family, its options, and the weights of the experts `ids` as its paper gives them.
GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
RULES = [
    ("granitemoe", {}, lambda logits, ids: logits.gather(1, ids).softmax(1)),
    ("qwen3_moe", {"norm_topk_prob": False}, lambda logits, ids: logits.softmax(1).gather(1, ids)),
    ("deepseek_v3", GROUPS, lambda logits, ids: 2.5 * _shares(logits.sigmoid().gather(1, ids))),
    (
        "deepseek_v2",
        GROUPS | {"topk_method": "group_limited_greedy"},
        lambda logits, ids: 2.5 * logits.softmax(1).gather(1, ids),
    ),
]


@pytest.mark.parametrize(("family", "options", "rule"), RULES, ids=[each[0] for each in RULES])
def test_weights_of_experts_that_the_router_would_not_choose(family, options, rule):
    model = on_moekit(family, num_hidden_layers=1, **options)
    (block,) = blocks_of(model).values()
    router = router_of(block)
    if hasattr(router, "e_score_correction_bias"):
        router.e_score_correction_bias.normal_()
    x = randn(TOKENS, HIDDEN)
    routes = random_routes(model)
    (ids,) = routes.values()
    with moekit.replay_routing(model, routes):
        (weights,) = (each for each in router(x) if each.is_floating_point() and each.shape == ids.shape)
    expected = rule(x @ router.weight.T, ids)
    assert_near(weights, expected)
    slope = randn(TOKENS, K)
    assert_near(*(torch.autograd.grad(each, router.weight, slope)[0] for each in (weights, expected)))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_batches_in_flight_under_gradient_checkpointing(reentrant):
    plain = on_moekit("qwen3_moe").train()
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batches = [(some_text(), random_routes(plain)) for _ in range(2)]
    for model in (plain, checkpointed):
        loss = model(batches[0][0], labels=batches[0][0], use_cache=False).loss
        for text, routes in batches:
            with moekit.replay_routing(model, routes):
                loss = loss + model(text, labels=text, use_cache=False).loss
        with moekit.replay_routing(model, routes):
            loss.backward()
    assert_near(gradients(checkpointed), gradients(plain))
    assert_near(collected(checkpointed), collected(plain))


def test_under_peft_and_in_a_copy():
    from peft import LoraConfig, get_peft_model

    model = on_moekit("qwen3_moe")
    text = some_text()
    routes = random_routes(model)
    with moekit.replay_routing(model, routes):
        expected = model(text).logits
    moekit.collect_stats(model)
    config = LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj", "gate.weight"])
    adapted = get_peft_model(copy.deepcopy(model), config).get_base_model()
    with moekit.replay_routing(adapted, routes):
        assert_near(adapted(text).logits, expected)
    assert_near(collected(adapted), loads(routes))
    assert not any(each.any() for each in collected(model).values())


def test_other_experts_are_counted_once_asked_for():
    model = tiny_model("mixtral")
    with pytest.warns(UserWarning, match="from now on"):
        moekit.collect_stats(model)
    with ids_that_reach_the_experts(model) as seen, torch.inference_mode():
        model(some_text())
    with warnings.catch_warnings(action="error"):
        assert_near(collected(model), loads(seen))


def test_other_experts_are_counted_where_the_block_chooses_by_itself():
    """As in older versions of transformers, whose routers may return only logits."""
    block = tiny_model("mixtral").model.layers[0].mlp
    block.gate = torch.nn.Sequential(torch.nn.Linear(HIDDEN, EXPERTS)).to(device())
    with pytest.warns(UserWarning, match="from now on"):
        moekit.collect_stats(block)
    x = randn(TOKENS, HIDDEN)
    weights, ids = block.gate(x).topk(K)
    block.experts(x, ids, weights)
    assert_near(collected(block), loads({"": ids}))


@pytest.mark.slow
def test_a_block_that_was_compiled_first():
    torch.compiler.reset()
    model = AutoModelForCausalLM.from_config(tiny_model("qwen3_moe").config, experts_implementation="moekit")
    block = model.to(device()).model.layers[0].mlp
    x = randn(1, TOKENS, HIDDEN)
    whole_graph = torch.compile(block, backend="aot_eager", fullgraph=True)
    whole_graph(x)
    with pytest.warns(UserWarning, match="from now on"):
        moekit.collect_stats(block)
    free = whole_graph(x)
    assert collected(block)[""].sum() == TOKENS * K
    with moekit.replay_routing(block, random_routes(block)):
        assert_near(torch.compile(block, backend="aot_eager")(x), replayed := block(x))
    assert not torch.allclose(replayed, free)
    assert_near(whole_graph(x), free)


def test_refusals():
    with pytest.raises(ValueError, match="cannot follow PhimoeTopKRouter"):
        moekit.replay_routing(tiny_model("phimoe"), {}).__enter__()
    with pytest.raises(ValueError, match="cannot follow Llama4"):
        moekit.collect_stats(tiny_model("llama4_text"))
    model = on_moekit("mixtral").cpu()  # on a GPU the check of the range ends the process
    with pytest.raises(ValueError, match="found none of moekit's routers"):
        moekit.update_expert_bias(model)
    for ids, message in ((torch.full((TOKENS, K), -1), "but one is -1"), (torch.zeros(TOKENS, 2).long(), r"\[14, 3\]")):
        routes = dict.fromkeys(blocks_of(model), ids)
        with pytest.raises(ValueError, match=message), moekit.replay_routing(model, routes):
            model(some_text().cpu())


def _spread(folder, dispatcher, layout):
    spread, alone = load(folder, "moekit", dispatcher, layout)
    torch.manual_seed(0)
    text = some_text()
    rank = dist.get_rank()
    mine = slice(rank, rank + 1) if layout == OWN_BATCHES else slice(None)
    copies = 1 if layout == OWN_BATCHES else 2

    def my_rows(recording):
        return {name: ids.view(2, -1, K)[mine].flatten(0, 1) for name, ids in recording.items()}

    with ids_that_reach_the_experts(alone) as seen:
        train_step(alone, text)
    train_step(spread, text[mine])
    stats = moekit.collect_stats(spread, dist.group.WORLD)
    for each, load_alone in zip(stats, loads(seen).values(), strict=True):
        assert_near(each.tokens_per_expert, copies * load_alone)
        assert_near(each.max_rank_load, 2 * load_alone.view(2, -1).sum(1).max() / load_alone.sum())
        assert (each.bytes_sent is not None) == (dispatcher == "moekit")
    with moekit.record_routing(spread) as recording:
        train_step(spread, text[mine])
    assert_near(recording, my_rows(seen))

    routes = random_routes(alone)
    with moekit.replay_routing(alone, routes):
        expected = train_step(alone, text)
    with moekit.replay_routing(spread, my_rows(routes)):
        actual = train_step(spread, text[mine])
    assert_near({name: whole(each) for name, each in actual.items()}, expected | {"logits": expected["logits"][mine]})


@needs("transformers>=5.27")
@pytest.mark.parametrize(
    ("dispatcher", "layout"),
    [("moekit", OWN_BATCHES), ("auto", OWN_BATCHES), exhaustive("moekit", ONE_BATCH), exhaustive("auto", ONE_BATCH)],
)
def test_under_expert_parallelism(dispatcher, layout, tmp_path):
    save("qwen3_moe", tmp_path)
    run_on(2, _spread, tmp_path, dispatcher, layout)
