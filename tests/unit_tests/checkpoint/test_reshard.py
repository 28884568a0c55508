"""Resharding the per-rank format, against checkpoints that plain torch lays out."""

import itertools
import shutil

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from moekit import checkpoint
from tests.unit_tests.checkpoint.files import TRACKER, Model, assert_same, load, random_model, save, states

pytestmark = pytest.mark.any_version


def _filled(*values, shape=(1, 1)):
    return torch.stack([torch.full(shape, float(value)) for value in values])


def _experts_model():
    """Expert e has the weight e + 1, and the moments 10 + e and 20 + e."""
    experts = [{"linear_fc2.weight": _filled(e + 1, 10 + e, 20 + e)} for e in range(4)]
    return Model([{"mlp.router.weight": torch.zeros(3, 4, 1), "experts": experts}])


def test_no_expert_is_lost(tmp_path, refusal):
    ranks = states(_experts_model(), optimizer=False)
    checkpoint.reshard(save(tmp_path / "a", ranks), tmp_path / "b", ep=2)
    found = [
        [w.item() for key, w in state["model"].items() if "experts" in key] for state in load(tmp_path / "b").values()
    ]
    assert found == [[1, 2], [3, 4]]

    for lost in (2, 3):
        ranks = states(_experts_model(), optimizer=False)
        del ranks["mp_rank_00"]["model"][f"decoder.layers.0.mlp.experts.local_experts.{lost}.linear_fc2.weight"]
        error = refusal("reshard", save(tmp_path / f"without{lost}", ranks), tmp_path / "c", "--ep", 2)
        assert f"lacks decoder.layers.0.mlp.experts.{lost}.linear_fc2.weight" in error


def test_gate_and_up_rows_stay_paired(tmp_path):
    rows = torch.tensor([0.0, 1, 2, 3, 10, 11, 12, 13])[:, None]
    layer = {
        "mlp.linear_fc1.weight": torch.stack([rows, rows + 100, rows + 200]),
        "mlp.linear_fc2.weight": torch.zeros(3, 1, 4),
    }
    checkpoint.reshard(save(tmp_path / "a", states(Model([layer]))), tmp_path / "b", tp=2)
    for state, expected in zip(load(tmp_path / "b").values(), ([0, 1, 10, 11], [2, 3, 12, 13]), strict=True):
        moments = state["optimizer"]["state"][0]
        assert state["model"]["decoder.layers.0.mlp.linear_fc1.weight"].flatten().tolist() == expected
        assert (moments["exp_avg"] - 100).flatten().tolist() == expected
        assert (moments["exp_avg_sq"] - 200).flatten().tolist() == expected


def test_optimizer_state_follows_its_expert(tmp_path):
    model = _experts_model()
    for expert in model.layers[0]["experts"]:
        expert["linear_fc2.weight"][0] -= 1
    checkpoint.reshard(save(tmp_path / "a", states(model, ep=2)), tmp_path / "b", ep=4)
    state = load(tmp_path / "b")["mp_rank_00_003"]
    assert state["model"]["decoder.layers.0.mlp.experts.local_experts.0.linear_fc2.weight"].item() == 3
    own = state["optimizer"][1]["state"]
    assert {key: value.item() for key, value in own[0].items()} == {"exp_avg": 13, "exp_avg_sq": 23, "step": 7}
    assert list(own) == [0]


def test_uneven_stages(tmp_path, command, refusal):
    model = Model([{"input_layernorm.weight": _filled(n, 0, 0, shape=(1,))} for n in range(7)])
    source = save(tmp_path / "a", states(model, [3, 2, 2], nested=True, optimizer=False))
    assert command("reshard", source, tmp_path / "b", "--stage-layers", "1,4,2")[0] == 0
    found = load(tmp_path / "b").values()
    assert [[w.item() for w in each["model"]["language_model"]["encoder"].values()] for each in found] == [
        [0],
        [1, 2, 3, 4],
        [5, 6],
    ]
    assert {each["args"].pipeline_model_parallel_blocks for each in found} == {"1,4,2"}
    assert "places 6 layers, but the model has 7" in refusal(
        "reshard", source, tmp_path / "c", "--stage-layers", "2,2,2"
    )


