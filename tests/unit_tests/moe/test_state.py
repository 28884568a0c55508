"""Wrappers, checkpoints and copies around a layer whose experts are spread over ranks."""

import copy
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, distribute_module
from torch.nn.parallel import DistributedDataParallel

import moekit
from tests.ranks import device, run_on
from tests.tensors import assert_near, randn
from tests.unit_tests.moe.habits import BIASED, make_layer, step, tokens

SHARED = BIASED | {"moe_shared_expert_intermediate_size": 4, "moe_shared_expert_gate": True}


def world_mesh():
    return DeviceMesh.from_group(dist.group.WORLD, device().type)


@cache
def dp_and_ep():
    return init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "ep"))


def _over_a_mesh():
    for wrap in (
        lambda layer: fully_shard(layer, mesh=world_mesh()),
        lambda layer: fully_shard(torch.nn.Sequential(layer), mesh=world_mesh()),
        lambda layer: fully_shard(layer.experts, mesh=world_mesh()),
        lambda layer: fully_shard(copy.deepcopy(layer), mesh=world_mesh()),
        lambda layer: distribute_module(layer, world_mesh()),
    ):
        with pytest.raises(RuntimeError, match=r"spans ranks \[0, 1\] of ep_group"):
            wrap(make_layer(dist.group.WORLD))
    plain, layer = (make_layer(dist.group.WORLD) for _ in range(2))
    fully_shard(layer, mesh=world_mesh(), ignored_params=set(layer.experts.parameters()))
    assert_near(layer(tokens()), plain(tokens()))


def test_a_mesh_over_different_experts_is_refused_as_it_wraps():
    run_on(2, _over_a_mesh)


def _clipped_in_two_steps():
    layer = make_layer(dist.group.WORLD)
    step(layer)
    before = [each.grad.clone() for each in layer.parameters()]
    with pytest.raises(RuntimeError, match="clip with different norms"):
        torch.nn.utils.clip_grads_with_norm_(layer.parameters(), 1.0, torch.nn.utils.get_total_norm(before))
    torch.nn.utils.clip_grads_with_norm_(layer.parameters(), 1.0, torch.tensor(4.0))
    for parameter, gradient in zip(layer.parameters(), before, strict=True):
        assert_near(parameter.grad, gradient / 4)


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="a failed assert on a GPU ends its process")
def test_clipping_with_each_ranks_own_norm_is_refused():
    run_on(2, _clipped_in_two_steps)


def _train_from_equal_experts(averages):
    layer = make_layer(dist.group.WORLD)
    for parameter in layer.experts.parameters():
        dist.broadcast(parameter.data, 0)
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    for _ in range(9):
        optimizer.zero_grad()
        step(layer)
        for name, parameter in layer.named_parameters():
            if averages or not name.startswith("experts"):
                dist.all_reduce(parameter.grad)
        optimizer.step()


def _averaged_by_hand():
    _train_from_equal_experts(averages=False)
    with pytest.raises(RuntimeError, match="same updates for different experts"):
        _train_from_equal_experts(averages=True)


def test_any_other_way_to_treat_experts_as_copies_is_caught_within_a_few_steps():
    run_on(2, _averaged_by_hand)


def _disagreements():
    with pytest.raises(ValueError, match=r"start with different weights in layer\.router"):
        make_layer(dist.group.WORLD, seed=dist.get_rank())(tokens())
    for name, value in (
        ("moe_router_pre_softmax", True),
        ("moe_router_topk_scaling_factor", 2.0),
        ("moe_router_load_balancing_type", "global_aux_loss"),
    ):
        layer = make_layer(dist.group.WORLD)
        step(layer)
        if dist.get_rank():
            setattr(layer.config, name, value)
        with pytest.raises(ValueError, match=f"disagree: {name} is .* on rank 0 and {value!r} on rank 1"):
            layer(tokens())
        setattr(layer.config, name, value)
        step(layer)
    with pytest.raises(ValueError, match=r"layer\.training is True on rank 0 and False on rank 1"):
        layer.train(dist.get_rank() == 0)(tokens())


def test_ranks_that_start_or_become_different_all_raise():
    run_on(2, _disagreements)


