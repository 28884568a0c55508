"""Each step's expert load and router losses, from moekit's layers or from stock's."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from torch import Tensor, nn

import moekit
from moekit.megatron.compat import pop_logged_losses
from moekit.router.statistics import is_recompute


class RoutingMeter:
    def __init__(self, model: GPTModel) -> None:
        self.model = model
        routers = {str(i): layer.mlp.router for i, layer in enumerate(model.decoder.layers) if layer.is_moe_layer}
        self.layers = list(routers)
        shape = (len(routers), model.config.num_moe_experts)
        self.stock_counts = torch.zeros(shape, dtype=torch.int64, device=torch.cuda.current_device())
        for row, router in enumerate(routers.values()):
            if not isinstance(router, moekit.Router):
                router.register_forward_hook(partial(self._count_stock_routes, row))

    def _count_stock_routes(self, row: int, router: nn.Module, inputs: object, output: tuple[Tensor, ...]) -> None:
        if not is_recompute():
            self.stock_counts[row] += output[1].sum(0)

    def reset(self) -> None:
        """Forget the passes so far, such as an evaluation's."""
        moekit.collect_stats(self.model)
        pop_logged_losses()
        self.stock_counts.zero_()

    def read(self, num_microbatches: int) -> dict[str, Any]:
        """Over all ranks since `reset`: the load by layer, and the losses' means over layers."""
        stats = moekit.collect_stats(self.model)
        device = self.stock_counts.device
        counts = torch.stack([each.tokens_per_expert for each in stats]).to(device) if stats else self.stock_counts
        dist.all_reduce(counts)

        # Megatron logs only the losses that have a coefficient, while moekit's layers always know both.
        if stats:
            sums = {name: sum(getattr(each, name) for each in stats) for name in ("aux_loss", "z_loss")}
        else:
            logged = {name: float(values.sum()) / num_microbatches for name, values in pop_logged_losses().items()}
            sums = {name.replace("load_balancing", "aux"): logged[name] for name in sorted(logged)}
        means = torch.tensor(list(sums.values()), device=device) / (len(self.layers) * dist.get_world_size())
        if sums:
            dist.all_reduce(means)
        return {
            **dict(zip(sums, means.tolist(), strict=True)),
            "tokens_per_expert": dict(zip(self.layers, counts.tolist(), strict=True)),
        }
