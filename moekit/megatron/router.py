"""moekit's router as a `TopKRouter`, with stock's arguments, attributes, random streams and replay switch."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor, nn

from moekit.config import Config, check_values
from moekit.megatron import compat, stock_routing
from moekit.megatron.checkpoints import DEFAULTED
from moekit.megatron.hook_detection import cached_check, depends_on, has_global_hook, has_hook, patch_on, say_once
from moekit.megatron.patching import override_attrs
from moekit.megatron.router_parts import Balancer, StatsUnderSchedule, show_tensor_metrics
from moekit.router import router as core
from moekit.router.expert_bias import BIAS_BUFFERS, BIAS_COUNTS
from moekit.router.options import Batch, RouterOptions
from moekit.router.router import Routing

_NO_GROUPS = SimpleNamespace(**dict.fromkeys(("tp", "expt_tp", "cp", "tp_cp", "tp_dp_cp")))
# Stock's constructor makes these, or those of them that its version knows, and moekit's makes them again.
_STOCK_STATE = (*BIAS_BUFFERS, *BIAS_COUNTS, "tid2eid", "global_tokens_per_expert", "ga_steps")


def call_router(
    module: nn.Module,
    config: TransformerConfig,
    x: Tensor,  # [s, b, H]
    padding: Tensor | None,  # [s, b]
    *,
    input_ids: Tensor | None = None,
    packed_seq_params: Any = None,
    **options: Any,  # that only moekit's router takes
) -> Routing:
    """Route with whatever is in a layer's `router` slot: moekit's router, a wrapper around it, or another's.

    Where outside code can see the call, it has stock's arguments and returns stock's [T, E] maps.
    """
    if isinstance(module, core.Router) and not (isinstance(module, Router) and _is_hooked(module)):
        routing = module(x, padding, as_ids=True, input_ids=input_ids, packed_seq_params=packed_seq_params, **options)
        return core.at_least_fp32(routing)

    k = max(config.moe_router_topk, getattr(module, "topk", 0))
    arguments = compat.router_arguments(input_ids=input_ids, packed_seq_params=packed_seq_params)
    arguments |= {name: value for name, value in options.items() if value is not None}
    own = core.find_router(module)
    if not isinstance(own, Router):
        probs, routing_map = module(x, padding, **arguments)
        return stock_routing.as_routing(probs, routing_map, padding, k)

    say_once("moekit's router gives [tokens, experts] maps, which is slower, because it has a hook or a wrapper.")
    calls = own.calls_with_maps
    serving: AbstractContextManager = nullcontext()
    if padding is not None:  # stock gives padding experts too, and Megatron's routing trace counts on that
        serving = override_attrs(own, router_parts=dataclasses.replace(own.router_parts, serves_padding=True))
    with serving:
        probs, routing_map = module(x, padding, **arguments)
    if own.calls_with_maps == calls:  # a wrapper has called its `gating` and `routing`, and not its `forward`
        stock_routing.count_routes(own, probs, routing_map, padding)
    return stock_routing.as_routing(probs, routing_map, padding, k)


@cached_check
def _is_hooked(router: "Router") -> bool:
    depends_on(router)
    return _has_other_forward(type(router)) or has_hook(router) or has_global_hook()


@torch.compiler.assume_constant_result
def _has_other_forward(kind: type) -> bool:
    classes = kind.__mro__
    return any(patch_on(owner, ("forward",)) for owner in classes[: classes.index(Router) + 1])


class Router(core.Router, TopKRouter):
    """`moekit.Router` for [s, b, H], with its losses scaled by Megatron's schedules and shown in Megatron's log.

    Stock's methods are inherited. They do the routing only once outside code has patched something that they use.
    Without `pg_collection`, the losses are taken over this rank's tokens alone.
    With `stock_weights`, the initial weights are those that stock would draw.
    """

    config: TransformerConfig
    layer_number: int | None
    router_replay: Any
    topk: int
    tensor_model_parallel = False  # tells Megatron-FSDP that each rank has the whole weight
    defaulted_keywords: frozenset[str] = frozenset()  # see `note_changed_defaults`

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection | None = None,
        *,
        is_mtp_layer: bool = False,
        hash_moe_layer_threshold: int | None = None,
        per_document_loss: bool = False,
        stock_weights: bool = False,
        **options: Any,
    ) -> None:
        compat.refuse_unknown_fields(config)
        if groups := pg_collection:
            options |= {"ep_size": groups.ep.size(), "sequence_group": groups.tp_cp, "batch_group": groups.tp_dp_cp}
        self._groups = groups or _NO_GROUPS
        self._draws_as_stock = stock_weights and config.perform_initialization
        self.is_mtp_layer = is_mtp_layer
        self.hash_moe_layer_threshold = hash_moe_layer_threshold
        with override_attrs(config, perform_initialization=config.perform_initialization and not stock_weights):
            super().__init__(config, **options)
        self._balancer = Balancer(config, options.get("sequence_group"), options.get("batch_group"))
        self.compose(
            jitters_in_eval=True,  # as stock
            balancer=self._balancer,
            statistics=StatsUnderSchedule(config, self.router_parts.statistics.gate_loss_names),
            observer=show_tensor_metrics if compat.HAS_TENSOR_METRICS else None,
        )
        self._per_document_loss = per_document_loss
        self._tp_rank = groups.tp.rank() if groups and config.sequence_parallel else 0
        self.mtp_layer_number: int | None = None  # set by a hybrid stack
        self.calls_with_maps = 0
        self.mark_parameters()

    def _create_parameters(self, config: Config, has_bias: bool, device: torch.device | str | None) -> None:
        """Stock's constructor runs, with any patch that it has. Its counts then make way for moekit's, in integers."""
        without_gpu = (
            nullcontext() if torch.cuda.is_available() else override_attrs(torch.cuda, current_device=lambda: "cpu")
        )
        with (
            override_attrs(config, add_bias_linear=has_bias, perform_initialization=self._draws_as_stock),
            override_attrs(self, reset_parameters=partial(TopKRouter.reset_parameters, self)),
            without_gpu,
            nullcontext() if device is None or self._draws_as_stock else torch.device(device),
        ):
            place = {"is_mtp_layer": self.is_mtp_layer, "hash_moe_layer_threshold": self.hash_moe_layer_threshold}
            TopKRouter.__init__(self, config, self._groups, **compat.router_arguments(**place))
        self.built_settings = stock_routing.settings_of(self)
        self._follows_global_load = self.ga_steps is not None
        for name in _STOCK_STATE:
            if hasattr(self, name):
                delattr(self, name)
        self.global_tokens_per_expert: Tensor | None = None
        self.ga_steps: Tensor | None = None
        self._viewed_counts: Tensor | None = None
        for parameter in self.parameters():
            if not parameter.is_meta:  # stock draws on the CPU
                parameter.data = parameter.data.to(device)
        if self.bias is not None and not self._draws_as_stock:
            self.bias.data.zero_()

    def __setattr__(self, name: str, value: Any) -> None:
        """A subclass's `self.gating = nn.Linear(...)` would otherwise stay hidden behind stock's method."""
        super().__setattr__(name, value)
        if isinstance(value, nn.Module) and hasattr(TopKRouter, name):
            self.__dict__[name] = value

    def mark_parameters(self) -> None:
        if self.defaulted_keywords:
            vars(self.weight)[DEFAULTED] = self.defaulted_keywords
        for parameter in self.parameters():
            vars(parameter)["sequence_parallel"] = self.config.sequence_parallel  # Megatron sums their gradients
            if getattr(self.config, "moe_router_skip_muon", False):
                vars(parameter)["use_muon"] = False

    def reset_parameters(self) -> None:
        """Megatron-FSDP calls this for a router that was built on the meta device, and it then draws as stock's."""
        if self.config.init_model_with_meta_device:
            TopKRouter.reset_parameters(self)
        else:
            super().reset_parameters()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        was_meta = self.weight.is_meta
        super()._apply(*args, **kwargs)
        if was_meta:  # then the parameters are new objects
            self.mark_parameters()
        return self

    def set_layer_number(self, layer_number: int | None) -> None:
        """Stock decides which layers route by hash, since a hybrid stack counts them in its own way."""
        if layer_number is None:
            self.layer_number = None
            return
        TopKRouter.set_layer_number(self, layer_number)
        if self.tid2eid is not None:
            if self.tid2eid.is_meta:  # nothing would fill it later
                self.tid2eid = self._placeholder_table(torch.device(torch.cuda.current_device()))
            self._become_hash_layer()
            self.built_settings = stock_routing.settings_of(self)
        if self.router_replay is not None:  # which stock tells only from 0.19
            self.router_replay.layer_number = layer_number

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        padding_mask: Tensor | None = None,
        input_ids: Tensor | None = None,
        packed_seq_params: Any = None,
        *,
        cu_seqlens: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        """`padding_mask` is [s, b], and `input_ids` [b, s].

        Documents' boundaries are those of the whole sequence, before ranks split it.
        """
        if cu_seqlens is None and packed_seq_params is not None and self._per_document_loss:
            padded = packed_seq_params.cu_seqlens_q_padded
            cu_seqlens = packed_seq_params.cu_seqlens_q if padded is None else padded
        own_boundaries = None
        if cu_seqlens is not None and self.training and "seq_aux_loss" in self.read_options().loss_coefficients:
            own_boundaries = self._own_boundaries(cu_seqlens, x)
        if not options.get("as_ids"):
            self.calls_with_maps += 1
        if not (patch := stock_routing.find_patch(self)):
            if self.tid2eid is not None and input_ids is not None:
                options["input_ids"] = input_ids.t()
            return super().forward(x, padding_mask, cu_seqlens=own_boundaries, **options)

        self._refuse_if_lost(patch, own_boundaries is not None, options.get("expert_ids") is not None)
        say_once(f"moekit routes with Megatron's own methods, which is slower, because {patch} is patched.")
        arguments = compat.router_arguments(input_ids=input_ids, packed_seq_params=packed_seq_params)
        probs, routing_map = TopKRouter.forward(self, x, padding_mask, **arguments)
        stock_routing.count_routes(self, probs, routing_map, padding_mask)
        if options.get("as_ids"):
            return stock_routing.as_routing(probs, routing_map, padding_mask, self.topk)
        return probs, routing_map

    def routing(self, logits: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Stock's, for outside code that has logits [s, b, E] of its own."""
        has_documents = self._per_document_loss and kwargs.get("packed_seq_params") is not None
        by_document = has_documents and self.training and "seq_aux_loss" in self.read_options().loss_coefficients
        self._refuse_if_lost("routing(logits)", by_document)
        return super().routing(logits, *args, **kwargs)

    def follow_weight(self) -> None:
        super().follow_weight()
        counts = self.router_parts.balancer.step_counts
        if self._follows_global_load and counts is not self._viewed_counts:
            # Stock's names for the running counts of `global_aux_loss`. Its methods add to them in place.
            with torch.inference_mode(False):
                self.global_tokens_per_expert = counts[:-1]
                self.ga_steps = counts[-1]
            self._viewed_counts = counts

    def _refuse_if_lost(self, what: str, by_document: bool, has_ids: bool = False) -> None:
        lost = "per_document_loss" if by_document else "expert_ids" if has_ids else stock_routing.lost_on_stock(self)
        if lost := "batch_invariant_mode" if self._fixed_options.batch_invariant else lost:
            raise ValueError(f"{what} needs Megatron's own routing, which cannot do {lost}. Leave out one of the two.")

    def route(self, *args: Any, **kwargs: Any) -> Routing:
        config = self.config
        number = self.layer_number
        balancer = self._balancer
        if self.is_mtp_layer and number is not None:  # these follow the model's own layers in the log
            number = config.num_layers + min(self.mtp_layer_number or number, config.mtp_num_layers or number)
            balancer.repeats = config.mtp_num_layers if config.mtp_use_repeated_layer else 1
        balancer.layer_number = number
        return super().route(*args, **kwargs)

    def _forced_logits(self, logits: Tensor, options: RouterOptions) -> Tensor:
        """From stock's random streams."""
        if options.forces_balance:
            logits = moe_utils.apply_random_logits(logits)
        if options.forced_bias is not None:
            logits = moe_utils.apply_biased_logits(logits, options.forced_bias, self.layer_number)
        return logits

    def _replayed_ids(self, ids: Tensor, batch: Batch) -> Tensor | None:
        """Obeys Megatron's `RouterReplay`, unless moekit's own replay is on."""
        replayed = super()._replayed_ids(ids, batch)
        if replayed is not None or self.router_replay is None:
            return replayed
        k = batch.rule.k
        own = torch.where(ids < 0, torch.arange(k, device=ids.device), ids)  # stock cannot replay a -1
        _, chosen = self.router_replay.get_replay_topk(
            batch.logits.detach(), k, None, None, lambda *_, **__: (None, own)
        )
        return None if chosen is own else chosen

    def _own_boundaries(self, cu_seqlens: Tensor, x: Tensor) -> Tensor:
        """Context parallelism takes an equal part of each document, and sequence parallelism a run of the result."""
        split = dict.fromkeys(("attention_cp_layout", "linear_cp_layout"), ("zigzag",))
        needs = {"mlp_chunks_for_training": (1,), **(split if self.config.context_parallel_size > 1 else {})}
        check_values(self.config, needs, "per_document_loss")
        boundaries = cu_seqlens // self.config.context_parallel_size
        if not (self.config.sequence_parallel and self.config.tensor_model_parallel_size > 1):
            return boundaries
        if x.shape[1] != 1:
            raise ValueError(
                f"With sequence parallelism, packed documents must come as [t, 1, H], not {list(x.shape)}."
            )
        return (boundaries - self._tp_rank * len(x)).clamp(0, len(x))


class _Gate(Router):
    """A gate's draws come from the current stream, which `TransformerBlock` forks by rank and a recompute restores."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.compose(jitters_in_eval=False)
        self.mark_parameters()  # again, for those that a subclass of Megatron's router has added since


def with_gate(gate: type[core.Router]) -> type[Router]:
    """The router that routes as `gate` does, under Megatron."""
    return type(gate.__name__, (_Gate, gate), {})