@pytest.mark.slow
def test_all_1024_repartitions_of_six_layers(tmp_path):
    """Of a fork's nested, tied model, whose layers hold a tensor that no rule knows."""
    ends = random_model(layers=0)
    del ends.first["position_embeddings.weight"]
    model = Model([{"gate.conv.weight": torch.randn(3, 2, 2)} for _ in range(6)], ends.first, ends.last)
    cuts = [(0, *inner, 6) for count in range(6) for inner in itertools.combinations(range(1, 6), count)]
    partitions = [[end - start for start, end in itertools.pairwise(each)] for each in cuts]
    expected = [states(model, stages, nested=True, optimizer=False) for stages in partitions]
    sources = [save(tmp_path / str(index), ranks) for index, ranks in enumerate(expected)]
    assert len(sources) ** 2 == 1024
    for stages, ranks in zip(partitions, expected, strict=True):
        checked = []
        for source in sources:
            checkpoint.reshard(source, tmp_path / "out", stage_layers=stages)
            files = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}
            if files not in checked:  # bytes that torch has loaded once need no second loading
                assert_same(load(tmp_path / "out"), ranks)
                checked.append(files)
            shutil.rmtree(tmp_path / "out")


@st.composite
def _layouts(draw, has_experts):
    stages, virtual = draw(st.sampled_from([([4], 1), ([2, 2], 1), ([3, 1], 1), ([1, 2, 1], 1), ([1] * 4, 2)]))
    tp = draw(st.sampled_from([1, 2, 4]))
    ep, etp = (draw(st.sampled_from([1, 2, 4])), draw(st.sampled_from([1, tp]))) if has_experts else (1, tp)
    return {"stages": stages, "virtual": virtual, "tp": tp, "ep": ep if tp * ep < 8 else 1, "etp": etp}


def _options(layout):
    return {
        {"stages": "stage_layers", "virtual": "virtual_stages"}.get(key, key): value for key, value in layout.items()
    }


@settings(max_examples=12)
@given(st.data(), st.sampled_from(["experts", "experts", "dense", "nested"]), st.booleans(), st.booleans())
def test_any_layout_to_any_other_and_back(tmp_path_factory, data, kind, tied, gated):
    """Weights, moments, steps and arguments. The way back is through torch_dist, if the optimizer is recent enough."""
    folder, nested = tmp_path_factory.mktemp("layouts"), kind == "nested"
    model = random_model(experts=2 * (kind == "experts"), tied=tied, gated=gated)
    first, second = (data.draw(_layouts(kind == "experts")) for _ in range(2))
    first["ep"], second["ep"] = min(first["ep"], 2), min(second["ep"], 2)
    ranks = states(model, **first, nested=nested)
    checkpoint.reshard(save(folder / "a", ranks), folder / "b", **_options(second))
    assert_same(load(folder / "b"), states(model, **second, nested=nested))
    if not nested:
        checkpoint.convert(folder / "b", folder / "c", "torch_dist")
    checkpoint.convert(folder / ("b" if nested else "c"), folder / "d", "torch", **_options(first))
    assert_same(load(folder / "d"), ranks)


@pytest.mark.parametrize("layout", [{"stages": [2, 2]}, {"ep": 2}], ids=["pp", "ep"])
def test_without_arguments_the_files_show_the_layout(tmp_path, layout):
    """mp_rank_00_001 could be either."""
    model = random_model()
    without = {name: state | {"args": None} for name, state in states(model, **layout).items()}
    plan = checkpoint.reshard(save(tmp_path / "a", without), tmp_path / "b", pp=1, ep=1)
    written = load(tmp_path / "b")["mp_rank_00"]
    own = written.pop("moekit_args")
    assert (own["version"], own["args"]["pipeline_model_parallel_size"]) == (1, 1)
    assert_same(written, states(model)["mp_rank_00"] | {"args": None})
    assert "the folders decide" in plan.notes[0]


def test_a_forks_tensor_needs_its_axis_only_when_tp_changes(tmp_path, command, refusal):
    model = random_model(experts=0)
    for layer in model.layers:
        layer |= {"gate.rows": torch.randn(3, 4, 2), "gate.scale": torch.randn(3, 4)}
    source, out = save(tmp_path / "a", states(model, [3, 1], tp=2, nested=True)), tmp_path / "out"
    checkpoint.reshard(source, tmp_path / "b", pp=2)
    assert_same(load(tmp_path / "b"), states(model, [2, 2], tp=2, nested=True))

    assert "share decoder.layers.0.gate.rows. Give its axis, as in --split gate.rows=0" in refusal(
        "reshard", source, out, "--tp", 4
    )
    assert "gate.rows" in refusal("convert", source, out, "--to", "torch_dist")
    assert "matches no tensor" in refusal("reshard", source, out, "--split", "gate.row=0")
    assert "copies of decoder.layers.0.gate.rows hold different" in refusal(
        "reshard", source, out, "--split", "gate.*=none"
    )
    assert command("reshard", source, out, "--tp", 4, "--split", "gate.rows=0", "--split", "scale=none")[0] == 0
    assert_same(load(out), states(model, [3, 1], tp=4, nested=True))


