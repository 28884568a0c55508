"""The router: tokens in, expert ids and weights out."""

import copy
import dataclasses
import sys
from collections.abc import Callable
from itertools import repeat
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.config import BACKENDS, GROUP_SCORES, Config, MoESpec, check_choice, check_count, init_methods
from moekit.distributed.copying import SharesGroups
from moekit.distributed.initialization import fill
from moekit.kernels import invariant
from moekit.kernels.eager import safe_for_selective_checkpointing
from moekit.kernels.route.gating import gating_linear
from moekit.kernels.route.routing import choose_top_k
from moekit.router import selection
from moekit.router.expert_bias import BIAS_BUFFERS, BIAS_COUNTS, QUANTILES_BY_SCOPE, Quantiles
from moekit.router.loss_scale import follow_loss_scaling
from moekit.router.losses import Balancer, GateLosses
from moekit.router.options import LIVE_FIELDS, Batch, Count, FixedOptions, Noise, RouterOptions, resolve_options
from moekit.router.replay import Tape
from moekit.router.statistics import RunningStats
from moekit.torch_internals import BUFFERS


class Routing(NamedTuple):
    expert_ids: Tensor  # [T, k] int64, best first; -1 for padding and for a dropped route
    weights: Tensor  # [T, k] in at least fp32; 0 where the id is -1


@dataclasses.dataclass(frozen=True, kw_only=True)
class RouterParts:
    """In the order in which a call meets them. Megatron's router, the gates, `moefy` and `shard` each replace some."""

    serves_padding: bool = False  # whether padding gets experts. Either way it counts in no loss, capacity or statistic
    jitters_in_eval: bool = False
    # In training: (router, logits, tokens, padding) -> the noisy logits, and what the gate's losses need of the noise.
    noise: Callable[[Any, Tensor, Tensor, Tensor | None], tuple[Tensor, Noise]] | None = None
    quantiles: Quantiles | None
    tape: Tape = dataclasses.field(default_factory=Tape)
    # (ids, weights, batch) -> which routes [T, k] to drop, if any. By default, those over their expert's capacity.
    drop_rule: Callable[[Tensor, Tensor, Batch], Tensor | None] | None = None
    gate_losses: GateLosses | None = None
    balancer: Balancer
    statistics: RunningStats
    # Is shown (router, the gate's own logits, routing, batch), for a framework that has metrics of its own.
    observer: Callable[[Any, Tensor, Routing, Batch], None] | None = None
    bias_group: ProcessGroup | None = None  # the ranks whose loads update the expert bias. None for all


