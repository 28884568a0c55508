"""`fully_shard(layer.experts)` with `max_rows_per_pass`: FSDP2 gathers the experts once, for all the passes.

Left to itself it would gather them in each pass. But data-parallel replicas differ in their numbers of passes, so their
all-gathers would not match up.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from moekit.router.router import Routing, widened
from moekit.token_dispatcher.base import Arrival, Dispatcher, Handle, LocalExperts, Wrapper
from moekit.token_dispatcher.counts import Counts


def gathering_once(dispatcher: Dispatcher, experts: LocalExperts) -> tuple[Dispatcher, LocalExperts]:
    if not (dispatcher.runs_experts and hasattr(experts.module, "_get_fsdp_state")):
        return dispatcher, experts
    fsdp = _FsdpHooks(experts.module)
    return _Gathered(dispatcher, fsdp), experts._replace(compute=partial(fsdp.skipped_in, experts.compute))


class _FsdpHooks:
    """The two that `fully_shard` has put around a module's forward method."""

    def __init__(self, module: Any) -> None:
        self.module = module

    @torch.compiler.disable
    def before(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        state = self.module._get_fsdp_state()
        policy = state._mp_policy
        if policy.cast_forward_inputs and policy.param_dtype:  # which torch 2.11 leaves out in a recompute
            inputs = tuple(each.to(policy.param_dtype) for each in inputs)
        return state._pre_forward(self.module, inputs, {})[0]

    @torch.compiler.disable
    def after(self, output: Tensor) -> Tensor:
        return self.module._get_fsdp_state()._post_forward(self.module, (), output)

    @torch.compiler.disable
    def skipped_in(self, call: Any, *args: Any, **kwargs: Any) -> Tensor:
        """All other hooks still run."""
        tables = {name: getattr(self.module, name) for name in ("_forward_pre_hooks", "_forward_hooks")}
        for name, table in tables.items():
            vars(self.module)[name] = {key: hook for key, hook in table.items() if not _is_fsdps(hook)}
        try:
            return call(*args, **kwargs)
        finally:
            vars(self.module).update(tables)


def _is_fsdps(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp")


class _Gathered(Wrapper[Handle]):
    """To FSDP2, all from dispatch to combine is one call of the experts."""

    def __init__(self, inner: Dispatcher[Handle], fsdp: _FsdpHooks) -> None:
        super().__init__(inner)
        self.fsdp = fsdp

    def dispatch(
        self, tokens: Tensor, routing: Routing, experts: LocalExperts, counts: Counts | None = None
    ) -> tuple[Arrival, Handle]:
        tokens, weights = self.fsdp.before(tokens, routing.weights)  # which mixed precision casts
        return self.inner.dispatch(tokens, widened(Routing(routing.expert_ids, weights)), experts, counts)

    def with_loans(self, experts: LocalExperts, handle: Handle) -> LocalExperts:
        return self.inner.with_loans(experts, handle)

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        return self.fsdp.after(self.inner.combine(rows, handle))