def test_a_tensor_of_all_of_a_ranks_experts_moves_only_with_its_layer(tmp_path, refusal):
    ranks = states(random_model(2, num_experts=4), ep=2, optimizer=False)
    for index, state in enumerate(ranks.values()):
        state["model"] = {key: value for key, value in state["model"].items() if "local_experts" not in key}
        state["model"] |= {
            f"decoder.layers.{n}.mlp.experts.weight1": torch.full((4, 8), 10.0 * n + index) for n in (0, 1)
        }
    checkpoint.reshard(save(tmp_path / "a", ranks), tmp_path / "b", pp=2)
    found = [state["model"]["decoder.layers.0.mlp.experts.weight1"][0, 0] for state in load(tmp_path / "b").values()]
    assert found == [0, 1, 10, 11]
    assert "experts.weight1 holds all of a rank's experts" in refusal(
        "reshard", tmp_path / "a", tmp_path / "c", "--ep", 4
    )


def test_transformer_engines_names_and_order_are_kept(tmp_path):
    """Its grouped experts lie layer by layer, not expert by expert, and the optimizer goes by that order."""

    def ranks(ep):
        result = states(model, ep=ep)
        for state in result.values():
            count, old, block = 4 // ep, list(state["model"]), "decoder.layers.0.mlp.experts"
            keys = [key for key in old if "experts" not in key or key.endswith("0.linear_fc1.weight")]
            moved = {
                f"{block}.{linear}.weight{e}": f"{block}.local_experts.{e}.{linear}.weight"
                for linear in ("linear_fc1", "linear_fc2")
                for e in range(count)
            }
            state["model"] = {keys[0]: state["model"][keys[0]]} | {
                new: state["model"][key] for new, key in moved.items()
            }
            own = state["optimizer"][1]["state"]
            state["optimizer"][1]["state"] = {new: own[old.index(key) - 1] for new, key in enumerate(moved.values())}
        return result

    experts = [{"linear_fc1.weight": torch.randn(3, 8, 4), "linear_fc2.weight": torch.randn(3, 4, 4)} for _ in range(4)]
    style = {"transformer_impl": "transformer_engine", "moe_grouped_gemm": True}
    model = Model([{"mlp.router.weight": torch.randn(3, 4, 4), "experts": experts}], args=style)
    checkpoint.reshard(save(tmp_path / "a", ranks(4)), tmp_path / "b", ep=2)
    assert_same(load(tmp_path / "b"), ranks(2))
    checkpoint.convert(tmp_path / "a", tmp_path / "c", "torch_dist")
    checkpoint.convert(tmp_path / "c", tmp_path / "d", "torch", ep=2)
    found = load(tmp_path / "d")
    for state in found.values():
        assert state["model"].pop("decoder.layers.0.mlp.experts.linear_fc1._extra_state") is None
    assert_same(found, ranks(2))


def test_a_nested_model_gets_megatron_cores_names_in_torch_dist(tmp_path):
    model = random_model(3, experts=0)
    source = save(tmp_path / "a", states(model, [2, 1], tp=2, nested=True, optimizer=False))
    checkpoint.convert(source, tmp_path / "b", "torch_dist")
    checkpoint.convert(tmp_path / "b", tmp_path / "c", "torch")
    assert_same(load(tmp_path / "c"), states(model, [2, 1], tp=2, optimizer=False))


def test_a_tensor_outside_the_layers_stays_with_its_end_of_the_model(tmp_path, refusal):
    ranks = states(random_model(3, experts=0), [2, 1], optimizer=False)
    ranks["mp_rank_00_001"]["model"]["value_head.weight"] = torch.ones(2)
    checkpoint.reshard(save(tmp_path / "a", ranks), tmp_path / "b", pp=3)
    assert ["value_head.weight" in state["model"] for state in load(tmp_path / "b").values()] == [False, False, True]
    checkpoint.reshard(tmp_path / "b", tmp_path / "c", pp=1)
    assert "value_head.weight is in no layer" in refusal("reshard", tmp_path / "c", tmp_path / "d", "--pp", 3)
    ranks["mp_rank_00_000"]["model"]["mtp.layers.0.enorm.weight"] = torch.ones(2)
    assert "mtp.layers.0.enorm.weight is on stage 0" in refusal("inspect", save(tmp_path / "e", ranks))


