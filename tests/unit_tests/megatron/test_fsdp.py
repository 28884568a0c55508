"""Megatron-FSDP around moekit's layer, against the same around stock's."""

import io
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.fsdp import mcore_fsdp_adapter
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.distributed.fsdp.src.megatron_fsdp import megatron_fsdp
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from torch.distributed import DeviceMesh

from moekit.cpu_host.device import TorchWithOneDevice
from moekit.megatron import add_lora
from tests.environment import needs, needs_megatron
from tests.megatron_setup import SEQUENCE, VOCAB, build_gpt, make_config, slow_paths, start
from tests.ranks import device, run_on
from tests.replicas import watching_replicas
from tests.tensors import assert_near
from tests.unit_tests.megatron.test_gpt import FIELDS
from tests.unit_tests.megatron.test_models import OVERLAP


def _load_from_bytes(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def on_cpu():
    """What Megatron-FSDP needs beyond `cpu_host`."""
    patches, from_group = ExitStack(), DeviceMesh.from_group
    # With tensor parallelism the ranks pickle their random states, which importing megatron-core 0.21 breaks.
    patches.enter_context(patch.object(torch.storage, "_load_from_bytes", _load_from_bytes))
    if not HAVE_TE:  # 0.16.1 asks whether a module is one of these
        patches.enter_context(patch.object(mcore_fsdp_adapter, "TELinear", type(None), create=True))
    if device().type == "cpu":
        patches.enter_context(patch.object(megatron_fsdp, "torch", TorchWithOneDevice()))
        patches.enter_context(
            patch.object(DeviceMesh, "from_group", lambda *a, **k: from_group(*a, **k | {"device_type": "cpu"}))
        )
    return patches


def _gradient_shards(ep, tp, fusion):
    start(ep, tp=tp)
    fields = FIELDS | {"add_bias_linear": False, "calculate_per_token_loss": True}  # gloo cannot scale as it sums
    ours, stock = (build_gpt(make_config(ep, **fields), ours) for ours in (True, False))
    ours.load_state_dict(stock.state_dict())
    sharding = DistributedDataParallelConfig(
        use_megatron_fsdp=True,
        use_distributed_optimizer=True,
        data_parallel_sharding_strategy="optim_grads_params",
        overlap_grad_reduce=True,
        overlap_param_gather=True,
    )
    torch.manual_seed(torch.distributed.get_rank() // tp)
    tokens, positions = torch.randint(VOCAB, (2, SEQUENCE)).to(device()), torch.arange(SEQUENCE, device=device())[None]
    results, placements = [], []
    for gpt in (ours, stock):
        with on_cpu():
            model = FullyShardedDataParallel(gpt.config, sharding, gpt, device=device())
            gpt.config.gradient_accumulation_fusion = (
                fusion and gpt is ours
            )  # only now, or it would want Transformer Engine
            model(tokens, positions, None, labels=tokens).sum().backward()
            model.finish_grad_sync()
        results.append({name: each.grad.to_local() for name, each in model.named_parameters() if each.grad is not None})
        placements.append({name: (each.shape, each.placements) for name, each in model.named_parameters()})
    assert any(each.any() for name, each in results[0].items() if "experts" in name)
    assert_near(*results)
    assert placements[0] == placements[1]


@needs("einops")
@pytest.mark.parametrize(("ep", "tp", "fusion"), [(1, 1, False), (2, 1, True), (1, 2, False)])
@pytest.mark.slow
def test_gradient_shards_match_stock(ep, tp, fusion):
    run_on(4, _gradient_shards, ep, tp, fusion)


def _version_2_on_cpu(patches):
    from megatron.core.distributed.fsdp import mcore_adapter_v2

    context = mcore_adapter_v2.FsdpContext
    gpu = SimpleNamespace(type="cuda")  # from which it only makes streams
    patches.enter_context(patch.object(mcore_adapter_v2, "FsdpContext", lambda **k: context(**k | {"device": gpu})))
    patches.enter_context(patch.object(torch.cuda.Stream, "device", device(), create=True))
    patches.enter_context(patch.multiple(torch.cuda.nvtx, range_push=lambda _: None, range_pop=lambda: None))


def _through_the_schedule(gpt, version):
    """The gradients' shards after two micro-batches."""
    sharding = DistributedDataParallelConfig(
        use_megatron_fsdp=True,
        megatron_fsdp_version=version,
        use_distributed_optimizer=version == 1,
        data_parallel_sharding_strategy="optim_grads_params",
        overlap_grad_reduce=True,
        overlap_param_gather=True,
    )
    torch.manual_seed(torch.distributed.get_rank())
    batches = torch.randint(VOCAB, (2, 2, SEQUENCE)).to(device())
    positions = torch.arange(SEQUENCE, device=device()).expand(2, -1)

    cross_entropy = gpt.compute_language_model_loss  # which in fp32 writes to the logits, where version 2 has a hook
    gpt.compute_language_model_loss = lambda labels, logits: cross_entropy(labels, logits.clone())

    def forward_step(data, model, return_schedule_plan=False):
        tokens = next(data)
        call = gpt.build_schedule_plan if return_schedule_plan else model
        losses = call(tokens, positions, None, labels=tokens)
        return losses, lambda each: (each.sum(), torch.full((), each.numel(), device=device()), {})

    with on_cpu() as patches:
        if version == 2 and device().type == "cpu":
            _version_2_on_cpu(patches)
        groups = ProcessGroupCollection.use_mpu_process_groups()
        model = FullyShardedDataParallel(gpt.config, sharding, gpt, device=device(), pg_collection=groups)
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(batches),
            model=model,
            num_microbatches=len(batches),
            seq_length=SEQUENCE,
            micro_batch_size=2,
        )
        model.finish_grad_sync()
    return {name: each.grad.to_local() for name, each in model.named_parameters() if each.grad is not None}


SCHEDULED = FIELDS | {"add_bias_linear": False, "calculate_per_token_loss": True}


def _scheduled(version, overlaps, late, swap):
    """`late` are moekit's alone, since stock would need Transformer Engine for them."""
    start(2)
    configs = [make_config(2, **SCHEDULED) for _ in range(2)]
    for config in configs:
        config.overlap_moe_expert_parallel_comm = overlaps  # only now, since the check wants 16 bits
    ours, stock = build_gpt(configs[0], True, **swap), build_gpt(configs[1], False)
    ours.load_state_dict(stock.state_dict())
    vars(ours.config).update(late)
    with watching_replicas() as replicated:
        actual = _through_the_schedule(ours, version)
    assert any(each.any() for name, each in actual.items() if "experts" in name)
    assert_near(actual, _through_the_schedule(stock, version))
    assert slow_paths() == []
    return replicated.called


DELAYED = {"delay_wgrad_compute": True}


@needs("einops")
@needs_megatron("0.21")
@pytest.mark.parametrize(
    ("version", "overlaps", "late", "swap"),
    [
        (1, True, {}, {}),
        (1, True, DELAYED, {"max_rank_load": 1.0}),
        (1, True, {}, {"dispatcher": "stock"}),
        (2, False, {}, {}),
        (2, False, OVERLAP, {"max_rank_load": 1.0}),
        (2, True, {}, {}),
        (2, True, DELAYED, {"max_rank_load": 1.0}),
        (1, False, {}, {"overlap_chunks": 2}),
        (2, False, {}, {"overlap_chunks": 2}),
        (1, True, DELAYED, {"overlap_chunks": 2}),
        (2, True, {}, {"overlap_chunks": 2}),
        (2, True, DELAYED, {"overlap_chunks": 3, "max_rank_load": 1.0}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_both_versions_keep_the_fast_path_and_match_stock_under_the_schedules(version, overlaps, late, swap):
    assert any(run_on(4, _scheduled, version, overlaps, late, swap)) == ("max_rank_load" in swap)


def _refused():
    start(2)
    gpt = build_gpt(make_config(2, **SCHEDULED), True, max_rows_per_pass=8)
    with pytest.raises(ValueError, match="max_rows_per_pass does not work with version 2 of Megatron-FSDP"):
        _through_the_schedule(gpt, 2)
    gpt = build_gpt(make_config(2, **SCHEDULED), True, overlap_chunks=2, experts="stock")
    # Only once it is wrapped, since that would want Transformer Engine.
    gpt.decoder.register_forward_pre_hook(lambda each, _: vars(each.config).update(gradient_accumulation_fusion=True))
    with pytest.raises(ValueError, match="each chunk would overwrite the last one's gradient"):
        _through_the_schedule(gpt, 1)
    gpt = build_gpt(make_config(2, **SCHEDULED), True, overlap_chunks=2, experts="stock")
    with pytest.raises(ValueError, match="overlap_chunks does not work with version 2 of Megatron-FSDP on Megatron's"):
        _through_the_schedule(gpt, 2)
    gpt = build_gpt(make_config(2, **SCHEDULED), True)
    add_lora(gpt, 2)
    with pytest.raises(ValueError, match="adapters do not work with Megatron-FSDP"):
        _through_the_schedule(gpt, 2)


@needs("einops")
@needs_megatron("0.21")
@pytest.mark.slow
def test_version_2_refuses_chunks_and_lora():
    run_on(2, _refused)
