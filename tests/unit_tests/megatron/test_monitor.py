"""`watch`, in a loop that reports its MoE losses as Megatron's does."""

import io
import sys
import weakref
from collections import defaultdict
from contextlib import chdir, redirect_stdout
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import track_moe_metrics  # before any `watch`, as a script would

import moekit
from moekit.io.figures import Figures
from moekit.io.routing_log import Record, read_records
from moekit.megatron import MoELayer
from moekit.megatron.monitor import Place, table, watch
from moekit.router.controls import routers_of
from tests.crossings import exhaustive
from tests.megatron_setup import Training, build_gpt, make_config, start
from tests.ranks import run_on
from tests.tensors import randn
from tests.traffic import bytes_leaving


def layers_of(*models):
    return weakref.WeakSet(module for model in models for module in model.modules() if isinstance(module, MoELayer))


def report(iteration, **writers):
    return track_moe_metrics(1.0, iteration, track_names=[], num_layers=2, **{"writer": None} | writers)


def run_layer(layer):
    layer(randn(4, 2, 16, grad=True))[0].sum().backward()


def one_layer(ep=1, **swap):
    return build_gpt(make_config(ep, num_layers=1), True, **swap).decoder.layers[0].mlp


def _job(folder, ep, pp, layout, fields, swap):
    """Three steps, of which the last two are one interval. Returns what this rank did in those, and what it showed."""
    start(ep, pp, **layout)
    gpt = build_gpt(make_config(ep, add_bias_linear=False, **fields), True, **swap)
    training = Training(gpt)
    writer, wandb = Mock(), Mock()
    with watch(layers_of(gpt), folder, log_interval=3) as monitor, redirect_stdout(io.StringIO()) as printed:
        training.backward(1)
        report(1)
        moekit.collect_stats(gpt)
        for step in (2, 3):
            training.backward(step)
            if step == 2:
                earlier = moekit.collect_stats(gpt)  # which must take nothing from the monitor
            text = report(step, writer=writer, wandb_writer=wandb)
    assert monitor.saw_layers

    places = {module: Place.of(module).name for module in layers_of(gpt)}
    own = [(places[gpt.get_submodule(each.name)], each) for each in earlier + moekit.collect_stats(gpt)]
    replica = tuple(dist.get_process_group_ranks(parallel_state.get_expert_tensor_and_model_parallel_group()))
    scalars = {call.args[0]: call.args[1] for call in writer.add_scalar.call_args_list}
    wandb.log.assert_called_once_with(scalars, 3)
    return SimpleNamespace(own=own, replica=replica, scalars=scalars, printed=printed.getvalue(), text=text)


def _by_definition(ranks, name, ep):
    stats = [(rank.replica, each) for rank in ranks for layer, each in rank.own if layer == name]
    by_replica = defaultdict(int)
    for replica, each in stats:
        by_replica[replica] += each.tokens_per_expert.double()
    per_expert = sum(by_replica.values())
    per_rank = torch.cat([counts.view(ep, -1).sum(1) for counts in by_replica.values()])
    dropped = sum(each.dropped for _, each in stats)
    sent = [each.bytes_sent for _, each in stats]
    return Figures(
        float(per_expert.max() / per_expert.mean()),
        float(per_rank.max() / per_rank.mean()),
        int((per_expert < per_expert.mean() / 20).sum()),
        dropped / float(dropped + per_expert.sum()),
        None if None in sent else round(sum(sent) / 2),
    )


def _in_five_digits(figures):
    """As the file has them."""
    return tuple(float(f"{each:.5g}") if isinstance(each, float) else each for each in figures)


DROPPING = {"moe_expert_capacity_factor": 1.0}
JOBS = {
    "replicas and mtp": (2, 1, {}, DROPPING | {"mtp_num_layers": 1}, {}, ["0", "1", "mtp0"]),
    "dense last stage": (2, 2, {}, {"moe_layer_freq": [1, 0], "num_moe_experts": 32}, {}, ["0"]),
    "virtual stages": exhaustive(1, 2, {"vp": 2}, {"num_layers": 4}, {}, ["0", "1", "2", "3"]),
    "tensor parallel, stock's dispatcher": exhaustive(2, 1, {"tp": 2}, {}, {"dispatcher": "stock"}, ["0", "1"]),
}


@pytest.mark.parametrize(("ep", "pp", "layout", "fields", "swap", "names"), JOBS.values(), ids=JOBS)
def test_the_figures_cover_the_whole_job(tmp_path, ep, pp, layout, fields, swap, names):
    ranks = run_on(4, _job, tmp_path, ep, pp, layout, fields, swap)
    first, record = read_records(tmp_path)
    assert (first.step, record.step, record.num_steps, list(record.layers)) == (1, 3, 2, names)
    for name in names:
        expected = _by_definition(ranks, name, ep)
        assert (expected.bytes_sent is None) == bool(swap)
        assert record.layers[name] == _in_five_digits(expected)
        for rank in ranks:
            assert [rank.scalars.get(f"moe/{each}_layer_{name}") for each in Figures._fields] == pytest.approx(expected)
    assert [rank.printed.count("busiest rank") for rank in ranks] == [0, 0, 0, 2]
    assert ranks[-1].printed.count(str(tmp_path)) == 1
    assert (
        ranks[-1].text is None or f"moe busiest rank: {ranks[0].scalars['moe/max_rank_load']:.2f} |" in ranks[-1].text
    )


