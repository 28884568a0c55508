"""Megatron-FSDP around moekit's layer, against the same around stock's."""

import io
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.distributed.fsdp import mcore_fsdp_adapter
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.distributed.fsdp.src.megatron_fsdp import megatron_fsdp
from megatron.core.extensions.transformer_engine import HAVE_TE
from torch.distributed import DeviceMesh

from moekit.cpu_host.device import TorchWithOneDevice
from tests.environment import needs
from tests.megatron_setup import SEQUENCE, VOCAB, build_gpt, make_config, start
from tests.ranks import device, run_on
from tests.tensors import assert_near
from tests.unit_tests.megatron.test_gpt import FIELDS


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
