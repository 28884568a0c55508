"""The router: tokens in, expert ids and weights out."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from moekit.config import (
    BACKENDS,
    GROUP_SCORES,
    ROUTER_DTYPES,
    Config,
    check_choice,
    check_config,
    group_limit,
    init_methods,
)
from moekit.kernels.routing import Rule
from moekit.kernels.routing_ops import route
from moekit.router.gating import gate
from moekit.router.losses import AttachLoss, balance_loss, z_loss
from moekit.router.statistics import LayerStats, RunningStats


class Routing(NamedTuple):
    expert_ids: Tensor  # [T, k] int64, best first; -1 for padding
    weights: Tensor  # [T, k] in at least fp32; 0 for padding


class Router(nn.Module):
    """Top-k routing over softmax scores, with an optional limit on groups or devices.

    In training mode the aux and z losses ride on the weights' autograd graph, so the caller adds nothing
    to the loss. `bias`, `group_score` and `backend` default to the config's `router_bias` and namesakes.
    """

    def __init__(
        self,
        config: Config,
        *,
        ep_size: int = 1,
        bias: bool | None = None,
        group_score: str | None = None,
        backend: str | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        check_config(config, ep_size)
        check_choice("group_score", group_score, (None, *GROUP_SCORES))
        check_choice("backend", backend, (None, *BACKENDS))
        self.config, self.ep_size, self._group_score, self._backend = config, ep_size, group_score, backend
        self.expert_bias: Tensor | None = None
        with torch.inference_mode(False):  # these change in place, in any mode
            self._loss_scale = torch.ones((), dtype=torch.float64, device="cpu")
            self._stats = RunningStats(config.num_moe_experts)

        weight = torch.empty(config.num_moe_experts, config.hidden_size, dtype=config.params_dtype, device=device)
        has_bias = getattr(config, "router_bias", False) if bias is None else bias
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(weight.new_zeros(len(weight))) if has_bias else None
        self._follow_weight()
        if config.perform_initialization:
            self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws from the CPU generator, so ranks with one seed get one router."""
        weight = torch.empty(self.weight.shape, dtype=torch.float32, device="cpu")
        init_methods(self.config)[0](weight)
        self.weight.copy_(weight)
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor, padding_mask: Tensor | None = None, *, as_ids: bool = False) -> tuple[Tensor, Tensor]:
        """Megatron's `(probs, routing_map)`, both [T, E], or with `as_ids` the result of `route`.

        A layer passes `as_ids` instead of calling `route`, because wrappers that gather parameters just
        in time (Megatron's DDP, FSDP) do so in a module's call hooks.
        """
        routing = self.route(x, padding_mask)
        if as_ids:
            return routing
        ids, weights = routing
        shape, columns = (len(ids), len(self.weight)), ids.clamp(min=0)
        probs = weights.new_zeros(shape).scatter_add(1, columns, weights)
        routing_map = ids.new_zeros(shape).scatter_add_(1, columns, (ids >= 0).long()).bool()
        return probs.to(self._gating_dtype(x)), routing_map

    def route(self, x: Tensor, padding_mask: Tensor | None = None) -> Routing:
        """Route `x` [..., H]. `padding_mask` has the shape `x.shape[:-1]`, and True marks padding."""
        config = self.config
        check_config(config, self.ep_size)
        tokens, padding = self._flatten(x, padding_mask)
        logits = gate(tokens, self.weight, self.bias, padding, self._gating_dtype(x))
        backend = self._backend or getattr(config, "backend", "auto")
        routed = route(logits, padding, backend, self._rule())

        k, weights = config.moe_router_topk, routed.weights
        num_tokens = routed.counts.new_full((), len(tokens)) if padding is None else (~padding).sum()
        self._follow_weight()
        if not self.training:
            self._stats.add(routed.counts, num_tokens, k)
            return Routing(routed.ids, weights)
        aux, z = (
            balance_loss(routed.prob_sums, routed.free_counts, num_tokens, k),
            z_loss(routed.square_sum, num_tokens),
        )
        self._stats.add(routed.counts, num_tokens, k, aux.detach(), z.detach())
        return Routing(routed.ids, self._carry_losses(weights, aux, z, num_tokens))

    def _rule(self) -> Rule:
        config, limit = self.config, group_limit(self.config, self.ep_size)
        k, scale = config.moe_router_topk, float(config.moe_router_topk_scaling_factor or 1)
        rule = Rule(k, config.moe_router_pre_softmax, scale, losses=self.training)
        if not limit:
            return rule
        score = self._group_score or getattr(config, "group_score", None) or limit.default_score
        few = {"max": 1, "top2_sum": 2, "topk_sum": max(k // limit.keep, 1)}[score]  # DeepSeek-V2, V3, Megatron
        return Rule(*rule[:4], limit.num_groups, limit.keep, min(few, len(self.weight) // limit.num_groups))

    def _follow_weight(self) -> None:
        """Keep the router's own state on its weight's device. As buffers it would be cast, saved and broadcast."""
        device = self.weight.device
        if device != self._loss_scale.device and device.type != "meta":
            with torch.inference_mode(False):
                self._loss_scale = self._loss_scale.to(device)
                self._stats.move_to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._follow_weight()  # now and not in the next call, which may be compiled or captured
        return self

    def _carry_losses(self, weights: Tensor, aux: Tensor, z: Tensor, num_tokens: Tensor) -> Tensor:
        self._log_losses(aux.detach(), z.detach())
        for loss, coefficient in ((aux, self._aux_coefficient()), (z, self.config.moe_z_loss_coeff)):
            if coefficient and loss.requires_grad:
                # Megatron's per-token loss is a sum, which it divides by the token count after backward.
                total = loss * num_tokens if self.config.calculate_per_token_loss else loss
                weights = self._attach_loss(weights, coefficient * total)
        return weights

    def _aux_coefficient(self) -> float:
        balancing = self.config.moe_router_load_balancing_type == "aux_loss"
        return self.config.moe_aux_loss_coeff if balancing else 0.0

    def _gating_dtype(self, x: Tensor) -> torch.dtype:
        return ROUTER_DTYPES[self.config.moe_router_dtype] or x.dtype

    def _flatten(self, x: Tensor, padding_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        hidden = self.weight.shape[1]
        if x.shape[-1:] != (hidden,) or not x.is_floating_point():
            raise ValueError(f"The input must be floating point [..., {hidden}], but is {x.dtype} {list(x.shape)}.")
        if x.device != self.weight.device:
            raise ValueError(f"The input is on {x.device}, but the layer is on {self.weight.device}.")
        if padding_mask is None:
            return x.reshape(-1, hidden), None
        if padding_mask.shape != x.shape[:-1] or padding_mask.dtype != torch.bool:
            raise ValueError(
                f"padding_mask must be torch.bool {list(x.shape[:-1])}, with True for padding, "
                f"but is {padding_mask.dtype} {list(padding_mask.shape)}."
            )
        return x.reshape(-1, hidden), padding_mask.flatten()

    # Megatron has a loss scale and a log of its own, so its router overrides these three.

    def _attach_loss(self, carrier: Tensor, loss: Tensor) -> Tensor:
        return AttachLoss.apply(carrier, loss, self._loss_scale)

    def _set_loss_scale(self, scale: float | Tensor) -> None:
        # Through `data`, or a compiled backward pass would refuse a scale that was set after its forward pass.
        own = self._loss_scale.data
        own.fill_(scale.to(own.device) if isinstance(scale, Tensor) else scale)

    def _log_losses(self, aux: Tensor, z: Tensor) -> None:
        pass


def set_aux_loss_scale(model: nn.Module, scale: float | Tensor) -> None:
    """Scale the aux and z losses' gradients as the main loss is scaled: by `1 / accumulation_steps`, say.

    Megatron's schedules do this themselves.
    """
    for _, router in _routers(model):
        router._set_loss_scale(scale.detach().reshape(()) if isinstance(scale, Tensor) else scale)


def collect_stats(model: nn.Module) -> list[LayerStats]:
    """One record per MoE layer, in the model's order, covering the calls since the last collection."""
    return [router._stats.pop(name.rpartition(".")[0]) for name, router in _routers(model)]


def _routers(model: nn.Module) -> Iterator[tuple[str, Router]]:
    return ((name, module) for name, module in model.named_modules() if isinstance(module, Router))
