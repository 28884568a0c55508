"""moekit's router as a `TopKRouter`, with stock's arguments, attributes, random streams and replay switch."""

import dataclasses
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from moekit.config import Config, check_values
from moekit.megatron import compat, router_parts, stock_routing
from moekit.megatron.balancer import Balancer
from moekit.megatron.checkpoints.old_defaults import UNSAID
from moekit.megatron.hook_detection import say_once
from moekit.megatron.patching import override_attrs
from moekit.router import quantile, router
from moekit.router.padding import ServePadding
from moekit.router.parts import RouterParts

_NO_GROUPS = SimpleNamespace(**dict.fromkeys(("tp", "expt_tp", "cp", "tp_cp", "tp_dp_cp")))
_COUNTS = ("expert_bias", "local_tokens_per_expert", "global_tokens_per_expert", "ga_steps")
_NEWER_STATE = (*quantile.SAVED, *quantile.RUNNING, "tid2eid")  # which 0.16.1 lacks


class Router(router.Router, TopKRouter):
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
    unsaid_keywords: frozenset[str] = frozenset()  # see checkpoints/old_defaults.py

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
            gate=router_parts.Gate(jitters_in_eval=True),  # as stock
            selector=router_parts.Selector(),
            balancer=self._balancer,
            statistics=router_parts.RunningStats(config, self.router_parts.gate_losses.names),
            observer=router_parts.Observer(),
        )
        self._per_document_loss = per_document_loss
        self._tp_rank = groups.tp.rank() if groups and config.sequence_parallel else 0
        self.mtp_layer_number: int | None = None  # set by a hybrid stack
        self.calls_with_maps = 0
        self._mark_parameters()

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
        for name in (*_COUNTS, *_NEWER_STATE) if compat.IS_NEW else _COUNTS:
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
        if isinstance(value, torch.nn.Module) and hasattr(TopKRouter, name):
            self.__dict__[name] = value

    def _mark_parameters(self) -> None:
        if self.unsaid_keywords:
            vars(self.weight)[UNSAID] = self.unsaid_keywords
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
            self._mark_parameters()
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
        if self.router_replay is not None:  # which 0.16.1 does not tell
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
        if cu_seqlens is not None and self.training and "seq_aux_loss" in self._read_options().loss_coefficients:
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
        by_document = has_documents and self.training and "seq_aux_loss" in self._read_options().loss_coefficients
        self._refuse_if_lost("routing(logits)", by_document)
        return super().routing(logits, *args, **kwargs)

    def parts_serving_padding(self) -> RouterParts:
        """With these, padding gets experts as it does from stock. Megatron's routing trace counts on that."""
        self._follow_weight()
        return dataclasses.replace(self.router_parts, padding=ServePadding())

    def _follow_weight(self) -> None:
        super()._follow_weight()
        counts = self.router_parts.balancer.step_counts
        if self._follows_global_load and counts is not self._viewed_counts:
            # Stock's names for the running counts of `global_aux_loss`. Its methods add to them in place.
            with torch.inference_mode(False):
                self.global_tokens_per_expert = counts[:-1]
                self.ga_steps = counts[-1]
            self._viewed_counts = counts

    def _refuse_if_lost(self, what: str, by_document: bool, has_ids: bool = False) -> None:
        lost = "per_document_loss" if by_document else "expert_ids" if has_ids else stock_routing.lost_on_stock(self)
        if lost:
            raise ValueError(f"{what} needs Megatron's own routing, which cannot do {lost}. Leave out one of the two.")

    def route(self, *args: Any, **kwargs: Any) -> router.Routing:
        config = self.config
        number = self.layer_number
        balancer = self._balancer
        if self.is_mtp_layer and number is not None:  # these follow the model's own layers in the log
            number = config.num_layers + min(self.mtp_layer_number or number, config.mtp_num_layers or number)
            balancer.repeats = config.mtp_num_layers if config.mtp_use_repeated_layer else 1
        balancer.layer_number = number
        return super().route(*args, **kwargs)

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
        self.compose(gate=router_parts.Gate(jitters_in_eval=False))
        self._mark_parameters()  # again, for those that a subclass of Megatron's router has added since


def with_gate(gate: type[router.Router]) -> type[Router]:
    """The router that routes as `gate` does, under Megatron."""
    return type(gate.__name__, (_Gate, gate), {})