def _between_logs(folder):
    start(2)
    layer = one_layer(2)
    costs = []
    with watch([layer], folder, log_interval=3):
        for step in range(1, 7):
            run_layer(layer)
            with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce, _Calls() as calls:
                report(step)
            costs.append((all_reduce.call_count, calls.count))
    with _Calls() as calls:
        report(9)
    return costs, calls.count


class _Calls(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


def test_between_logs_no_tensor_has_outside_code(tmp_path):
    for costs, unwatched in run_on(4, _between_logs, tmp_path):
        assert [cost == (0, unwatched) for cost in costs] == [False, True, False, True, True, False]


def _several_models(folder):
    """As in RL: a reference model with other experts only evaluates, and one rank has yet to free an old model."""
    start(2)
    policy = one_layer(2)
    reference = build_gpt(make_config(2, num_moe_experts=16), True).eval()
    stale = one_layer(2) if dist.get_rank() == 1 else torch.nn.Identity()
    run_layer(policy)  # before the watch
    with watch(layers_of(policy, reference, stale), folder):
        moekit.collect_stats(policy)
        with bytes_leaving() as sent:
            run_layer(policy)
        (trained,) = moekit.collect_stats(policy, dist.group.WORLD)
        for layer in (policy.eval(), *(each.mlp for each in reference.decoder.layers)):
            layer(randn(9, 2, 16))
        report(1)
        report(1)
    assert moekit.collect_stats(policy)[0].tokens_per_expert.sum() == 9 * 2 * 2
    return trained, sum(sent)


def test_only_training_counts(tmp_path):
    ranks = run_on(4, _several_models, tmp_path)
    trained = ranks[0][0]
    assert trained.bytes_sent == sum(sent for _, sent in ranks)
    (record,) = read_records(tmp_path)
    assert record.layers == {"0": _in_five_digits(getattr(trained, name) for name in Figures._fields)}


def _other_routers(folder):
    start(2)
    gpt = build_gpt(make_config(2), True)
    wrapped, foreign = (each.mlp for each in gpt.decoder.layers)
    with watch([wrapped, foreign], folder):
        for layer in (wrapped, foreign):
            run_layer(layer)
        wrapped.router = torch.nn.Sequential(wrapped.router)
        foreign.router = torch.nn.Identity()
        assert not routers_of(foreign)
        report(1)


def test_a_wrapped_router_and_one_that_is_not_moekits(tmp_path):
    run_on(4, _other_routers, tmp_path)
    layers = read_records(tmp_path)[0].layers
    assert None not in layers["0"]
    assert layers["1"][:4] == (None,) * 4
    assert layers["1"].bytes_sent > 0


def _without_layers(folder):
    start(2)
    with watch([], folder) as monitor:
        report(1)
    return monitor.saw_layers


def test_a_job_with_no_layers_leaves_no_file(tmp_path):
    assert not any(run_on(4, _without_layers, tmp_path))
    assert not any(tmp_path.iterdir())


def _in_loop(kind, folder, tensorboard_dir, save):
    """The loops themselves are not in both wheels, so these stand-ins keep their settings where the real ones do."""
    start(2)
    layer = one_layer(2)
    args = SimpleNamespace(log_interval=2, tensorboard_dir=tensorboard_dir, save=save)
    config = SimpleNamespace(logger=args, checkpoint=args)
    global_vars = ModuleType("megatron.training.global_vars")
    vars(global_vars).update({"config": {"_GLOBAL_RUN_CONFIG": config}, "args": {"_GLOBAL_ARGS": args}}.get(kind, {}))
    loop = {"__name__": "megatron.bridge.training" if kind == "bridge" else "loop", "report": report}
    exec("def training_log(config, step): report(step)", loop)
    with patch.dict(sys.modules, {global_vars.__name__: global_vars}), chdir(folder), watch([layer]):
        for step in (1, 2, 3, 4, 5, 3, 4):  # a restart within the process
            run_layer(layer)
            loop["training_log"](config, step)


@pytest.mark.parametrize(
    ("kind", "tensorboard_dir", "save", "expected"),
    [("config", "board", "saved", "board"), ("args", "s3://board", "saved", "saved"), ("bridge", None, None, "runs/*")],
)
def test_the_interval_and_the_folder_are_the_jobs(tmp_path, kind, tensorboard_dir, save, expected):
    run_on(4, _in_loop, kind, tmp_path, tensorboard_dir, save)
    (folder,) = tmp_path.glob(expected)
    assert [record.step for record in read_records(folder)] == [1, 2, 3, 4]
    assert len(list(tmp_path.iterdir())) == 1


def test_each_moe_layer_of_a_hybrid_mtp_depth_has_its_own_name():
    router = torch.nn.Identity()
    router.mtp_layer_number = 2
    layer = SimpleNamespace(layer_number=4, is_mtp_layer=True, router=torch.nn.Sequential(router))
    assert Place.of(layer).name == "mtp1.3"


def test_the_table_of_sixty_layers_fits_a_screen():
    layers = {str(number): Figures(12.345, 1.5, number, 0.0004, 999_600_000) for number in range(60)}
    lines = table(Record(200, 100, layers)).splitlines()
    assert len(lines) == 19
    assert max(map(len, lines)) <= 140
    assert [line.split()[-1] for line in lines[-6:]] == ["59", "12.35", "1.50", "59", "<0.1%", "1G"]


def test_an_interval_must_be_positive():
    with pytest.raises(ValueError, match="log_interval=0"), watch([], log_interval=0):
        pass
