"""What the checks share: the layer that they try, and its results in float64."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from moekit.config import MoEConfig
from moekit.kernels import backends
from moekit.kernels.comparison import ROUNDING, compare
from moekit.moe.experts import SequentialMLP
from moekit.router.router import Routing

BF16 = torch.bfloat16
FP16 = torch.float16
FP32 = torch.float32


class NotRun(Exception):
    """The check cannot be made on this machine, for the reason in the message."""


def require(backend: str, device: torch.device) -> None:
    """A machine is not at fault for a back end that "auto" would never choose on it."""
    why_not = {"triton": backends.why_no_triton, "grouped_mm": backends.too_old}.get(backend)
    if why_not and (reason := why_not(device)):
        raise NotRun(reason)


@contextmanager
def without_fallbacks() -> Iterator[None]:
    """After a kernel fails its check on first use, "auto" warns and goes round it. Here that is a failure."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="moekit")
        warnings.filterwarnings(
            "default", module="moekit.kernels.experts.triton.tuned"
        )  # a bad file is no fault of a kernel
        yield


def token_count(device: torch.device) -> int:
    return 4096 if device.type == "cuda" else 64


def layer_config(backend: str, device: torch.device) -> MoEConfig:
    """It also seeds torch, so every process draws the same weights and tokens after it."""
    require(backend, device)
    torch.manual_seed(0)
    hidden, width, experts = (1024, 256, 32) if device.type == "cuda" else (48, 32, 6)
    return MoEConfig(
        hidden_size=hidden,
        moe_ffn_hidden_size=width,
        num_moe_experts=experts,
        moe_router_topk=4,
        moe_router_dtype="fp32",
        moe_aux_loss_coeff=0.01,
        moe_z_loss_coeff=0.001,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        init_method_std=hidden**-0.5,
        backend=backend,
    )


def draw_routing(tokens: int, config: MoEConfig, device: torch.device) -> Routing:
    """Nobody chooses the last expert, and every fifth token has an unused slot."""
    weights, ids = torch.rand(tokens, config.num_moe_experts - 1).topk(config.moe_router_topk)
    ids[::5, -1] = -1
    weights[::5, -1] = 0
    return Routing(ids.to(device), weights.to(device))


def exact_experts(config: MoEConfig, device: torch.device) -> SequentialMLP:
    """The plain loop in float64, with weights that bf16 holds exactly."""
    return SequentialMLP(replace(config, params_dtype=BF16)).to(device, torch.float64)


def exact_step(experts: SequentialMLP, x: Tensor, routing: Routing, dy: Tensor) -> list[Tensor]:
    """The output, then the gradients of `x`, the routing weights, `weight1` and `weight2`."""
    x = x.detach().double().requires_grad_()
    weights = routing.weights.detach().double().requires_grad_()
    y = experts(x, routing.expert_ids, weights)
    return [y.detach(), *torch.autograd.grad(y, [x, weights, experts.weight1, experts.weight2], dy.double())]


def compare_with_exact(name: str, actual: Sequence[Tensor], exact: Sequence[Tensor], dtype: torch.dtype = BF16) -> None:
    """The results may differ from those of float64 by the rounding of `dtype`."""
    compare(name, [each.detach().double() for each in actual], exact, ROUNDING[dtype])
