"""How the layer calls whatever is in its `router` slot: moekit's router, a wrapper around it, or another's."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from moekit.megatron import compat
from moekit.megatron.hook_detection import has_global_hook, has_hook, patch_on, say_once
from moekit.megatron.patching import override_attrs
from moekit.megatron.router import Router
from moekit.megatron.stock_routing import as_routing, count_routes
from moekit.router import router as core
from moekit.router.batch import Routing
from moekit.router.padding import SkipPadding

_PARTS_OF_ANOTHER = SimpleNamespace(padding=SkipPadding(), balancer=SimpleNamespace(has_collectives=False))


class RouterSlot:
    """Looks like moekit's router to `run_moe`. Where outside code can see the call, it has stock's form."""

    def __init__(self, module: nn.Module, config: TransformerConfig) -> None:
        self.module = module
        self.config = config
        self.own = module if isinstance(module, core.Router) else _router_inside(module)
        self.router_parts = _PARTS_OF_ANOTHER if self.own is None else self.own.router_parts

    def __call__(
        self,
        x: Tensor,  # [s, b, H]
        padding: Tensor | None,  # [s, b]
        *,
        as_ids: bool = True,
        input_ids: Tensor | None = None,
        packed_seq_params: Any = None,
        **options: Any,  # that only moekit's router takes
    ) -> Routing:
        module = self.module
        own = self.own
        if module is own and not (isinstance(own, Router) and _is_watched(own)):
            return module(x, padding, as_ids=True, input_ids=input_ids, packed_seq_params=packed_seq_params, **options)

        k = max(self.config.moe_router_topk, getattr(module, "topk", 0))
        arguments = compat.router_arguments(input_ids=input_ids, packed_seq_params=packed_seq_params)
        arguments |= {name: value for name, value in options.items() if value is not None}
        if not isinstance(own, Router):
            probs, routing_map = module(x, padding, **arguments)
            return as_routing(probs, routing_map, padding, k)

        say_once("moekit's router gives [tokens, experts] maps, which is slower, because it has a hook or a wrapper.")
        calls = own.calls_with_maps
        with nullcontext() if padding is None else override_attrs(own, router_parts=own.parts_serving_padding()):
            probs, routing_map = module(x, padding, **arguments)
        if own.calls_with_maps == calls:  # a wrapper has used its `gating` and `routing`
            count_routes(own, probs, routing_map, padding)
        return as_routing(probs, routing_map, padding, k)


def _router_inside(wrapper: nn.Module) -> Router | None:
    return next((each for each in wrapper.modules() if isinstance(each, Router)), None)


def _is_watched(router: Router) -> bool:
    return _has_other_forward(type(router)) or has_hook(router) or has_global_hook()


@torch.compiler.assume_constant_result
def _has_other_forward(kind: type) -> bool:
    classes = kind.__mro__
    return any(patch_on(owner, ("forward",)) for owner in classes[: classes.index(Router) + 1])