class Router(SharesGroups, nn.Module):
    """Top-k routing, with optional limits on groups or devices and on each expert's load.

    In training mode the aux and z losses ride on the weights' autograd graph, so the caller adds nothing
    to the loss. `bias`, `group_score` and `backend` default to the config's `router_bias` and namesakes.
    `sequence_group` and `batch_group` are those of a `Balancer`. A gate of your own overrides `logits` or `route`.
    """

    expert_bias: Tensor | None  # [E] fp32
    local_tokens_per_expert: Tensor | None  # [E] int64: the load since `expert_bias` was last updated
    tid2eid: Tensor | None  # [hash_moe_vocab_size, k] int32: a hash layer's experts for each token id
    layer_number: int | None = None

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
        spec = MoESpec.resolve(config, ep_size)
        check_choice("group_score", group_score, (None, *GROUP_SCORES))
        check_choice("backend", backend, (None, *BACKENDS))
        self._create_parameters(config, spec.has_router_bias if bias is None else bias, device)
        self.config = config
        self.ep_size = ep_size
        self._fixed_options = FixedOptions.of(config, group_score, backend)
        self._last_options: tuple[list, RouterOptions] | None = None  # with the values that they were resolved from

        self.frozen_expert_bias = False
        for name in (*BIAS_BUFFERS, "tid2eid"):
            self.register_buffer(name, None)
        vars(self).update(dict.fromkeys(BIAS_COUNTS))
        quantiles = QUANTILES_BY_SCOPE[self._fixed_options.quantile_scope]
        with torch.inference_mode(False):  # these change in place, in any mode
            if spec.has_expert_bias:
                self.expert_bias = torch.zeros(spec.num_experts, dtype=torch.float32, device=device)
                self.local_tokens_per_expert = torch.zeros(spec.num_experts, dtype=torch.int64, device="cpu")
            for name, tensor in (quantiles.initial_state(config, device) if quantiles else {}).items():
                setattr(self, name, torch.zeros_like(tensor, device="cpu") if name in BIAS_COUNTS else tensor)

        self.router_parts = RouterParts(
            quantiles=quantiles,
            balancer=Balancer(config, sequence_group, batch_group),
            statistics=RunningStats(spec.num_experts),
        )
        if spec.dispatch.batch_invariant_mode:
            self.make_batch_invariant()
        self.follow_weight()
        follow_loss_scaling()
        if config.perform_initialization:
            self.reset_parameters()

    def _create_parameters(self, config: Config, has_bias: bool, device: torch.device | str | None) -> None:
        """Under Megatron, stock's constructor does this."""
        nn.Module.__init__(self)
        self.weight = nn.Parameter(
            torch.empty(config.num_moe_experts, config.hidden_size, dtype=config.params_dtype, device=device)
        )
        self.bias = nn.Parameter(self.weight.new_zeros(len(self.weight))) if has_bias else None

    def route(
        self,
        x: Tensor,
        padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        expert_ids: Tensor | None = None,
        input_ids: Tensor | None = None,
    ) -> Routing:
        """Route `x` [..., H].

        Args:
            padding_mask: has the shape `x.shape[:-1]`, and True marks padding.
            cu_seqlens: the boundaries of packed documents, for `seq_aux_loss`.
            expert_ids: [..., k], to use in place of the router's own choice.
            input_ids: [...], the tokens' ids in the vocabulary. Only a hash layer reads them.
        """
        parts = self.router_parts
        options = self.read_options()
        is_invariant = self._fixed_options.batch_invariant
        if is_invariant and not invariant.is_on():  # then it was not `forward` that called
            route = invariant.batch_invariant(Router.route, options.backend)
            return route(self, x, padding_mask, cu_seqlens, expert_ids, input_ids)
        check_input(x, padding_mask, self.weight)
        self.follow_weight()
        tokens = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
        padding = None if padding_mask is None else padding_mask.flatten()

        # Score every expert, and take the k best.
        unread = None if parts.serves_padding else padding
        gate_logits = self.logits(tokens, unread)
        logits = gate_logits
        if options.forces_balance or options.forced_bias is not None:
            logits = self._forced_logits(gate_logits, options)
        is_forced = logits is not gate_logits
        noise = None
        if parts.noise is not None and self.training:
            logits, noise = parts.noise(self, logits, tokens, unread)
        # With the losses' sums or a mask the kernel is another, which need not add a row up in the same order.
        rule = options.training_rule if self.training or is_invariant else options.eval_rule
        mask = logits.new_zeros(len(logits), dtype=torch.bool) if is_invariant and padding is None else padding
        top_k = choose_top_k(logits, mask, self.expert_bias, options.backend, rule)
        num_tokens = _count_tokens(logits, padding)
        batch = Batch(options, rule, self.training, x.shape[:-1], padding, cu_seqlens, num_tokens, logits, noise, top_k)

        # Overrule that choice where asked to, and drop what does not fit.
        other_ids = self._overruling_ids(batch, expert_ids, input_ids, is_forced)
        ids, weights = (top_k.ids, top_k.weights) if other_ids is None else selection.weigh(other_ids, batch)
        drop_rule = parts.drop_rule or (None if options.capacity_factor is None else selection.over_capacity)
        if drop_rule is not None and (dropped := drop_rule(ids, weights, batch)) is not None:
            ids = ids.masked_fill(dropped, -1)
            weights = weights.masked_fill(dropped, 0)

        # Attach the losses, and count.
        losses: list[Tensor] = []
        if self.training:
            weights, losses = parts.balancer(weights, batch, parts.gate_losses)
        parts.statistics.add(ids, batch, losses, self.local_tokens_per_expert)
        routing = Routing(ids, weights)
        if parts.observer is not None:
            parts.observer(self, gate_logits, routing, batch)

        if parts.serves_padding and padding is not None:
            unmasked = choose_top_k(logits, None, self.expert_bias, options.backend, options.eval_rule)
            return Routing(unmasked.ids.where(padding[:, None], ids), unmasked.weights.where(padding[:, None], weights))
        return routing

    def logits(self, tokens: Tensor, padding: Tensor | None = None) -> Tensor:
        """[T, H] -> [T, E]. The rows that `padding` [T] marks may hold anything, even NaN, and must not be read."""
        options = self.read_options()
        if options.jitter is not None and (self.training or self.router_parts.jitters_in_eval):
            low = tokens.new_full((), 1 - options.jitter)
            high = tokens.new_full((), 1 + options.jitter)
            tokens = tokens * (low + torch.rand_like(tokens) * (high - low))
        return gating_linear(tokens, self.weight, self.bias, padding, options.gating_dtype or tokens.dtype)

    def forward(
        self, x: Tensor, padding_mask: Tensor | None = None, *, as_ids: bool = False, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Megatron's `(probs, routing_map)`, both [T, E], or with `as_ids` the result of `route`.

        A layer passes `as_ids` instead of calling `route`, because wrappers that gather parameters just
        in time (Megatron's DDP, FSDP) do so in a module's call hooks.
        """
        route = self.route
        if self._fixed_options.batch_invariant:
            route = invariant.batch_invariant(route, self.read_options().backend)
        with safe_for_selective_checkpointing():
            routing = route(x, padding_mask, **options)
        return routing if as_ids else self.as_maps(routing, x.dtype)

    def set_layer_number(self, layer_number: int) -> None:
        """Say which of the model's layers this is, from 1. The first `moe_num_hash_layers` route by token id."""
        check_count("layer_number", layer_number)
        self.layer_number = layer_number
        if layer_number <= getattr(self.config, "moe_num_hash_layers", 0):
            self._become_hash_layer()
        elif self.tid2eid is not None:
            raise ValueError(f"This is a hash layer already, which layer_number={layer_number} would not be.")

    def make_batch_invariant(self) -> None:
        """Turn on `batch_invariant_mode`, as the model is built."""
        self._fixed_options = self._fixed_options._replace(batch_invariant=True)
        self._last_options = None
        self.read_options()  # which refuses what cannot go with it

    def compose(self, **parts: Any) -> None:
        """Replace some `RouterParts`, as the model is built. The parts' interfaces are moekit's own, and may change."""
        self.router_parts = dataclasses.replace(self.router_parts, **parts)
        self.follow_weight()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws from the CPU generator, so ranks with one seed get one router."""
        weight = torch.empty(self.weight.shape, dtype=torch.float32, device="cpu")
        init_methods(self.config)[0](weight)
        fill(self.weight, weight)
        if self.bias is not None:
            self.bias.zero_()
        if self.expert_bias is not None:
            self.expert_bias.zero_()
        quantiles = QUANTILES_BY_SCOPE[self._fixed_options.quantile_scope]
        first_state = quantiles.initial_state(self.config, "cpu") if quantiles else {}
        if self.tid2eid is not None:
            first_state["tid2eid"] = self._placeholder_table(torch.device("cpu"))
        for name, tensor in first_state.items():
            if (own := getattr(self, name)) is not None:
                own.copy_(tensor)

    def train(self, mode: bool = True) -> Self:
        follow_loss_scaling()  # as each call does, unless it is compiled
        if mode and "transformers.trainer" in sys.modules:
            from moekit.hf.trainer import join_calling_trainer  # which imports this module

            join_calling_trainer()
        return super().train(mode)

    def reset_global_aux_loss_tracker(self) -> None:
        self.router_parts.balancer.step_counts.zero_()

    def read_options(self) -> RouterOptions:
        """A script may change the config between calls. It is checked and resolved again only when it has changed."""
        if torch.compiler.is_compiling():  # the compiler has guards of its own
            return resolve_options(self.config, self.ep_size, self._fixed_options)
        values = [*map(getattr, repeat(self.config), LIVE_FIELDS, repeat(None)), self.ep_size]
        if self._last_options is None or values != self._last_options[0]:
            options = resolve_options(self.config, self.ep_size, self._fixed_options)
            self._last_options = copy.deepcopy(values), options  # a list may be changed in place
        return self._last_options[1]

    def _forced_logits(self, logits: Tensor, options: RouterOptions) -> Tensor:
        """For benchmarks: random logits, which pass their gradient on to the real ones."""
        return torch.randn_like(logits) + (logits - logits.detach()) if options.forces_balance else logits

    def _overruling_ids(
        self, batch: Batch, expert_ids: Tensor | None, input_ids: Tensor | None, is_forced: bool
    ) -> Tensor | None:
        """The experts [..., k] to use in place of the top-k, if any. A replay outranks the caller's `expert_ids`."""
        quantiles = self.router_parts.quantiles
        balanced_ids = None if quantiles is None else quantiles(self, batch)  # which also counts the batch
        if expert_ids is not None:
            ids: Tensor | None = expert_ids
        elif batch.options.has_hash_layers and self.layer_number is None:
            raise ValueError(
                "With moe_num_hash_layers, each layer must know its place. "
                "Give MoELayer a layer_number, or call the router's set_layer_number."
            )
        elif self.tid2eid is not None and not is_forced:
            ids = selection.hashed_ids(self.tid2eid, input_ids, batch)
        elif batch.options.uses_sinkhorn and batch.training:
            ids = selection.sinkhorn_ids(batch.logits, batch.padding, batch.rule.k)
        else:
            ids = balanced_ids
        replayed = self._replayed_ids(batch.top_k.ids if ids is None else ids, batch)
        return ids if replayed is None else replayed

    def _replayed_ids(self, ids: Tensor, batch: Batch) -> Tensor | None:
        """Takes the choice so far, which may be recorded, and returns the ids to use instead, if any."""
        tape = self.router_parts.tape
        return tape.exchange(ids) if torch.compiler.is_compiling() or tape.has_been_used else None

    def _become_hash_layer(self) -> None:
        """A hash layer has no bias. The buffers that it keeps are those of Megatron's checkpoints."""
        if self.tid2eid is None:
            self.tid2eid = self._placeholder_table(self.weight.device)
        self.expert_bias = None
        vars(self).update(dict.fromkeys(BIAS_COUNTS))
        self._fixed_options = self._fixed_options._replace(by_hash=True)
        self._last_options = None
        self.compose(quantiles=None)

    def _placeholder_table(self, device: torch.device) -> Tensor:
        config = self.config
        assert config.hash_moe_vocab_size is not None  # which was checked with the config
        return selection.placeholder_table(
            config.hash_moe_vocab_size, config.moe_router_topk, config.num_moe_experts, device
        )

    def as_maps(self, routing: Routing, input_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Megatron's `(probs, routing_map)`, both [T, E]."""
        ids, weights = routing
        options = self.read_options()
        shape = (ids.shape[0], len(self.weight))
        columns = ids.clamp(min=0)
        probs = weights.new_zeros(shape).scatter_add(1, columns, weights)
        routing_map = ids.new_zeros(shape).scatter_add_(1, columns, (ids >= 0).long()).bool()
        if options.pads_to_capacity:
            routing_map = selection.fill_to_capacity(routing_map, options)
        return probs.to(options.gating_dtype or input_dtype), routing_map

    def follow_weight(self) -> None:
        """Move the running totals to the weight's device. As buffers they would also be cast, saved and broadcast."""
        device = self.weight.device
        parts = self.router_parts
        for name in BIAS_BUFFERS:
            buffer = getattr(self, BUFFERS).get(name)
            if buffer is not None and buffer.dtype != torch.float32:  # from `assign=True`, say
                with torch.inference_mode(False):
                    setattr(self, name, buffer.float())
        in_place = parts.balancer.step_counts.device == parts.statistics.counts.device == device
        if in_place or device.type == "meta":
            return
        with torch.inference_mode(False):
            parts.balancer.move_to(device)
            parts.statistics.move_to(device)
            for name in BIAS_COUNTS:
                if (tensor := getattr(self, name)) is not None:
                    setattr(self, name, tensor.to(device))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.follow_weight()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda` and `bfloat16` call."""
        before = {name: buffer for name in BIAS_BUFFERS if (buffer := getattr(self, name)) is not None}
        super()._apply(fn, recurse)
        for name, buffer in before.items():
            if (after := getattr(self, name)).dtype != buffer.dtype:
                setattr(self, name, buffer.to(after.device))
        self.follow_weight()  # now and not in the next call, which may be compiled or captured
        return self


def find_router(module: nn.Module) -> Router | None:
    """`module` itself, or the router inside it: an adapter, such as PEFT's, may have put a wrapper in its place."""
    if isinstance(module, Router):
        return module
    return next((each for each in module.modules() if isinstance(each, Router)), None)


def at_least_fp32(routing: Routing) -> Routing:
    """With weights in at least fp32, since ids and counts travel in their dtype. Another's router may give 16 bits."""
    ids, weights = routing
    return Routing(ids, weights if weights.dtype in (torch.float32, torch.float64) else weights.float())


def without_padding(x: Tensor, padding_mask: Tensor | None) -> Tensor:
    """`x` [..., H] with zeros where `padding_mask` [...] is True."""
    return x if padding_mask is None else x.masked_fill(padding_mask[..., None], 0)


def check_input(x: Tensor, padding_mask: Tensor | None, weight: Tensor) -> None:
    """`x` [..., H] and `padding_mask` [...], for a router whose `weight` is [E, H]."""
    hidden = weight.shape[1]
    if x.shape[-1:] != (hidden,) or not x.is_floating_point():
        raise ValueError(f"The input must be floating point [..., {hidden}], but is {x.dtype} {list(x.shape)}.")
    if x.device != weight.device:
        raise ValueError(f"The input is on {x.device}, but the layer is on {weight.device}.")
    if padding_mask is not None and (padding_mask.shape != x.shape[:-1] or padding_mask.dtype != torch.bool):
        raise ValueError(
            f"padding_mask must be torch.bool {list(x.shape[:-1])}, with True for padding, "
            f"but is {padding_mask.dtype} {list(padding_mask.shape)}."
        )


def _count_tokens(logits: Tensor, padding: Tensor | None) -> Count:
    """Those that are not padding. In a traced graph it is a tensor, or the graph would fit only this many tokens.

    A dispatch mode changes nothing: it may cover a forward pass and not its recompute, and both must save alike.
    """
    if padding is not None:
        return (~padding).sum()
    count = logits.shape[0]
    is_traced = torch.compiler.is_compiling() or not isinstance(count, int)
    return logits.new_full((), count, dtype=torch.int64) if is_traced else count
