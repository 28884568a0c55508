"""Counting Python calls by file: `python -m benchmarks.host_work.calls` counts a forward pass of Megatron's layer.

That is at EP=2 on two CPU ranks, and for stock's layer too. It prints JSON.
"""

import json
import os
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from types import FrameType

import torch
import torch.distributed as dist
import torch.nn.functional as F

Calls = dict[str, dict[str, int]]  # by file, and then by function


def count_calls(function: Callable[[], object], builtins: bool = False) -> Calls:
    """Each step of a generator is a call. With `builtins`, calls of C functions count too, in the caller's file."""
    counts: Counter = Counter()
    events = ("call", "c_call") if builtins else ("call",)

    def note(frame: FrameType, event: str, _: object) -> None:
        if event in events:
            counts[frame.f_code] += 1

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    calls: Calls = {}
    for code, count in counts.items():
        in_file = calls.setdefault(code.co_filename, {})
        in_file[code.co_qualname] = in_file.get(code.co_qualname, 0) + count
    return calls


def _forward_passes() -> dict[str, Calls]:
    """Top-2 of 8 gated experts in training mode, with the balance loss."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig

    from moekit.megatron import swap_moe

    parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
    model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=1,
        num_moe_experts=8,
        moe_router_topk=2,
        moe_ffn_hidden_size=16,
        moe_aux_loss_coeff=0.01,
        moe_token_dispatcher_type="alltoall",
        expert_model_parallel_size=2,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        use_cpu_initialization=True,
    )
    stock = get_gpt_layer_local_spec(config.num_moe_experts, moe_grouped_gemm=False)
    found = {}
    for name, spec in (("moekit", swap_moe(stock)), ("stock", stock)):
        torch.manual_seed(0)
        layer = spec.submodules.mlp(config=config)
        layer.set_layer_number(1)
        x = torch.randn(16, 2, config.hidden_size, requires_grad=True)
        for _ in range(3):  # the first calls fill the caches
            found[name] = count_calls(lambda layer=layer, x=x: layer(x))
    return found


def _on_rank(rank: int, folder: str) -> None:
    from moekit.megatron import cpu_host

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    with cpu_host():
        found = _forward_passes()
    if rank == 0:
        print(json.dumps(found), flush=True)
    dist.barrier()


if __name__ == "__main__":
    import moekit.megatron  # noqa: F401  # once, for both ranks

    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory(prefix="moekit-") as store:
        torch.multiprocessing.start_processes(_on_rank, (store,), nprocs=2, start_method="fork")