def _under_ddp():
    layer = make_layer(dist.group.WORLD)
    before = layer.experts.weight1.detach().clone()
    wrapped = torch.compile(layer)  # DDP must see through the wrapper. It is never called, so nothing compiles
    assert wrapped is not layer
    for module in (layer, wrapped, torch.nn.Sequential(copy.deepcopy(layer))):
        with pytest.raises(RuntimeError, match=r"spans ranks \[0, 1\] of ep_group"):
            DistributedDataParallel(module)
    assert torch.equal(layer.experts.weight1, before)

    expected = step(make_layer(dist.group.WORLD))
    dist.all_reduce(expected["router.weight"])
    expected["router.weight"] /= 2
    layer._ddp_params_and_buffers_to_ignore = [name for name, _ in layer.experts.named_parameters("experts")]
    assert_near(step(layer, DistributedDataParallel(layer)), expected)


def test_ddp_over_different_experts_is_refused_before_it_overwrites_them():
    run_on(2, _under_ddp)


def _under_zero():
    layer = make_layer(dist.group.WORLD)
    step(layer)
    ZeroRedundancyOptimizer(layer.router.parameters(), torch.optim.SGD, lr=0.1).step()
    before = layer.experts.weight1.detach().clone()
    with pytest.raises(RuntimeError, match=r"ZeroRedundancyOptimizer spans ranks \[0, 1\] of ep_group"):
        ZeroRedundancyOptimizer(layer.parameters(), torch.optim.SGD, lr=0.1).step()
    assert torch.equal(layer.experts.weight1, before)


def test_zero_over_different_experts_is_refused_before_it_overwrites_them():
    run_on(2, _under_zero)


def _saving_alone(folder):
    state = {"model": make_layer(dist.group.WORLD).state_dict()}
    with pytest.raises(ValueError, match=rf"would lose the experts of ranks \[{1 - dist.get_rank()}\]"):
        dcp.save(state, checkpoint_id=folder, no_dist=True)


def test_a_checkpoint_of_one_ranks_experts_is_refused_before_it_is_written(tmp_path):
    run_on(2, _saving_alone, tmp_path)
    assert not list(tmp_path.iterdir())


def _clipping_beside_fsdp(own_mesh):
    mesh = dp_and_ep()
    plain, layer = (make_layer(mesh.get_group("ep")) for _ in range(2))
    if own_mesh:
        fully_shard(layer.experts, mesh=mesh["dp"])
    fully_shard(layer, mesh=world_mesh(), ignored_params=set(layer.experts.parameters()))
    results = []
    for each in (plain, layer):
        torch.manual_seed(0)
        each(randn(5, each.config.hidden_size)).square().sum().backward()
        found = {"norm": torch.nn.utils.clip_grad_norm_(each.parameters(), 1e-3, foreach=True)}
        found |= {name: parameter.grad * 1e3 for name, parameter in each.named_parameters()}
        results.append({name: one.full_tensor() if isinstance(one, DTensor) else one for name, one in found.items()})
    assert_near(*results)


@pytest.mark.parametrize("own_mesh", [False, True])
def test_clipping_covers_experts_that_fsdp_treats_apart_from_the_rest(own_mesh):
    run_on(4, _clipping_beside_fsdp, own_mesh)


ADAMW = partial(torch.optim.AdamW, eps=1e-3)  # a smaller one would blow up the rounding of gradients near zero