def test_version_0_has_queries_keys_and_values_apart_in_each_shard(tmp_path):
    qkv = torch.arange(6.0)[:, None].expand(3, 6, 1)
    ranks = states(Model([{"self_attention.linear_qkv.weight": qkv}]), nested=True, optimizer=False)
    checkpoint.reshard(
        save(tmp_path / "a", {"mp_rank_00": ranks["mp_rank_00"] | {"checkpoint_version": 0}}), tmp_path / "b", tp=2
    )
    encoders = [state["model"]["language_model"]["encoder"] for state in load(tmp_path / "b").values()]
    assert [each["layers.0.self_attention.query_key_value.weight"].flatten().tolist() for each in encoders] == [
        [0, 2, 4],
        [1, 3, 5],
    ]


def test_the_flat_buffers_of_2023(tmp_path, refusal):
    """Unnamed, in reverse order, and padded at the end for the data-parallel ranks."""

    def flat(stages, stage):
        ends = [0, *itertools.accumulate(stages)]
        own = [*(model.first.values() if stage == 0 else ())]
        own += [stacked for layer in model.layers[ends[stage] : ends[stage + 1]] for stacked in layer.values()]
        own += [*model.last.values(), model.first["word_embeddings.weight"]] if stage == len(stages) - 1 else []
        return dict(
            zip(("param", "exp_avg", "exp_avg_sq"), torch.cat([x.flatten(1) for x in own[::-1]], 1), strict=True)
        )

    def write(root, scramble):
        groups = {"optimizer": {"param_groups": [{"wd_mult": 1.0, "step": 7}, {"wd_mult": 0.0, "step": 7}]}}
        save(root, {name: state | {"optimizer": groups} for name, state in states(model, [3, 1], nested=True).items()})
        for stage in (0, 1):
            padded = {key: torch.cat([scramble(values), torch.zeros(5)]) for key, values in flat([3, 1], stage).items()}
            torch.save({0: {torch.float32: padded}}, root / f"iter_0000007/mp_rank_00_00{stage}/distrib_optim.pt")
        return root

    model = random_model(experts=0)
    checkpoint.reshard(write(tmp_path / "a", lambda values: values), tmp_path / "b", stage_layers=[1, 1, 2])
    for stage, saved in enumerate(load(tmp_path / "b", "distrib_optim.pt").values()):
        for key, expected in flat([1, 1, 2], stage).items():
            found = saved[0][torch.float32][key]
            assert torch.equal(found[: len(expected)], expected)
            assert len(found) % 1024 == 0
            assert not found[len(expected) :].any()
    assert checkpoint.read(tmp_path / "b").optimizer.steps_taken == 7
    error = refusal("reshard", write(tmp_path / "c", lambda values: values.flip(0)), tmp_path / "d", "--pp", 1)
    assert "master copy of decoder.layers.2.mlp.linear_fc2.weight should be, it has other values" in error


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["param_groups"][0]["params"].pop(), "Some may be frozen"),
        (lambda saved: saved["param_groups"].append({"wd_mult": 0.5, "params": []}), "groups of its own"),
        (lambda saved: saved["param_groups"][0].update(lr=0.2), "differ in lr"),
        (lambda saved: saved["state"][1].update(step=torch.tensor(6.0)), "different numbers of steps"),
        (lambda saved: saved["state"][1].update(exp_avg=torch.zeros(3)), "exp_avg of embedding.position_embeddings"),
        (lambda saved: saved.clear(), "not laid out as Adam's"),
    ],
)
def test_doubtful_optimizer_state_is_refused_or_dropped(tmp_path, command, refusal, spoil, message):
    model = random_model(2, experts=0)
    ranks = states(model, [1, 1])
    spoil(ranks["mp_rank_00_000"]["optimizer"])
    arguments = ("reshard", save(tmp_path / "a", ranks), tmp_path / "b", "--pp", 1)
    error = refusal(*arguments)
    assert message in error
    assert "--drop-optimizer" in error
    assert "--pretrained-checkpoint" in command(*arguments, "--drop-optimizer")[2]
    assert_same(load(tmp_path / "b"), states(model, optimizer=False))


def test_the_vocabulary_is_padded_as_megatron_will(tmp_path, refusal):
    model = random_model(1, experts=0, tied=False, make_vocab_size_divisible_by=8, vocab_size=5)
    plan = checkpoint.reshard(save(tmp_path / "a", states(model)), tmp_path / "b", tp=2)
    first, second = load(tmp_path / "b").values()
    assert torch.equal(first["model"]["output_layer.weight"], model.head[0])
    for padding in (second["model"]["embedding.word_embeddings.weight"], second["optimizer"]["state"][0]["exp_avg"]):
        assert torch.equal(padding, torch.zeros(8, 4))
    assert first["args"].padded_vocab_size == 16
    assert "16 rows, not 8" in plan.notes[0]
    assert checkpoint.verify(tmp_path / "a", tmp_path / "b")

    unsaid = ("reshard", tmp_path / "b", tmp_path / "c", "--tp", 1, "--arg", "vocab_size=none")
    assert "from 1 to 16. Give it as --arg vocab_size=N" in refusal(*unsaid)
    checkpoint.reshard(tmp_path / "b", tmp_path / "c", tp=1)
    assert_same(load(tmp_path / "c"), states(model))


