"""A conversion's options and initial weights, shared by `moefy`, `moefy_provider` and `moekit upcycle`.

The MoE layer starts out computing what the dense MLP did. With granularity G the MLP's width is cut into G slices, and
expert e is slice `e % G` of copy `e // G`. The slices of a copy start with one router row, so a token picks whole
copies, and each slice gets 1/G of its copy's weight. The second matrix is multiplied by G to make up for that. This is
the "virtual group" start of He et al. (arXiv 2410.07524).
"""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from moekit.config import check_choice, check_count, check_values
from moekit.router.gates import GATES, router_class
from moekit.router.router import Router

# A dense MLP's weights have no place in such experts, and its call has no token ids.
_NOT_FROM_DENSE: dict[str, tuple[object, ...]] = {
    "init_model_with_meta_device": (False,),
    "moe_latent_size": (None,),
    "moe_mlp_glu_interleave_size": (None,),
    "moe_num_hash_layers": (0,),
    "moe_single_grouped_bias": (False,),
    "moe_single_grouped_weight": (False,),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`moekit.moefy` describes the fields."""

    num_experts: int
    top_k: int | None = None
    gate: str | type[Router] = "naive"
    init: str = "copy"
    granularity: int = 1
    shared_expert_size: int | None = None

    def __post_init__(self) -> None:
        router_class(self.gate)
        check_choice("init", self.init, ("copy", "fresh"))
        for name in ("num_experts", "top_k", "granularity", "shared_expert_size"):
            check_count(name, getattr(self, name), optional=name in ("top_k", "shared_expert_size"))
        if self.top_k not in (None, self.k):
            raise ValueError(f"gate={self.gate!r} is a top-{self.k} gate, but top_k={self.top_k}.")
        if self.k > self.num_experts:
            raise ValueError(f"top_k={self.k} is more than num_experts={self.num_experts}.")
        if self.num_experts % self.granularity:
            raise ValueError(f"granularity={self.granularity} must divide num_experts={self.num_experts}.")
        if self.init == "fresh" and self.granularity > 1:
            raise ValueError("granularity cuts the dense MLP into experts, so it needs init='copy'.")

    @property
    def k(self) -> int:
        return self._gate_fields().get("moe_router_topk") or self.top_k or 2

    def width(self, dense_width: int) -> int:
        """An expert's F."""
        if self.init == "fresh":
            return max(dense_width // self.k, 1)
        if dense_width % self.granularity:
            raise ValueError(f"granularity={self.granularity} must divide the dense MLP's width, {dense_width}.")
        return dense_width // self.granularity

    def config_fields(self, dense_width: int, options: dict[str, Any]) -> dict[str, Any]:
        """The MoE fields of a config. The user's `options` outrank the gate's defaults, but not the recipe."""
        decided = {
            "num_moe_experts": self.num_experts,
            "moe_router_topk": self.k,
            "moe_shared_expert_intermediate_size": self.shared_expert_size,
        }
        width = {"moe_ffn_hidden_size": self.width(dense_width)}
        refuse_options(options, decided | (width if self.init == "copy" else {}))
        check_values(SimpleNamespace(**options), _NOT_FROM_DENSE, "Converting a dense model")
        fields = {"moe_aux_loss_coeff": 0.01, "moe_router_dtype": "fp32"} | width | self._gate_fields() | decided
        if options.get("moe_router_load_balancing_type") in ("none", "sinkhorn", "quantile_balancing"):
            fields["moe_aux_loss_coeff"] = 0.0
        return fields | options

    def _gate_fields(self) -> dict[str, Any]:
        return GATES[self.gate].fields if isinstance(self.gate, str) else {}


def refuse_options(options: dict[str, Any], decided: Iterable[str]) -> None:
    for name in decided:
        if name in options:
            raise ValueError(f"{name} cannot be passed: it follows from the dense MLP and the other arguments.")


def choose_layers(layers: Iterable[int] | None, count: int) -> list[int]:
    """The sorted indices that `layers` names, out of `count`. None names them all."""
    if layers is None:
        return list(range(count))
    chosen = list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else []
    if not chosen:
        raise ValueError(f"layers={layers!r} must be a list of layer indices, or None for all.")
    for index in chosen:
        if not isinstance(index, Integral) or isinstance(index, bool) or not 0 <= int(index) < count:
            raise ValueError(f"Layer index {index!r} is out of range: the model has layers 0 to {count - 1}.")
    return sorted(set(map(int, chosen)))


class MLPWeights(NamedTuple):
    weight1: Tensor  # [2F, H], gate rows then up rows; [F, H] without a gate
    weight2: Tensor  # [H, F]
    bias1: Tensor | None = None
    bias2: Tensor | None = None


def expert_from(dense: MLPWeights, expert: int, granularity: int) -> MLPWeights:
    """The weights of the expert with this global id. They may be views of the dense ones."""
    halves = len(dense.weight1) // dense.weight2.shape[1]

    def rows(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (halves, granularity, -1))[:, expert % granularity].flatten(0, 1)

    columns = dense.weight2.chunk(granularity, dim=1)[expert % granularity]
    weight2 = columns * granularity if granularity > 1 else columns
    return MLPWeights(rows(dense.weight1), weight2, None if dense.bias1 is None else rows(dense.bias1), dense.bias2)


def router_rows(drawn: Tensor, recipe: Recipe) -> Tensor:
    """`drawn` [E, H], with one row for all slices of a copy if top-k has room for whole copies."""
    size = recipe.granularity
    return drawn if recipe.k % size else drawn[::size].repeat_interleave(size, dim=0)
