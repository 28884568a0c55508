# SHIM
from types import SimpleNamespace
from typing import Any

from moekit.megatron.router import call_router
from moekit.router.router import Routing, find_router

_OTHER = SimpleNamespace(serves_padding=False, balancer=SimpleNamespace(has_collectives=False))


class RouterSlot:
    def __init__(self, module: Any, config: Any) -> None:
        self.module = module
        self.config = config
        self.router_parts = getattr(find_router(module), "router_parts", _OTHER)

    def __call__(self, x: Any, padding: Any, as_ids: bool = True, **options: Any) -> Routing:
        return call_router(self.module, self.config, x, padding, **options)
