"""transformers' own MoE layers, as the controls see them: a tape and a tally around the family's router."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moekit.kernels.ids import as_routes
from moekit.router.forced_top_k import ForcedTopK
from moekit.router.replay import Tape, run_eagerly
from moekit.router.tally import TRACED_KINDS, has_tally, is_transformers_experts, tally_of

_ATTRIBUTE = "_moekit_router"
_CANNOT_REPLAY = {
    "PhimoeTopKRouter": "it gives no weight to an expert that it would not have sampled",
    "ZayaRouter": "its ids do not tell a skipped token from one that goes to expert 0",
}


class ForeignRouter:
    """Becomes the router's `forward`. A hook would not do: a graph that was compiled earlier would skip it."""

    def __init__(self, router: nn.Module, experts: Any) -> None:
        self.tape = Tape()
        self.experts = experts
        self.kinds = [type(module).__name__ for module in router.modules()]  # it may be inside a wrapper
        self._own_forward: Callable = router.forward
        was_counted = has_tally(experts) or experts.config._experts_implementation == "moekit"
        self.tally = tally_of(experts)
        self.tally.has_missed_calls |= not was_counted or type(experts).__name__ in TRACED_KINDS
        self.tally.is_fed_by_router = True
        self.tally.move_to(experts.down_proj.device)  # now and not in the next call, which may be compiled
        self.counts_routes = True

    @property
    def ep_size(self) -> int:
        if getattr(self.experts, "_is_expert_parallel", False):  # transformers leaves the local number there
            return self.tally.num_experts // self.experts.num_experts
        return self.tally.ep_size

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.tape.is_idle():
            output = self._own_forward(*args, **kwargs)
        else:
            output = run_eagerly(self._on_tape, partial(self._own_forward, *args, **kwargs))
        if (ids := _find_ids(output)) is None:  # in older versions of transformers, some blocks choose by themselves
            self.tally.is_fed_by_router = False
        elif self.counts_routes:
            self.tally.add(ids)
        return output

    def check_replayable(self) -> None:
        for kind in self.kinds:
            if kind in _CANNOT_REPLAY:
                raise ValueError(f"replay_routing cannot follow {kind}: {_CANNOT_REPLAY[kind]}.")

    def _on_tape(self, is_compiled: bool, route: Callable[[], Any]) -> Any:
        given = self.tape.given(is_compiled)
        output = route() if given is None else self._forced(given, route)
        self.tape.record(self._ids_in(output))
        return output

    def _forced(self, given: Tensor, route: Callable[[], Any]) -> Any:
        with ForcedTopK(given, self.tally.num_experts) as mode:
            output = route()
        ids = self._ids_in(output)
        if ids is mode.answer:
            return output
        # A router with no top-k, such as one that looks its experts up by token, is right only if it agrees.
        if not torch.equal(ids.long(), as_routes(given, len(ids), ids.shape[1], ids.device)):
            raise ValueError(f"replay_routing cannot follow {self.kinds[0]}: its experts are not those of a top-k.")
        return output

    def _ids_in(self, output: Any) -> Tensor:
        if (ids := _find_ids(output)) is None:
            raise ValueError(f"Recording and replay cannot follow {self.kinds[0]}, which returns no expert ids.")
        return ids


def _find_ids(output: Any) -> Tensor | None:
    """[T, k]. Their place among a router's results differs between versions of transformers."""
    for each in output if isinstance(output, tuple) else ():
        if isinstance(each, Tensor) and not each.is_floating_point():
            return each
    return None


def foreign_routers_of(model: nn.Module) -> dict[str, ForeignRouter]:
    """By the name of the block that holds the router and the experts. Each is set up when it is first found."""
    found = {}
    for name, block in model.named_modules():
        children = dict(block.named_children())
        router = children.get("router", children.get("gate"))
        if router is None or "experts" not in children:
            continue
        experts = next(filter(is_transformers_experts, children["experts"].modules()), None)
        if experts is not None and type(router) is not nn.Linear:  # with only a Linear, the block itself chooses
            found[name] = _attached(router, experts)
    return found


def attached_routers_of(model: nn.Module) -> dict[str, ForeignRouter]:
    """Only those that a control has set up already, by the router's own name."""
    return {name: vars(module)[_ATTRIBUTE] for name, module in model.named_modules() if _ATTRIBUTE in vars(module)}


def _attached(router: nn.Module, experts: nn.Module) -> ForeignRouter:
    if _ATTRIBUTE not in vars(router):
        # PEFT may have wrapped, or copied, a router that was set up before.
        for inner in attached_routers_of(router).values():
            inner.counts_routes = False
        foreign = ForeignRouter(router, experts)
        vars(router)[_ATTRIBUTE] = foreign
        router.forward = foreign.forward
    return vars(router)[_ATTRIBUTE]
