"""The router: tokens in, expert ids and weights out."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.config.options import (
    BACKENDS,
    GROUP_SCORES,
    ROUTER_DTYPES,
    Config,
    check_choice,
    check_config,
    group_limit,
    init_methods,
)
from moekit.kernels.permutation import count_slots
from moekit.kernels.routing import Rule
from moekit.kernels.routing_ops import route
from moekit.router.balancer import Balancer, Batch, Noise
from moekit.router.capacity import capacity_of, fill_to_capacity, over_capacity
from moekit.router.gating import gate
from moekit.router.replay import Tape, force
from moekit.router.sinkhorn import sinkhorn_ids
from moekit.router.statistics import RunningStats, backward_may_follow


class Routing(NamedTuple):
    expert_ids: Tensor  # [T, k] int64, best first; -1 for padding and for a dropped route
    weights: Tensor  # [T, k] in at least fp32; 0 where the id is -1


class Router(nn.Module):
    """Top-k routing, with optional limits on groups or devices and on each expert's load.

    In training mode the aux and z losses ride on the weights' autograd graph, so the caller adds nothing
    to the loss. `bias`, `group_score` and `backend` default to the config's `router_bias` and namesakes.
    `sequence_group` and `batch_group` are those of a `Balancer`. A gate of your own overrides `logits` or `route`.
    """

    expert_bias: Tensor | None
    _balancer_class = Balancer
    _jitters_in_eval = False
    _gate_loss_names: tuple[str, ...] = ()
    _serves_padding = False  # whether padding gets experts, as it got a dense MLP. It still counts nowhere
    _replicas: ProcessGroup | None = None  # the ranks whose loads move the expert bias, where `shard` knows them

    def __init__(
        self,
        config: Config,
        *,
        ep_size: int = 1,
        bias: bool | None = None,
        group_score: str | None = None,
        backend: str | None = None,
        sequence_group: ProcessGroup | None = None,
        batch_group: ProcessGroup | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        check_config(config, ep_size)
        check_choice("group_score", group_score, (None, *GROUP_SCORES))
        check_choice("backend", backend, (None, *BACKENDS))
        self.config, self.ep_size, self._group_score, self._backend = config, ep_size, group_score, backend
        self._checked: dict[str, Any] = {}
        self.frozen_expert_bias, self._tape, biased = False, Tape(), config.moe_router_enable_expert_bias
        with torch.inference_mode(False):  # these change in place, in any mode
            self._balancer = self._balancer_class(config, sequence_group, batch_group)
            self._stats = RunningStats(config.num_moe_experts, self._gate_loss_names)
            zeros = torch.zeros(config.num_moe_experts, dtype=torch.int64, device="cpu")
            self.local_tokens_per_expert = zeros if biased else None  # since the bias was last updated
            self.register_buffer(
                "expert_bias", torch.zeros(len(zeros), dtype=torch.float32, device=device) if biased else None
            )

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
        if self.expert_bias is not None:
            self.expert_bias.zero_()

    def forward(
        self, x: Tensor, padding_mask: Tensor | None = None, *, as_ids: bool = False, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Megatron's `(probs, routing_map)`, both [T, E], or with `as_ids` the result of `route`.

        A layer passes `as_ids` instead of calling `route`, because wrappers that gather parameters just
        in time (Megatron's DDP, FSDP) do so in a module's call hooks.
        """
        routing = self.route(x, padding_mask, **options)
        if as_ids:
            return routing
        ids, weights = routing
        shape, columns = (len(ids), len(self.weight)), ids.clamp(min=0)
        probs = weights.new_zeros(shape).scatter_add(1, columns, weights)
        routing_map = ids.new_zeros(shape).scatter_add_(1, columns, (ids >= 0).long()).bool()
        if self.config.moe_pad_expert_input_to_capacity:
            routing_map = fill_to_capacity(routing_map, self._capacity(ids.new_full((), len(ids))))
        return probs.to(self._gating_dtype(x)), routing_map

    def route(
        self,
        x: Tensor,
        padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        expert_ids: Tensor | None = None,
    ) -> Routing:
        """Route `x` [..., H].

        Args:
            padding_mask: has the shape `x.shape[:-1]`, and True marks padding.
            cu_seqlens: the boundaries of packed documents, for `seq_aux_loss`.
            expert_ids: [..., k], to use in place of the router's own choice.
        """
        config, rule = self.config, self._rule()
        tokens, padding = self._flatten(x, padding_mask)
        unread = None if self._serves_padding else padding
        logits, noise = self._add_noise(self._force_balance(self.logits(tokens, unread)), tokens, unread)
        backend = self._backend or getattr(config, "backend", "auto")
        routed = route(logits, padding, self.expert_bias, backend, rule)
        ids, weights = routed.ids, routed.weights
        num_tokens = ids.new_full((), len(tokens)) if padding is None else (~padding).sum()

        if expert_ids is None and self.training and config.moe_router_load_balancing_type == "sinkhorn":
            expert_ids = sinkhorn_ids(logits, padding, rule.k)
        replayed = self._replay(ids if expert_ids is None else expert_ids, logits)
        if (forced := expert_ids if replayed is None else replayed) is not None:
            ids, weights = force(logits, padding, forced, rule)
        ids, weights = self._drop(ids, weights, num_tokens)

        self._follow_weight()
        losses: list[Tensor] = []
        if self.training:
            batch = Batch(x.shape[:-1], logits, padding, cu_seqlens, num_tokens, rule, routed, noise)
            gate_losses = dict(zip(self._gate_loss_names, self._gate_losses(batch), strict=True))
            weights, losses = self._balancer(weights, batch, gate_losses)
        counts = routed.counts if ids is routed.ids else count_slots(ids, len(self.weight))
        load = self.local_tokens_per_expert if self.training and backward_may_follow() else None
        if not self._will_be_repeated():
            self._stats.add(counts, num_tokens, rule.k, losses, load)
        if padding is not None and self._serves_padding:
            free = route(logits, None, self.expert_bias, backend, rule._replace(losses=False))
            ids, weights = free.ids.where(padding[:, None], ids), free.weights.where(padding[:, None], weights)
        return Routing(ids, weights)

    def logits(self, tokens: Tensor, padding: Tensor | None = None) -> Tensor:
        """[T, H] -> [T, E]. The rows that `padding` [T] marks may hold anything, even NaN, and must not be read."""
        return gate(self._jitter(tokens), self.weight, self.bias, padding, self._gating_dtype(tokens))

    def reset_global_aux_loss_tracker(self) -> None:
        self._balancer.step_counts.zero_()

    def _rule(self) -> Rule:
        config = self.config
        if torch.compiler.is_compiling():
            check_config(config, self.ep_size)
        elif vars(config) != self._checked:  # the checks would be a tenth of the time to decode a token
            check_config(config, self.ep_size)
            self._checked = dict(vars(config))
        if config.moe_router_enable_expert_bias != (self.expert_bias is not None):
            raise ValueError("moe_router_enable_expert_bias cannot change once the router is built.")
        k, scale = config.moe_router_topk, float(config.moe_router_topk_scaling_factor or 1)
        if config.moe_router_load_balancing_type == "sinkhorn":
            return Rule(k, pre_softmax=True, losses=self.training, score="sigmoid" if k == 1 else "softmax")
        groups = 1, 1, 1
        if limit := group_limit(config, self.ep_size):
            score = self._group_score or getattr(config, "group_score", None) or limit.default_score
            few = {"max": 1, "top2_sum": 2, "topk_sum": max(k // limit.keep, 1)}[score]  # DeepSeek-V2, V3, Megatron
            groups = limit.num_groups, limit.keep, min(few, len(self.weight) // limit.num_groups)
        return Rule(k, config.moe_router_pre_softmax, scale, self.training, *groups, config.moe_router_score_function)

    def _capacity(self, num_tokens: Tensor) -> Tensor:
        config = self.config
        return capacity_of(num_tokens, config.moe_router_topk, len(self.weight), config.moe_expert_capacity_factor or 0)

    def _jitter(self, tokens: Tensor) -> Tensor:
        spread = self.config.moe_input_jitter_eps
        if spread is None or not (self.training or self._jitters_in_eval):
            return tokens
        low, high = (tokens.new_full((), 1 + sign * spread) for sign in (-1, 1))
        return tokens * (low + torch.rand_like(tokens) * (high - low))

    # The gates of gates.py override these three.

    def _add_noise(self, logits: Tensor, tokens: Tensor, padding: Tensor | None) -> tuple[Tensor, Noise | None]:
        return logits, None

    def _drop(self, ids: Tensor, weights: Tensor, num_tokens: Tensor) -> tuple[Tensor, Tensor]:
        if self.config.moe_expert_capacity_factor is None:
            return ids, weights
        dropped = over_capacity(ids, weights, self._capacity(num_tokens), self.config.moe_token_drop_policy)
        return ids.masked_fill(dropped, -1), weights.masked_fill(dropped, 0)

    def _gate_losses(self, batch: Batch) -> list[Tensor]:
        """This rank's parts of the losses that `_gate_loss_names` names."""
        return []

    # Megatron has a recompute, random streams and a replay switch of its own, so its router overrides these three.

    def _will_be_repeated(self) -> bool:
        """Whether this pass will be made again outside backward, where that cannot be recognised as a recompute."""
        return False

    def _force_balance(self, logits: Tensor) -> Tensor:
        """For benchmarks: random logits, through which the gradient passes as if they were the real ones."""
        if not self.config.moe_router_force_load_balancing:
            return logits
        return torch.randn_like(logits) + (logits - logits.detach())

    def _replay(self, ids: Tensor, logits: Tensor) -> Tensor | None:
        return self._tape.note(ids)

    def _follow_weight(self) -> None:
        """Keep the router's own state on its weight's device. As buffers it would be cast, saved and broadcast."""
        device, balancer = self.weight.device, self._balancer
        if device != balancer.scale.device and device.type != "meta":
            with torch.inference_mode(False):
                balancer.scale, balancer.step_counts = balancer.scale.to(device), balancer.step_counts.to(device)
                self._stats.move_to(device)
                if self.local_tokens_per_expert is not None:
                    self.local_tokens_per_expert = self.local_tokens_per_expert.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        bias = self.expert_bias
        super()._apply(fn, recurse)
        if bias is not None and self.expert_bias is not None and self.expert_bias.dtype != bias.dtype:
            self.expert_bias = bias.to(self.expert_bias.device)  # in 16 bits its small steps would round to nothing
        self._follow_weight()  # now and not in the next call, which may be compiled or captured
        return self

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
