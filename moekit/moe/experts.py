"""One rank's experts: `SequentialMLP` says what they compute, and `GroupedMLP` computes it fast."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moekit.config.options import BACKENDS, Config, check_choice, check_config, init_methods
from moekit.distributed.seeds import draw_seed, reseeded
from moekit.kernels.activations import working_dtype
from moekit.kernels.delayed import Backlog
from moekit.kernels.fused import Options, autocast_input, fused_experts
from moekit.kernels.operands import ExpertWeights, PerExpert


class Experts(nn.Module):
    """The parameters of the experts that rank `ep_rank` of `ep_size` holds, stacked over those experts.

    Under expert tensor parallelism it holds slice `tp_rank` of `tp_size` of their width.
    `backend`, which only the fused experts use, defaults to the config's.
    """

    def __init__(
        self,
        config: Config,
        *,
        ep_rank: int = 0,
        ep_size: int = 1,
        tp_rank: int = 0,
        tp_size: int = 1,
        backend: str | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        nn.Module.__init__(self)  # not super(): a subclass may also descend from Megatron's experts
        check_config(config, ep_size)
        check_choice("backend", backend, (None, *BACKENDS))
        self.config, self._backend = config, backend
        self._backlog: Backlog | None = None  # while set, the fused experts leave their weights' gradients in it
        self.num_local_experts = config.num_moe_experts // ep_size
        self.first_expert = ep_rank * self.num_local_experts

        hidden, width = config.hidden_size, config.moe_ffn_hidden_size
        assert width is not None  # check_config saw to it
        if width % tp_size or (tp_size > 1 and config.add_bias_linear):
            raise ValueError(
                f"expert_tensor_parallel_size={tp_size} must divide moe_ffn_hidden_size={width}, "
                "and needs add_bias_linear=False."
            )
        self._slice, self._slices, width = tp_rank, tp_size, width // tp_size
        z_width = 2 * width if config.gated_linear_unit else width
        self._create_parameters(
            (z_width, hidden),
            (hidden, width),
            lambda *shape: nn.Parameter(torch.zeros(shape, dtype=config.params_dtype, device=device)),
        )
        if config.perform_initialization:
            self.reset_parameters()

    # Megatron keeps a tensor per expert, so its experts override these two.

    def _create_parameters(
        self, shape1: tuple[int, int], shape2: tuple[int, int], new: Callable[..., nn.Parameter]
    ) -> None:
        count, has_bias = self.num_local_experts, self.config.add_bias_linear
        self.weight1, self.weight2 = new(count, *shape1), new(count, *shape2)
        self.bias1 = new(count, shape1[0]) if has_bias else None
        self.bias2 = new(count, shape2[0]) if has_bias else None

    def _read_parameters(self) -> ExpertWeights:
        return ExpertWeights(self.weight1, self.weight2, self.bias1, self.bias2)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """An expert's weights depend on the seed and its global id, and not on the rank that holds it.

        Every rank takes one number from the CPU generator, and each expert is drawn from that plus its id.
        """
        seed = draw_seed() + self.first_expert
        weight1, weight2, *biases = self._read_parameters()
        device = weight1[0].device
        if device.type == "meta":
            return
        device = device if device.type == "cuda" else torch.device("cpu")
        for expert in range(self.num_local_experts):
            with reseeded(seed + expert, device):
                for weight, whole in zip((weight1, weight2), self._draw_expert(device), strict=True):
                    weight[expert].copy_(whole)
            for bias in biases:
                if bias is not None:
                    bias[expert].zero_()

    def _draw_expert(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Both weights are drawn whole, and then cut to this rank's slice."""
        config, (first, second) = self.config, init_methods(self.config)
        halves, hidden, width = 1 + config.gated_linear_unit, config.hidden_size, config.moe_ffn_hidden_size or 0
        weight1 = torch.empty(halves * width, hidden, dtype=torch.float32, device=device)
        weight2 = weight1.new_empty(hidden, width)
        first(weight1)
        second(weight2)
        rows = weight1.view(halves, self._slices, -1, hidden)[:, self._slice].flatten(0, 1)
        return rows, weight2.chunk(self._slices, dim=1)[self._slice]

    def _weigh_input(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """With `moe_apply_probs_on_input`, a token's one weight scales the expert's input and not its output."""
        if not self.config.moe_apply_probs_on_input:
            return x, weights
        return (x.masked_fill(expert_ids < 0, 0) * weights).to(x.dtype), torch.ones_like(weights)


def activate(z: Tensor, config: Config) -> Tensor:
    """The config's activation, for plain autograd."""
    if not config.gated_linear_unit:
        return config.activation_func(z)
    gate, up = z.chunk(2, dim=-1)
    if (limit := config.activation_func_clamp_value) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return config.activation_func(gate.clone()) * (up + config.glu_linear_offset)  # the function may work in place


class SequentialMLP(Experts):
    """A plain autograd loop over the experts: the readable reference."""

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, num_routes: int | None = None) -> Tensor:
        """`x` [T, H], local `expert_ids` and `weights` [T, k] -> the weighted sum of the outputs [T, H]."""
        x, weights = self._weigh_input(autocast_input(x)[0], expert_ids, weights)
        y = torch.zeros_like(x, dtype=working_dtype(x.dtype))
        each_expert = zip(*map(self._unstack, self._read_parameters()), strict=True)
        # An idle expert runs too, on no rows, so that its gradient is zero and not None.
        for expert, (weight1, weight2, bias1, bias2) in enumerate(each_expert):
            tokens, slots = torch.where(expert_ids == expert)
            output = F.linear(activate(F.linear(x[tokens], weight1, bias1), self.config), weight2, bias2)
            y.index_add_(0, tokens, (weights[tokens, slots, None] * output).to(y.dtype))
        return y.to(x.dtype)

    def _unstack(self, tensors: PerExpert | None) -> list:
        return [None] * self.num_local_experts if tensors is None else list(tensors)


class GroupedMLP(Experts):
    """`SequentialMLP`'s parameters and results, from one fused op that keeps little for backward."""

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, num_routes: int | None = None) -> Tensor:
        """As `SequentialMLP.forward`. `num_routes`, if given, must be at least the number of ids that are not -1."""
        config, (x, weights) = self.config, self._weigh_input(x, expert_ids, weights)
        backend = self._backend or getattr(config, "backend", "auto")
        limits = config.activation_func_clamp_value, float(config.glu_linear_offset)
        fusion = config.gradient_accumulation_fusion and hasattr(next(self.parameters()), "main_grad")
        options = Options(config.activation_func, backend, *limits, fusion, self._backlog)
        return fused_experts(x, expert_ids, weights, self._read_parameters(), options, num_routes)