class Job:
    """A model and its optimizer. In every layout, all ranks train on the same tokens, and so as one process does."""

    def __init__(self, layout, seed=0, optimizer=ADAMW, **options):
        mesh = dp_and_ep()
        self.group = {"ep 4": dist.group.WORLD, "ep 1": None}.get(layout, mesh.get_group("ep"))
        self.model = torch.nn.Sequential(copy.deepcopy(make_layer(self.group, seed, **SHARED)))
        if layout == "fsdp":
            fully_shard(self.model, mesh=mesh["dp"])
        self.optimizer = optimizer(self.model.parameters(), lr=0.05, **options)

    def step(self, max_norm=0.5, norm_type=2.0):
        torch.manual_seed(0)
        y = self.model(randn(9, 16))
        y.square().sum().backward()
        for parameter in self.model[0].experts.parameters() if self.group else ():
            parameter.grad /= self.group.size()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_norm, norm_type)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"y": y, "norm": norm.full_tensor() if isinstance(norm, DTensor) else norm}

    def state(self, **options):
        state = get_state_dict(self.model, self.optimizer, options=StateDictOptions(**options))
        return dict(zip(("model", "optimizer"), state, strict=True))

    def load(self, state, **options):
        named = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **named, options=StateDictOptions(**options))

    def plain_state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_plain(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def trained(layout, **options):
    job = Job(layout, **options)
    job.step()
    return job


def assert_goes_on(job, **options):
    """As one process does after its first step. The second of these steps shows the moments."""
    alone = trained("ep 1", **options)
    for _ in range(2):
        assert_near(job.step(), alone.step())


def _through_dcp(folder, source):
    dcp.save(trained(source).state(), checkpoint_id=folder)
    for target in ("ep 4", "ep 1", "fsdp"):
        job = Job(target, seed=1)
        dcp.load(state := job.state(), checkpoint_id=folder)
        job.load(state)
        assert_goes_on(job)


@pytest.mark.parametrize("source", ["ep 2", "fsdp"])
def test_a_checkpoint_has_every_expert_and_its_moments_and_loads_in_any_layout(source, tmp_path):
    run_on(4, _through_dcp, str(tmp_path), source)


def _plain_state_through_dcp(folder):
    saved = trained("fsdp")
    with torch.no_grad():
        saved.model(tokens())  # after which FSDP2 keeps its shards out of sight
    dcp.save({"optimizer": saved.optimizer.state_dict(), "model": saved.model.state_dict()}, checkpoint_id=folder)
    job = trained("ep 4", seed=1)
    dcp.load(job.plain_state(), checkpoint_id=folder)  # in place
    assert_goes_on(job)
    job = Job("ep 2", seed=1)
    dcp.load({"model": moekit.distributed_state_dict(job.model)}, checkpoint_id=folder)
    assert_near(job.step(), trained("ep 1").step())
    assert job.model[0].experts.state_dict()["weight1"].shape == (4, 16, 16)


def test_so_does_one_of_the_plain_state_dicts(tmp_path):
    run_on(4, _plain_state_through_dcp, str(tmp_path))


def _whole_tensors():
    whole = trained("fsdp").state(full_state_dict=True)
    assert_near(whole["model"], trained("ep 1").model.state_dict())
    for layout in ("ep 4", "fsdp"):
        job = Job(layout, seed=1)
        job.load(copy.deepcopy(whole), full_state_dict=True)
        assert_goes_on(job)
    job = Job("ep 4", seed=1)
    job.load_plain(trained("ep 1").plain_state())
    assert_goes_on(job)


def test_a_full_state_dict_has_all_experts_and_loads_in_any_layout():
    run_on(4, _whole_tensors)


def _a_file_for_each_rank(folder, layout):
    torch.save(trained(layout).plain_state(), folder / f"{dist.get_rank()}.pt")
    job = Job(layout, seed=1)
    job.load_plain(torch.load(folder / f"{dist.get_rank()}.pt"))
    assert_goes_on(job)
    dist.barrier()
    neighbours = torch.load(folder / f"{dist.get_rank() ^ 1}.pt")
    for part in ("model", "optimizer"):
        with pytest.raises(ValueError, match=rf"holds the experts of rank {1 - dist.get_rank() % 2} of 2"):
            getattr(job, part).load_state_dict(neighbours[part])

    # The released version's state dicts held a rank's own experts, as the parameters and the optimizer do.
    saved = trained(layout)
    moments = {index: saved.optimizer.state[each] for index, each in enumerate(saved.model.parameters())}
    own = {name: each.detach() for name, each in saved.model.state_dict(keep_vars=True).items()}
    assert len(own["0.experts.weight1"]) == 2
    job = Job(layout, seed=1)
    job.load_plain({"model": own, "optimizer": saved.optimizer.state_dict() | {"state": moments}})
    assert len(job.state()["optimizer"]["state"]["0.experts.weight1"]["exp_avg"]) == 4  # before any step
    assert_goes_on(job)


@pytest.mark.parametrize("layout", ["ep 2", "fsdp"])
def test_a_rank_loads_its_own_state_dict_of_either_version_and_refuses_anothers(layout, tmp_path):
    run_on(4, _a_file_for_each_rank, tmp_path, layout)


def _each_optimizer():
    for options in ({"foreach": True}, {"fused": True}, {"optimizer": torch.optim.SGD, "momentum": 0.9}):
        job = Job("ep 4", seed=1, **options)
        job.load(trained("ep 4", **options).state())
        assert_goes_on(job, **options)
    assert_near(*(trained(layout).step(0.01, torch.inf) for layout in ("ep 4", "ep 1")))


def test_foreach_and_fused_optimizers_and_clipping_give_one_process_s_steps():
    run_on(4, _each_optimizer)


def _overflow_in_one_ranks_experts():
    layer, scaler = make_layer(dist.group.WORLD), torch.amp.GradScaler(device().type, 8.0)
    before = layer.router.weight.detach().clone()
    scaler.scale(layer(tokens()).sum()).backward()
    if dist.get_rank():
        layer.experts.weight1.grad[0] = torch.inf
    scaler.step(torch.optim.SGD(layer.parameters(), 0.1))
    scaler.update()
    return torch.equal(layer.router.weight, before), scaler.get_scale()


def test_a_loss_scaler_skips_the_step_on_all_ranks():
    assert run_on(2, _overflow_in_one_ranks_experts) == [(True, 4.0)] * 2


class Adapted(torch.nn.Module):
    def __init__(self, inner, value):
        super().__init__()
        self.inner = inner
        self.delta = torch.nn.Parameter(torch.full((2, 3), value, device=device()))
        self.gain = torch.nn.Parameter(torch.tensor(value, device=device()))
        inner.register_buffer("scale", torch.full((2,), value, device=device()))


def _with_an_adapter(folder):
    saved, loaded = (make_layer(dist.group.WORLD, seed) for seed in range(2))
    saved.experts = Adapted(saved.experts, 1.0 + dist.get_rank())
    loaded.experts = Adapted(loaded.experts, 0.0)
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    state = copy.deepcopy(loaded.state_dict())
    dcp.load(state, checkpoint_id=folder)
    loaded.load_state_dict(state)
    assert_near(*(dict([*each.named_parameters(), *each.named_buffers()]) for each in (loaded, saved)))


def test_what_others_keep_with_the_experts_is_stored_for_every_rank(tmp_path):
    run_on(2, _with_an_adapter, str(tmp_path))


def _from_meta():
    with torch.device("meta"):
        layer = make_layer(**SHARED)
    fully_shard(layer, mesh=world_mesh())
    layer.to_empty(device=device())
    torch.manual_seed(0)
    layer.reset_parameters()
    plain = make_layer(**SHARED)
    assert_near({name: each.full_tensor() for name, each in layer.named_parameters()}, dict(plain.named_parameters()))
    assert_near(step(layer)["dx"], step(plain)["dx"])


def test_meta_device_fully_shard_to_empty_and_reset_give_the_seeds_weights():
    run_on(2, _from_meta)


def test_the_expert_bias_moves_after_an_assigning_load_of_16_bit_state():
    layer = make_layer(**BIASED)
    layer.router.expert_bias += 1  # where bf16 would round a step of 0.001 away
    layer.load_state_dict({name: each.bfloat16() for name, each in layer.state_dict().items()}, assign=True)
    assert layer.router.expert_bias.dtype == torch.float32
    layer(tokens(dtype=torch.bfloat16))
    moekit.update_expert_bias(layer)
    assert float((layer.router.expert_bias - 1).abs().max()) == pytest.approx(0.001, rel=1e-3)


def test_a_wrapper_in_the_routers_place_is_called():
    class Negating(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, x, *args, **kwargs):
            return self.inner(-x, *args, **kwargs)

    layer, plain = (make_layer(**SHARED) for _ in range(2))
    layer.router = Negating(layer.router)
    plain.router.weight.data.neg_()
    assert_near(layer(tokens()), plain(tokens()))
