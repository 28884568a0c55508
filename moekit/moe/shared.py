"""The shared expert: a dense MLP that every token goes through, on its own rank."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from moekit.config import Config, check_values, init_methods
from moekit.distributed.initialization import fill
from moekit.moe.experts import activate
from moekit.moe.profiling import in_stage_range
from moekit.router.router import without_padding


class SharedExpert(nn.Module):
    """With `moe_shared_expert_gate`, its output is scaled by `sigmoid(x·gate_weight)`. The names are Megatron's."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        check_values(config, {"moe_shared_expert_glu_interleave_size": (None,)}, "The shared expert outside Megatron")
        hidden = config.hidden_size
        width = config.moe_shared_expert_intermediate_size
        assert width is not None
        self.config = config
        device = torch.get_default_device()
        options = {"bias": config.add_bias_linear, "dtype": config.params_dtype, "device": device}
        self.linear_fc1 = nn.utils.skip_init(nn.Linear, hidden, width * (1 + config.gated_linear_unit), **options)
        self.linear_fc2 = nn.utils.skip_init(nn.Linear, width, hidden, **options)
        gate = torch.empty(1, hidden, dtype=config.params_dtype)
        self.gate_weight = nn.Parameter(gate) if config.moe_shared_expert_gate else None
        if config.perform_initialization:
            self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws from the CPU generator, so ranks with one seed get one shared expert."""
        first, second = init_methods(self.config)
        for name, parameter in self.named_parameters():
            drawn = torch.zeros(parameter.shape, dtype=torch.float32, device="cpu")
            if not name.endswith("bias"):
                (second if name.startswith("linear_fc2") else first)(drawn)
            fill(parameter, drawn)

    @in_stage_range("shared_expert")
    def forward(self, x: Tensor) -> Tensor:
        y = self.linear_fc2(activate(self.linear_fc1(x), self.config))
        return y if self.gate_weight is None else y * nn.functional.linear(x, self.gate_weight).sigmoid()


def run_shared_expert(expert: Callable[[Tensor], Tensor], x: Tensor, padding_mask: Tensor | None) -> Tensor:
    """[..., H] -> [..., H]. Padding is not read, and its output is zero."""
    return without_padding(expert(without_padding(x, padding_mask)), padding_mask)
