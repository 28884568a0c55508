"""Stock Megatron's layer and moekit's, side by side with the same weights."""

import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.messages import quietly

with quietly():
    import megatron.core
    from megatron.core import parallel_state
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer import TransformerConfig

    from moekit.megatron import cpu_host, swap_moe, torch_fallbacks

STOCK = "stock Megatron"


@contextmanager
def megatron_rank(rank: int, size: int, folder: str) -> Iterator[torch.device]:
    """Be one of `size` expert-parallel ranks: on a GPU if there is one for each, and else on the CPU."""
    warnings.simplefilter("ignore")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    on_gpu = torch.cuda.device_count() >= size
    if on_gpu:
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if on_gpu else "gloo", f"file://{folder}/store", rank=rank, world_size=size)
    with torch_fallbacks() if on_gpu else cpu_host():
        parallel_state.initialize_model_parallel(expert_model_parallel_size=size)
        model_parallel_cuda_manual_seed(0)
        yield torch.device(torch.cuda.current_device())
    dist.destroy_process_group()


def build_layers(backends: list[str], dtype: torch.dtype, **fields: Any) -> dict[str, nn.Module]:
    """SwiGLU layers that are in training mode with a balance loss: stock's first, then moekit's by back end."""
    torch.manual_seed(0)
    with quietly():
        config = TransformerConfig(
            num_layers=1,
            num_attention_heads=1,
            gated_linear_unit=True,
            activation_func=F.silu,
            add_bias_linear=False,
            params_dtype=dtype,
            bf16=dtype == torch.bfloat16,
            moe_router_dtype="fp32",  # in bf16 some scores tie, and the two layers break ties differently
            moe_aux_loss_coeff=0.01,
            moe_grouped_gemm=False,
            moe_token_dispatcher_type="alltoall",
            expert_model_parallel_size=dist.get_world_size(),
            **fields,
        )
        spec = get_gpt_layer_local_spec(config.num_moe_experts, moe_grouped_gemm=False)
        specs = {STOCK: spec} | {f"moekit {name}": swap_moe(spec, backend=name) for name in backends}
        layers = {name: each.submodules.mlp(config=config).cuda() for name, each in specs.items()}
    for layer in layers.values():
        layer.load_state_dict(layers[STOCK].state_dict())
    return layers


def check_agreement(name: str, actual: Tensor, expected: Tensor) -> None:
    """A figure counts only if the layer computed what stock did."""
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error < (0.02 if actual.dtype == torch.bfloat16 else 1e-4):
        raise SystemExit(f"{name} differs from stock by {error:.2g} of its norm.")


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo").read_text().splitlines() if Path("/proc/cpuinfo").exists() else []
        names = [line.partition(":")[2].strip() for line in info if line.startswith("model name")]
        model = names[0] if names else platform.machine()
        hardware = f"{model}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return f"{hardware}; torch {torch.__version__}, megatron-core {megatron.core.__version__}"
