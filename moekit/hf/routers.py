"""Recording, replay and statistics for transformers' own MoE layers. This file does not import transformers.

A hook on the experts counts their load from the first call. Once a control has found the router, that counts instead.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moekit.kernels.dtypes import as_routes
from moekit.kernels.eager import is_plain
from moekit.router.collection import Source
from moekit.router.recompute import is_recompute
from moekit.router.replay import Tape, run_eagerly
from moekit.router.statistics import LayerStats
from moekit.torch_internals import assert_async, without_dispatch_modes
from moekit.transformers_internals import IS_EXPERT_PARALLEL

_COUNTER = "_moekit_load_counter"
_ROUTER = "_moekit_router"
_CANNOT_REPLAY = {
    "PhimoeTopKRouter": "it gives no weight to an expert that it would not have sampled",
    "ZayaRouter": "its ids do not tell a skipped token from one that goes to expert 0",
}
# The names of experts' classes that have run uncounted in a compiled graph, which may serve any module of the class.
_TRACED_KINDS: set[str] = set()


class ExpertLoadCounter:
    def __init__(self, experts: Any) -> None:
        weight = experts.down_proj
        self.num_experts = len(weight) if weight.ndim == 3 else experts.num_experts  # FSDP1 flattens it
        self.ep_size = 1
        self.dispatcher: object = None  # moekit's, if the layer has one
        self.is_fed_by_router = False  # instead of by the hook on the experts
        self.has_missed_calls = False
        # It changes in place in any mode, and outlives any tracing. Its last place is for ids that name no expert.
        with torch.inference_mode(False), without_dispatch_modes():
            self.counts = torch.zeros(self.num_experts + 1, dtype=torch.int64, device="cpu")

    def move_to(self, device: torch.device) -> None:
        if self.counts.device != device and device.type != "meta":
            with torch.inference_mode(False):
                self.counts = self.counts.to(device)

    def add(self, ids: Tensor) -> None:
        """`ids` [T, k] are global."""
        if ids.is_meta:
            return
        self.move_to(ids.device)
        (_add_unless_recomputing if is_plain(ids) else _add_op)(self.counts, ids)

    def pop(self, name: str) -> LayerStats:
        counts = self.counts[:-1].to("cpu", copy=True)
        self.counts.zero_()
        return LayerStats(name=name, tokens_per_expert=counts, dropped=0, aux_loss=None, z_loss=None)


def _add_unless_recomputing(counts: Tensor, ids: Tensor) -> None:
    if not is_recompute():
        places = ids.long().flatten().clamp(-1, len(counts) - 1).remainder_(len(counts))
        counts.scatter_add_(0, places, torch.ones_like(places))


# An op, so that the question is asked at each run and not once, when a graph is traced.
_add_op = torch.library.custom_op("moekit::count_expert_load", _add_unless_recomputing, mutates_args=("counts",))


def counter_of(experts: nn.Module) -> ExpertLoadCounter:
    """The first call makes it, with a hook that sees the global ids whatever dispatcher is in their `forward`."""
    if not hasattr(experts, _COUNTER):
        setattr(experts, _COUNTER, ExpertLoadCounter(experts))
        experts.register_forward_pre_hook(_count, with_kwargs=True)
    return getattr(experts, _COUNTER)


def _count(experts: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    ids = args[1] if len(args) > 1 else kwargs.get("top_k_index")
    if torch.compiler.is_compiling():
        _note_traced(type(experts).__name__)
    elif not (counter := counter_of(experts)).is_fed_by_router:
        if type(ids) is Tensor:
            counter.add(ids)
        else:
            counter.has_missed_calls = True


@torch.compiler.assume_constant_result
def _note_traced(kind: str) -> None:
    """Runs as a graph is traced. A compiled model that nobody has asked for statistics pays nothing for them."""
    _TRACED_KINDS.add(kind)


class HFRouter:
    """Replaces the `forward` of a transformers router. A graph that was compiled earlier would skip a mere hook."""

    def __init__(self, router: nn.Module, experts: Any) -> None:
        self.tape = Tape()
        self.experts = experts
        self.kinds = [type(module).__name__ for module in router.modules()]  # it may be inside a wrapper
        self._own_forward: Callable = router.forward
        was_counted = hasattr(experts, _COUNTER)
        self.counter = counter_of(experts)
        self.counter.has_missed_calls |= not was_counted or type(experts).__name__ in _TRACED_KINDS
        self.counter.is_fed_by_router = True
        self.counter.move_to(experts.down_proj.device)  # now and not in the next call, which may be compiled
        self.counts_routes = True

    @property
    def ep_size(self) -> int:
        if getattr(self.experts, IS_EXPERT_PARALLEL, False):  # transformers leaves the local number there
            return self.counter.num_experts // self.experts.num_experts
        return self.counter.ep_size

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.tape.is_idle():
            output = self._own_forward(*args, **kwargs)
        else:
            output = run_eagerly(self._on_tape, partial(self._own_forward, *args, **kwargs))
        if (ids := _find_ids(output)) is None:  # in older versions of transformers, some blocks choose by themselves
            self.counter.is_fed_by_router = False
        elif self.counts_routes:
            self.counter.add(ids)
        return output

    def as_source(self, name: str) -> Source:
        counter = self.counter
        if counter.has_missed_calls:
            counter.has_missed_calls = False
            warnings.warn(
                "collect_stats counts this model's routes from now on. Earlier calls are left out if they were "
                "compiled, or did not run on moekit's experts.",
                stacklevel=4,
            )
        return Source(name, counter.pop, (), self.ep_size, self.experts.down_proj.device, counter.dispatcher)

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
        with _ForcedTopK(given, self.counter.num_experts) as mode:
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


class _ForcedTopK(TorchFunctionMode):
    """Makes a router choose the experts `ids` [..., k], and still weigh them by its own code.

    In this mode a top-k over all experts returns those ids, and their scores.
    """

    def __init__(self, ids: Tensor, num_experts: int) -> None:
        super().__init__()
        self.ids = ids
        self.num_experts = num_experts
        self.answer: Tensor | None = None  # [T, k] int64, once the router has asked
        self._unmasked: dict[Tensor, Tensor] = {}

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.masked_fill, Tensor.masked_fill) and args:
            self._unmasked[result] = args[0]
        if func not in (torch.topk, Tensor.topk) or not args:
            return result
        # A limit on groups masks scores to sway the choice. An expert that is chosen anyway has its real score.
        scores = self._unmasked.get(args[0], args[0])
        if scores.ndim != 2 or scores.shape[1] < self.num_experts:  # a top-k of groups, or inside them
            return result
        num_tokens, k = result.indices.shape
        self.answer = as_routes(self.ids, num_tokens, k, scores.device).clone()  # it may be an inference tensor
        _check_range(self.answer, scores.shape[1])
        return torch.return_types.topk((scores.gather(1, self.answer), self.answer))


def _check_range(ids: Tensor, num_experts: int) -> None:
    rule = f"A transformers router has no unused slots, so expert_ids must be between 0 and {num_experts - 1}"
    outside = (ids < 0) | (ids >= num_experts)
    if not ids.is_cpu:
        assert_async(~outside.any(), rule)  # reading the answer would wait for the device
    elif outside.any():
        raise ValueError(f"{rule}, but one is {int(ids[outside][0])}.")


def _find_ids(output: Any) -> Tensor | None:
    """[T, k]. Their place among a router's results differs between versions of transformers."""
    for each in output if isinstance(output, tuple) else ():
        if isinstance(each, Tensor) and not each.is_floating_point():
            return each
    return None


