"""moekit's router, with the arguments, random streams and replay switch of Megatron's."""

from typing import Any

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from moekit.config import check_values
from moekit.megatron import router_parts
from moekit.megatron.balancer import Balancer
from moekit.megatron.compat import new_replay
from moekit.router import router


class Router(router.Router):
    """`moekit.Router` for [s, b, H], with its losses scaled by Megatron's schedules and shown in Megatron's log.

    Without `pg_collection`, the losses are taken over this rank's tokens alone.
    """

    config: TransformerConfig
    tensor_model_parallel = False  # tells Megatron-FSDP that each rank has the whole weight

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection | None = None,
        *,
        is_mtp_layer: bool = False,
        per_document_loss: bool = False,
        **options: Any,
    ) -> None:
        if groups := pg_collection:
            options |= {"ep_size": groups.ep.size(), "sequence_group": groups.tp_cp, "batch_group": groups.tp_dp_cp}
        super().__init__(config, **options)
        self._balancer = Balancer(config, options.get("sequence_group"), options.get("batch_group"))
        self.compose(
            gate=router_parts.Gate(jitters_in_eval=True),  # as stock
            selector=router_parts.Selector(),
            balancer=self._balancer,
            statistics=router_parts.RunningStats(config, self.router_parts.gate_losses.names),
        )
        self.is_mtp_layer = is_mtp_layer
        self._per_document_loss = per_document_loss
        self._tp_rank = groups.tp.rank() if groups and config.sequence_parallel else 0
        self.layer_number: int | None = None
        self.mtp_layer_number: int | None = None  # set by a hybrid stack
        self.router_replay = new_replay(is_mtp_layer) if config.moe_enable_routing_replay else None
        self._mark_parameters()

    def _mark_parameters(self) -> None:
        for parameter in self.parameters():
            vars(parameter)["sequence_parallel"] = self.config.sequence_parallel  # Megatron sums their gradients
            if getattr(self.config, "moe_router_skip_muon", False):
                vars(parameter)["use_muon"] = False

    def set_layer_number(self, layer_number: int) -> None:
        self.layer_number = layer_number
        if self.router_replay is not None:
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
        """`padding_mask` is [s, b]. Documents' boundaries are those of the whole sequence, before ranks split it."""
        if cu_seqlens is None and packed_seq_params is not None and self._per_document_loss:
            padded = packed_seq_params.cu_seqlens_q_padded
            cu_seqlens = packed_seq_params.cu_seqlens_q if padded is None else padded
        own_boundaries = None
        if cu_seqlens is not None and self.training and "seq_aux_loss" in self._read_options().loss_coefficients:
            own_boundaries = self._own_boundaries(cu_seqlens, x)
        return super().forward(x, padding_mask, cu_seqlens=own_boundaries, **options)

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
