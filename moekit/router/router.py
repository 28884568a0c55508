"""The router: tokens in, expert ids and weights out."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.config import (
    BACKENDS,
    GROUP_SCORES,
    Config,
    MoESpec,
    check_choice,
    check_count,
    init_methods,
    quantile_scope,
)
from moekit.distributed.copying import SharesGroups
from moekit.distributed.filling import fill
from moekit.kernels.routing_ops import choose_top_k
from moekit.kernels.selective import only_products_saved
from moekit.router import hashing, quantile
from moekit.router.balancer import Balancer
from moekit.router.batch import Batch, Routing, check_input, count_tokens
from moekit.router.capacity import fill_to_capacity
from moekit.router.gating import linear
from moekit.router.options import OptionsReader, RouterOptions
from moekit.router.parts import RouterParts
from moekit.router.statistics import RunningStats

_FP32_BUFFERS = ("expert_bias", *quantile.SAVED)  # in 16 bits their small steps would round to nothing
_RUNNING = ("local_tokens_per_expert", *quantile.RUNNING)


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
        self._options_reader = OptionsReader(config, group_score, backend)

        self.frozen_expert_bias = False
        for name in (*_FP32_BUFFERS, "tid2eid"):
            self.register_buffer(name, None)
        vars(self).update(dict.fromkeys(_RUNNING))
        if spec.has_expert_bias:
            with torch.inference_mode(False):  # these change in place, in any mode
                self.expert_bias = torch.zeros(spec.num_experts, dtype=torch.float32, device=device)
                self.local_tokens_per_expert = torch.zeros(spec.num_experts, dtype=torch.int64, device="cpu")
        quantiles = quantile.BY_SCOPE[quantile_scope(config)]
        with torch.inference_mode(False):
            for name, tensor in quantiles.initial_state(config, device).items():
                setattr(self, name, torch.zeros_like(tensor, device="cpu") if name in _RUNNING else tensor)

        self.router_parts = RouterParts(
            quantiles=quantiles,
            balancer=Balancer(config, sequence_group, batch_group),
            statistics=RunningStats(spec.num_experts),
        )
        self._follow_weight()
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
        options = self._read_options()
        check_input(x, padding_mask, self.weight)
        self._follow_weight()
        tokens = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
        padding = None if padding_mask is None else padding_mask.flatten()

        # Score every expert, and take the k best.
        skipped = parts.padding.skipped(padding)
        gate_logits = self.logits(tokens, skipped)
        logits = parts.gate.override_logits(self, gate_logits, options)
        logits, noise = parts.noise(self, logits, tokens, skipped)
        rule = options.training_rule if self.training else options.eval_rule
        top_k = choose_top_k(logits, padding, self.expert_bias, options.backend, rule)
        num_tokens = count_tokens(logits, padding)
        batch = Batch(options, rule, self.training, x.shape[:-1], padding, cu_seqlens, num_tokens, logits, noise, top_k)

        # Overrule that choice where asked to, and drop what does not fit.
        balanced_ids = parts.quantiles(self, batch)
        if expert_ids is None:
            hashed_ids = self._hashed_ids(input_ids, batch)
            expert_ids = balanced_ids if hashed_ids is None else hashed_ids
        routing = parts.selector(self, batch, expert_ids)
        routing = parts.capacity(routing, batch)

        # Attach the losses, and count.
        losses: list[Tensor] = []
        if self.training:
            routing, losses = parts.balancer(routing, batch, parts.gate_losses)
        parts.statistics.add(routing, batch, losses, self.local_tokens_per_expert)
        parts.observer(self, gate_logits, routing, batch)
        return parts.padding.serve(routing, batch, self.expert_bias)

    def logits(self, tokens: Tensor, padding: Tensor | None = None) -> Tensor:
        """[T, H] -> [T, E]. The rows that `padding` [T] marks may hold anything, even NaN, and must not be read."""
        options = self._read_options()
        tokens = self.router_parts.gate.jitter(tokens, options, self.training)
        return linear(tokens, self.weight, self.bias, padding, options.gating_dtype or tokens.dtype)

    def forward(
        self, x: Tensor, padding_mask: Tensor | None = None, *, as_ids: bool = False, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Megatron's `(probs, routing_map)`, both [T, E], or with `as_ids` the result of `route`.

        A layer passes `as_ids` instead of calling `route`, because wrappers that gather parameters just
        in time (Megatron's DDP, FSDP) do so in a module's call hooks.
        """
        with only_products_saved():
            routing = self.route(x, padding_mask, **options)
        return routing if as_ids else self._as_maps(routing, x.dtype)

    def set_layer_number(self, layer_number: int) -> None:
        """Say which of the model's layers this is, from 1. The first `moe_num_hash_layers` route by token id."""
        check_count("layer_number", layer_number)
        self.layer_number = layer_number
        if layer_number <= getattr(self.config, "moe_num_hash_layers", 0):
            self._become_hash_layer()
        elif self.tid2eid is not None:
            raise ValueError(f"This is a hash layer already, which layer_number={layer_number} would not be.")

    def compose(self, **parts: Any) -> None:
        """Replace some `RouterParts`, as the model is built. The parts' interfaces are moekit's own, and may change."""
        self.router_parts = dataclasses.replace(self.router_parts, **parts)
        self._follow_weight()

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
        first_state = quantile.BY_SCOPE[quantile_scope(self.config)].initial_state(self.config, "cpu")
        if self.tid2eid is not None:
            first_state["tid2eid"] = self._placeholder_table(torch.device("cpu"))
        for name, tensor in first_state.items():
            if (own := getattr(self, name)) is not None:
                own.copy_(tensor)

    def train(self, mode: bool = True) -> Self:
        if mode and "transformers.trainer" in sys.modules:
            from moekit.router.trainer import join_calling_trainer  # which imports this module

            join_calling_trainer()
        return super().train(mode)

    def reset_global_aux_loss_tracker(self) -> None:
        self.router_parts.balancer.step_counts.zero_()

    def _read_options(self) -> RouterOptions:
        return self._options_reader.read(self.config, self.ep_size)

    def _become_hash_layer(self) -> None:
        """No bias sways its choice. The buffers that are left are those of Megatron's checkpoints."""
        if self.tid2eid is None:
            self.tid2eid = self._placeholder_table(self.weight.device)
        self.expert_bias = None
        vars(self).update(dict.fromkeys(_RUNNING))
        self._options_reader.route_by_hash()
        self.compose(quantiles=quantile.NoQuantiles())

    def _placeholder_table(self, device: torch.device) -> Tensor:
        config = self.config
        assert config.hash_moe_vocab_size is not None  # which was checked with the config
        return hashing.placeholder_table(
            config.hash_moe_vocab_size, config.moe_router_topk, config.num_moe_experts, device
        )

    def _hashed_ids(self, input_ids: Tensor | None, batch: Batch) -> Tensor | None:
        if self.layer_number is None and getattr(self.config, "moe_num_hash_layers", 0) > 0:
            raise ValueError(
                "With moe_num_hash_layers, each layer must know its place. "
                "Give MoELayer a layer_number, or call the router's set_layer_number."
            )
        if self.tid2eid is None or self.router_parts.gate.is_forced(self, batch.options):
            return None
        return hashing.look_up(self.tid2eid, input_ids, batch)

    def _as_maps(self, routing: Routing, input_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        ids, weights = routing
        options = self._read_options()
        shape = (ids.shape[0], len(self.weight))
        columns = ids.clamp(min=0)
        probs = weights.new_zeros(shape).scatter_add(1, columns, weights)
        routing_map = ids.new_zeros(shape).scatter_add_(1, columns, (ids >= 0).long()).bool()
        if options.pads_to_capacity:
            routing_map = fill_to_capacity(routing_map, options)
        return probs.to(options.gating_dtype or input_dtype), routing_map

    def _follow_weight(self) -> None:
        """Keep the router's own state on its weight's device. As buffers it would be cast, saved and broadcast."""
        device = self.weight.device
        parts = self.router_parts
        for name in _FP32_BUFFERS:
            buffer = self._buffers.get(name)
            if buffer is not None and buffer.dtype != torch.float32:  # from `assign=True`, say
                with torch.inference_mode(False):
                    setattr(self, name, buffer.float())
        in_place = parts.balancer.scale.device == parts.statistics.counts.device == device
        if in_place or device.type == "meta":
            return
        with torch.inference_mode(False):
            parts.balancer.move_to(device)
            parts.statistics.move_to(device)
            for name in _RUNNING:
                if (tensor := getattr(self, name)) is not None:
                    setattr(self, name, tensor.to(device))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._follow_weight()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda` and `bfloat16` call."""
        before = {name: buffer for name in _FP32_BUFFERS if (buffer := getattr(self, name)) is not None}
        super()._apply(fn, recurse)
        for name, buffer in before.items():
            if (after := getattr(self, name)).dtype != buffer.dtype:
                setattr(self, name, buffer.to(after.device))
        self._follow_weight()  # now and not in the next call, which may be compiled or captured
        return self