def test_a_device_limit_becomes_the_old_groups_in_args_and_run_config(tmp_path, command):
    source = save(tmp_path / "a", states(random_model(2, moe_router_topk_limited_devices=1), ep=2))
    fields = {"expert_model_parallel_size": 2, "pipeline_model_parallel_size": 1, "moe_router_topk_limited_devices": 1}
    config = {
        "model": {"transformer": fields | {"moe_router_num_groups": None, "moe_router_group_topk": None}},
        "note": "é",
    }
    (source / "iter_0000007/run_config.yaml").write_text(yaml.safe_dump(config).replace("\n", "\r\n"), "utf-8-sig")
    (source / "iter_0000007/train_state.pt").write_text("progress")
    said = command("reshard", source, tmp_path / "b", "--ep", 4, "--pp", 2)[2]
    assert "moe_router_num_groups=2 with moe_router_group_topk=1" in said
    assert "--moe-router-num-groups 2 --moe-router-group-topk 1 " in said
    expected = {
        "expert_model_parallel_size": 4,
        "pipeline_model_parallel_size": 2,
        "moe_router_topk_limited_devices": None,
    }
    expected |= {"moe_router_num_groups": 2, "moe_router_group_topk": 1}
    assert vars(load(tmp_path / "b")["mp_rank_00_001_003"]["args"]).items() >= expected.items()
    assert yaml.safe_load((tmp_path / "b/iter_0000007/run_config.yaml").read_bytes()) == config | {
        "model": {"transformer": expected}
    }
    assert [path.read_text() for path in (tmp_path / "b").rglob("*train_state.pt")] == ["progress"] * 2


@pytest.mark.parametrize(
    ("dropout", "pp", "expected", "note"),
    [
        (0.1, 2, [0, 1], "is kept"),
        (0.1, 1, [0], "other masks"),
        (0, 4, [0, 1, 0, 1], "other masks"),
        (0.1, 4, [None] * 4, "is dropped"),
    ],
)
def test_no_two_ranks_share_the_rng_state_of_their_dropout(tmp_path, dropout, pp, expected, note):
    ranks = states(random_model(experts=0, hidden_dropout=dropout, attention_dropout=0), [2, 2], optimizer=False)
    ranks = {name: state | {"rng_state": index} for index, (name, state) in enumerate(ranks.items())}
    assert note in checkpoint.reshard(save(tmp_path / "a", ranks), tmp_path / "b", pp=pp).notes[0]
    assert [state.get("rng_state") for state in load(tmp_path / "b").values()] == expected


def test_a_job_spread_over_runs_is_whole_only_at_the_end(tmp_path, command, refusal):
    model, out = random_model(2), tmp_path / "out"
    job = ("reshard", save(tmp_path / "a", states(model)), out, "--pp", 2, "--ep", 2)
    plan = command(*job, "--dry-run")[1]
    assert "mp_rank_00_001_000/model_optim_rng.pt  (rank 2: layers 1, experts 0-1)" in plan
    assert not out.exists()

    assert "Still to write: --only-ranks 1,2" in command(*job, "--only-ranks", "0,3")[1]
    assert not (out / TRACKER).exists()
    assert "is unfinished" in refusal("inspect", out)
    assert "lacks mp_rank_00_000_001" in refusal("inspect", out / "iter_0000007")
    assert "already exists" in refusal(*job)
    assert "ranks are 0 to 3" in refusal(*job, "--only-ranks", 4)
    assert "other options" in refusal(*job, "--only-ranks", 1, "--drop-optimizer")
    other = save(tmp_path / "other", states(random_model(2)))
    assert "another source" in refusal("reshard", other, *job[2:], "--only-ranks", 1)

    command(*job[:2], tmp_path / "elsewhere", *job[3:], "--only-ranks", "1-2")
    shutil.copytree(tmp_path / "elsewhere", out, dirs_exist_ok=True)
    assert "Wrote" in command(*job, "--only-ranks", 0)[1]
    assert_same(load(out), states(model, [1, 1], ep=2))
    assert sorted(path.name for path in out.iterdir()) == ["iter_0000007", TRACKER]