def hf_routers_of(model: nn.Module) -> dict[str, HFRouter]:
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


def attached_routers_of(model: nn.Module) -> dict[str, HFRouter]:
    """Only those that a control has set up already, by the router's own name."""
    return {name: vars(module)[_ROUTER] for name, module in model.named_modules() if _ROUTER in vars(module)}


def _attached(router: nn.Module, experts: nn.Module) -> HFRouter:
    if _ROUTER not in vars(router):
        # PEFT may have wrapped, or copied, a router that was set up before.
        for inner in attached_routers_of(router).values():
            inner.counts_routes = False
        attached = HFRouter(router, experts)
        vars(router)[_ROUTER] = attached
        router.forward = attached.forward
    return vars(router)[_ROUTER]


def is_transformers_experts(module: object) -> bool:
    """Known by the attributes that transformers' `use_experts_implementation` sets."""
    return {"has_gate", "is_transposed", "config"} <= vars(module).keys() and hasattr(module, "down_proj")


def check_no_unknown_moe(model: nn.Module, control: str) -> None:
    """For a model in which `hf_routers_of` has found nothing."""
    for kind in map(type, model.modules()):
        if kind.__module__.startswith("transformers") and kind.__name__.endswith(("Experts", "Router", "MoE")):
            raise ValueError(
                f"{control} cannot follow {kind.__name__}. Of transformers' MoE layers it takes those with a router "
                "module beside experts that accept `experts_implementation`."
            )
