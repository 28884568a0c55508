"""The fused experts' op: sort the routes, and run a back end under autograd. operands.py checks the arguments.

`fused_experts` is the one way in. A plain call goes on through an `autograd.Function`, and a traced one through the
registered op `moekit::expert_mlp`. Both run `forward`, `_save` and `_backward`. wgrad.py delivers the weight gradients.
"""

from collections.abc import Sequence
from itertools import chain, compress, islice
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from moekit import torch_internals
from moekit.config import BACKENDS, check_choice
from moekit.kernels import backends, eager
from moekit.kernels.experts import cpu, grouped_mm, operands, wgrad
from moekit.kernels.experts.activations import NAMED, Activation, Elementwise, RowFunction, function_of, key_of
from moekit.kernels.experts.low_rank import Adapters
from moekit.kernels.experts.operands import Call, ExpertWeights, Gradients, Needs, PerExpert, as_stacked
from moekit.kernels.permute.permutation import Permutation, sort_slots
from moekit.kernels.permute.tree import sum_tree

_Z_MARK = "moekit_z"


class Options(NamedTuple):
    """All that a call takes besides its tensors."""

    activation: str | Elementwise
    backend: str
    clamp: float | None = None  # these five are those of an `Activation`
    offset: float = 0.0
    tanh_clamp: float | None = None
    tanh_clamp_up: float | None = None
    interleave: int | None = None
    into_main_grad: bool = False  # add the weight gradients straight to Megatron's buffers, if they have any
    deferred: wgrad.DeferredWgrad | None = None  # leave the weight gradients here, to be finished after backward
    adapters: Adapters | None = None
    follows_order: bool = False  # within `wgrad.in_order`, whether to put the weight gradients off as that says
    batch_invariant: bool = False  # these three are those of a `Call`
    ep_invariant: bool = False
    unrounded: bool = False


def expert_mlp(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    weight1: PerExpert,
    weight2: PerExpert,
    bias1: PerExpert | None = None,
    bias2: PerExpert | None = None,
    activation: str | Elementwise = "swiglu",
    backend: str = "auto",
) -> Tensor:
    """Run each token through its experts' MLPs, and return the weighted sum [T, H].

    Only `x` and the first GEMM's output are kept for backward. Each weight and bias is one stacked
    tensor or a sequence of per-expert tensors.

    Args:
        x: [T, H] tokens.
        expert_ids: [T, k] in any integer dtype. -1 marks an unused slot, whose weight is never read.
        weights: [T, k] routing weights, in any float dtype.
        weight1: [E, 2F, H], gate rows then up rows, or [E, F, H] without a gate.
        weight2: [E, H, F].
        bias1: [E, 2F] or [E, F].
        bias2: [E, H].
        activation: "swiglu", "geglu", "quick_geglu", "tanh_geglu", "silu", "gelu", "quick_gelu", "tanh_gelu", "relu",
            "squared_relu", or any deterministic elementwise function, which is gated if `weight1` has 2F rows.
        backend: "triton", "cpu", "grouped_mm", or "auto" to choose by device.
    """
    experts = ExpertWeights(weight1, weight2, bias1, bias2)
    return fused_experts(x, expert_ids, weights, experts, Options(activation, backend))


def fused_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    options: Options,
    num_routes: int | None = None,
) -> Tensor:
    """`expert_mlp` for a caller who may know `num_routes`, a bound on the number of ids that are not -1.

    Z then has that many rows instead of T·k, which matters after a dispatch, where most slots are unused.
    """
    if eager.is_transformed():  # in forward mode, the op would answer with a tangent of zero
        raise NotImplementedError(
            "The fused experts have no forward-mode derivative, and no rule for torch.func. Use moe_grouped_gemm=False."
        )
    expert_ids = operands.checked_ids(x, expert_ids, weights)
    x, autocast = eager.autocast_input(x)
    lists = as_lists(experts)
    num_experts, z_width, width = operands.check_experts(x, experts, lists, autocast)
    activation = _activation(x, z_width, width, options)
    backend = options.backend
    if backend not in BACKENDS:
        check_choice("backend", backend, BACKENDS)
    adapters = options.adapters and Adapters.of(*(each.to(x.dtype) for each in options.adapters.tensors()))
    is_plain = eager.is_plain(x)
    keep_z = torch.is_grad_enabled()

    # One token on a CPU needs no sort. That shortcut adds in another order.
    is_decoding = is_plain and not keep_z and x.shape[0] == 1 and not options.batch_invariant
    if is_decoding and backends.is_on_host(backend, x.device) and not adapters:
        (ids,) = expert_ids.tolist()
        if min(ids) >= 0 and max(ids) < num_experts:
            with eager.without_autocast(x):
                return cpu.decode(x, ids, weights, experts, activation)

    num_rows = expert_ids.numel() if num_routes is None else num_routes
    permutation = sort_slots(expert_ids, num_experts, backend, num_rows)
    invariance = options.batch_invariant, options.ep_invariant, options.unrounded
    call = Call(x, weights, experts, permutation, activation, adapters, None, *invariance)
    if is_plain and not keep_z:
        return forward(call, backend, keep_z)[0]
    if is_plain or (keep_z and options.deferred is not None):  # the usual way in training
        return _apply(call, lists, options)
    if adapters or (options.into_main_grad and torch.compiler.is_compiling()):
        apply = torch.compiler.disable(_apply, reason="the registered op has neither main_grad nor adapters")
        return apply(call, lists, options)
    return forward_op(backend, keep_z, options.into_main_grad, *_spread(call))[0]


def as_lists(experts: ExpertWeights) -> list[list[Tensor]]:
    """Each field as a list: empty for no bias, of one stacked tensor, or of one tensor per expert."""
    return [[] if each is None else [each] if isinstance(each, Tensor) else list(each) for each in experts]


def _from_lists(lists: Sequence[list[Tensor]]) -> ExpertWeights:
    fields: list[Any] = [
        None if not tensors else tensors[0] if tensors[0].ndim == stacked_ndim else tensors
        for tensors, stacked_ndim in zip(lists, (3, 3, 2, 2), strict=True)
    ]
    return ExpertWeights(*fields)


def _activation(x: Tensor, z_width: int, width: int, options: Options) -> Activation:
    function = options.activation
    if isinstance(function, RowFunction):
        return Activation(key_of(function, x, (z_width, width)), gated=False)
    gated = z_width == 2 * width
    if isinstance(function, str):
        check_choice("activation", function, tuple(NAMED))
        if NAMED[function][1] != gated:
            raise ValueError(
                f"activation={function!r} needs weight1 to have {'F' if gated else '2F'} rows per expert, "
                f"but it has {z_width} and F is {width}."
            )
        function = NAMED[function][0]
    tanh_clamps = (options.tanh_clamp, options.tanh_clamp_up)
    return Activation(key_of(function, x), gated, options.clamp, options.offset, *tanh_clamps, options.interleave)


# The two passes on a back end, with no autograd


def forward(call: Call, backend: str, keep_z: bool) -> tuple[Tensor, Tensor]:
    """y [T, H], and Z, which has no rows unless `keep_z`."""
    module, call, _ = _choose(call, backend, keep_z, None)
    with eager.without_autocast(call.x):
        y, z = module.forward(call, keep_z)
        if call.ep_invariant:
            y = sum_tree(y, call.permutation.slot_to_row, call.permutation.group_ends, call.sum_dtype(), backend)
        return y, z


def backward(call: Call, z: Tensor, dy: Tensor, needs: Needs, backend: str) -> Gradients:
    module, call, needs = _choose(call, backend, True, needs)
    with eager.without_autocast(call.x), torch.no_grad():
        return module.backward(call, z, dy, needs)


def _choose(call: Call, backend: str, keep_z: bool, needs: Needs | None) -> tuple[ModuleType, Call, Any]:
    """The back end for forward or, given `needs`, for backward, then `call` and `needs` as it takes them."""
    x = call.x
    num_experts = call.permutation.group_ends.numel()
    triton, name = backends.for_experts(backend, x.device, x.dtype, call.activation.key in NAMED, num_experts)
    if triton and (prepared := triton.prepare(call, backend, keep_z, needs)):
        backends.latest_choice[backend] = "triton"
        call, needs = prepared
        return triton, call, needs
    if name == "grouped_mm" and call.batch_invariant and needs is None:
        if backend != "auto" or call.activation.key in NAMED:
            raise ValueError(
                "batch_invariant_mode cannot use the grouped_mm back end, whose library chooses its kernels by the "
                "batch. It needs backend='triton', which 'auto' takes on a GPU where that works, or backend='cpu'."
            )
        name = "cpu"
    backends.latest_choice[backend] = name
    return grouped_mm if name == "grouped_mm" else cpu, call, needs


# Autograd


def is_z(saved: Tensor) -> bool:
    """For a hook on the tensors that a plain call saves: whether this one is the first GEMM's output."""
    return _Z_MARK in vars(saved)


def _save(ctx: Any, call: Call, z: Tensor, lists: list[list[Tensor]], options: Options, copied: bool = False) -> None:
    """`lists` are the parameters. With `copied`, the call has autocast's copies in place of their matrices."""
    saved = as_lists(call.experts) if copied else lists
    adapters = call.adapters.tensors() if call.adapters else ()
    ctx.save_for_backward(call.x, call.weights, z, *call.permutation, *chain(*saved), *adapters)
    ctx.lengths = list(map(len, saved))
    ctx.stacked = [bool(tensors) and tensors[0].ndim == ndim for tensors, ndim in zip(lists, (3, 3, 2, 2), strict=True)]
    ctx.parameter_dtype = lists[0][0].dtype if copied else None
    ctx.options = options._replace(adapters=None) if adapters else options  # which keeps a user's activation alive
    ctx.activation = call.activation
    # Saved tensors may come back without their flags and attributes.
    ctx.x_trains = call.x.requires_grad
    ctx.weights_train = call.weights.requires_grad
    ctx.experts_train = [list(map(attrgetter("requires_grad"), tensors)) for tensors in lists]
    # Only for gradients that go round autograd. Matrices that were computed, as by PEFT, would outlive any checkpoint.
    ctx.matrices = lists[:2] if options.into_main_grad or options.deferred is not None else ([], [])


def _backward(ctx: Any, dy: Tensor | None) -> tuple[Any, ...]:
    """The gradients of x and the routing weights, a list for each field of the experts, and the adapters'."""
    options: Options = ctx.options
    call, z = _restore(ctx)
    if dy is None:
        dy = torch.zeros_like(call.x)
    elif dy.dtype != call.x.dtype:  # that of an `unrounded` y
        dy = dy.to(call.x.dtype)
    needs = _needs(ctx, call)
    has_side_effects = any(each is not None for each in (needs.into1, needs.into2, needs.later))  # an op may have none
    bypasses_op = has_side_effects or needs.adapters
    if bypasses_op and torch.is_grad_enabled():
        _refuse_second_derivative()
    run = backward if bypasses_op or eager.is_plain_inference(dy) else _backward_through_op
    gradients = run(call, z, dy, needs, options.backend)

    in_main_grad = (needs.into1 is not None, needs.into2 is not None, False, False)
    parameters: list[list[Tensor]] = [*ctx.matrices, [], []]
    weight1, weight2, bias1, bias2 = map(wgrad.Destination, parameters, ctx.experts_train, ctx.stacked, in_main_grad)
    if options.deferred is not None and (ctx.late_node is None or torch_internals.will_run(ctx.late_node)):
        wgrad.defer(options.deferred, ctx.chunks_key, {"weight1": weight1, "weight2": weight2}, needs.later or {})
    return (
        gradients.x if needs.x else None,
        gradients.weights if needs.weights else None,
        weight1.for_autograd(gradients.weight1) if options.deferred is None else [],
        weight2.for_autograd(gradients.weight2) if options.deferred is None else [],
        bias1.for_autograd(gradients.bias1),
        bias2.for_autograd(gradients.bias2),
        gradients.adapters.tensors() if gradients.adapters else (),
    )


def _refuse_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError("The fused experts have no second derivative. Use moe_grouped_gemm=False.")


def _restore(ctx: Any) -> tuple[Call, Tensor]:
    saved = iter(ctx.saved_tensors)
    x, weights, z = islice(saved, 3)
    permutation = Permutation(*islice(saved, len(Permutation._fields)))
    experts = _from_lists([list(islice(saved, length)) for length in ctx.lengths])
    rest = list(saved)
    adapters = Adapters.of(*rest) if rest else None
    return Call(x, weights, experts, permutation, ctx.activation, adapters), z


def _needs(ctx: Any, call: Call) -> Needs:
    num_experts = call.permutation.group_ends.numel()
    weight1, weight2, bias1, bias2 = ctx.experts_train
    into1, into2 = map(wgrad.main_grads, ctx.matrices) if ctx.options.into_main_grad else (None, None)
    return Needs(
        x=ctx.x_trains,
        weights=ctx.weights_train,
        weight1=weight1 * (num_experts // len(weight1)),  # a stacked tensor's flag stands for every expert
        weight2=weight2 * (num_experts // len(weight2)),
        bias1=any(bias1),
        bias2=any(bias2),
        into1=into1,
        into2=into2,
        later=None if ctx.options.deferred is None else {},
        parameter_dtype=ctx.parameter_dtype,
        adapters=call.adapters is not None,
    )


def _apply(call: Call, lists: list[list[Tensor]], options: Options) -> Tensor:
    """The way in for a plain call. The Function has to be given each tensor that may get a gradient."""
    weight1, weight2, bias1, bias2 = lists
    matrices = weight1 + weight2
    keep_z = torch.is_grad_enabled()
    share = wgrad.sharing.get() if options.follows_order else None
    shared = share and share(matrices)
    late_node = None
    if options.deferred is not None:
        # The matrices stay out of the graph, where hooks would take their gradients for complete. So something
        # else has to make backward come this way.
        matrices = [torch.empty(0, requires_grad=any(each.requires_grad for each in matrices))]
    elif shared and keep_z and any(each.requires_grad for each in matrices):
        matrices = [shared.link]
        late_node = shared.link.grad_fn
    adapters = call.adapters.tensors() if call.adapters else ()
    inputs = (call.x, call.weights, *matrices, *bias1, *bias2, *adapters)
    return _FusedExperts.apply(call, lists, options, keep_z, shared, late_node, *inputs)


def _autocast_copies(call: Call, shared: wgrad.SharedWgrad | None) -> Call:
    """Under autocast on a GPU, backward reuses forward's copies of the matrices, as it does for torch's own layers."""
    weight1, weight2, *biases = call.experts
    dtype = call.x.dtype
    copies = (shared and shared.autocast_copies) or (as_stacked(weight1, dtype), as_stacked(weight2, dtype))
    if shared:
        shared.autocast_copies = copies
    return call._replace(experts=ExpertWeights(*copies, *biases))


class _FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        lists: list[list[Tensor]],
        options: Options,
        keep_z: bool,
        shared: wgrad.SharedWgrad | None,
        late_node: Any,  # that of `shared`, if it is to finish the weight gradients
        *_: Tensor,
    ) -> Tensor:
        x = call.x
        if copied := lists[0][0].dtype != x.dtype and backends.on_gpu(x.device) and options.backend != "cpu":
            call = _autocast_copies(call, shared)
        y, z = forward(call, options.backend, keep_z)
        vars(z)[_Z_MARK] = True
        if call.unrounded and hasattr(ctx, "set_output_grad_dtype"):  # an older torch widens dY on its way here
            ctx.set_output_grad_dtype(x.dtype)
        _save(ctx, call, z, lists, options, copied)
        if late_node is not None:
            ctx.options = ctx.options._replace(deferred=late_node.deferred)
        ctx.late_node = late_node
        ctx.chunks_key = shared and shared.key
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, ds, weight1, weight2, *others = _backward(ctx, dy)
        matrices = weight1 + weight2 if ctx.options.deferred is None else [None]
        return *[None] * 6, dx, ds, *matrices, *chain(*others)


# The registered ops, for tracers. A schema has no tuples, so a `Call` is spread over the last arguments.

_CALL = (
    "Tensor x, Tensor weights, Tensor[] weight1, Tensor[] weight2, Tensor[] bias1, Tensor[] bias2, "
    "Tensor row_to_slot, Tensor slot_to_row, Tensor group_ends, "
    "str activation, bool gated, float? clamp, float offset, float? tanh_clamp, float? tanh_clamp_up, int? interleave"
    ", bool batch_invariant=False, bool ep_invariant=False, bool unrounded=False"
)


def _spread(call: Call) -> tuple:
    invariance = call.batch_invariant, call.ep_invariant, call.unrounded
    return call.x, call.weights, *as_lists(call.experts), *call.permutation, *call.activation, *invariance


def _gather(x: Tensor, weights: Tensor, *rest: Any) -> Call:
    activation = Activation(*rest[7:14])
    return Call(x, weights, _from_lists(rest[:4]), Permutation(*rest[4:7]), activation, None, None, *rest[14:])


@eager.in_traced_graph()
def _forward_op(backend: str, keep_z: bool, into_main_grad: bool, *call: Any) -> tuple[Tensor, Tensor]:
    return forward(_gather(*call), backend, keep_z)


def _forward_shapes(backend: str, keep_z: bool, into_main_grad: bool, *call: Any) -> tuple[Tensor, Tensor]:
    gathered = _gather(*call)
    x, _, experts, permutation, *_ = gathered
    num_rows = permutation.row_to_slot.shape[0] if keep_z else 0
    return x.new_empty(x.shape, dtype=gathered.sum_dtype()), x.new_empty(num_rows, experts.weight1[0].shape[0])


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    backend, ctx.keep_z, into_main_grad, *rest = inputs
    call = _gather(*rest)
    _, z = output
    ctx.mark_non_differentiable(z)
    ctx.set_materialize_grads(False)  # or autograd would fill a tensor of Z's size with zeros
    options = Options(function_of(call.activation.key), backend, into_main_grad=into_main_grad)
    _save(ctx, call, z, as_lists(call.experts), options)


def _backward_for_op(ctx: Any, dy: Tensor | None, _: None) -> tuple[Any, ...]:
    if not ctx.keep_z:
        raise RuntimeError("These experts were exported or traced with gradients off, and keep nothing for backward.")
    gradients = (None, None, None, *_backward(ctx, dy)[:-1])  # without the adapters'
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def _backward_through_op(call: Call, z: Tensor, dy: Tensor, needs: Needs, backend: str) -> Gradients:
    """As `backward`, for `needs` that neither add to buffers nor defer anything."""
    wanted = [needs.x, needs.weights, any(needs.weight1), any(needs.weight2), needs.bias1, needs.bias2]
    results = iter(backward_op(backend, z, dy, wanted, needs.weight1, needs.weight2, *_spread(call)))
    return Gradients(*(next(results) if want else None for want in wanted))


@eager.in_traced_graph()
def _backward_op(
    backend: str, z: Tensor, dy: Tensor, wanted: list[bool], trains1: list[bool], trains2: list[bool], *call: Any
) -> list[Tensor]:
    x, weights, _, _, bias1, bias2 = wanted
    gradients = backward(_gather(*call), z, dy, Needs(x, weights, trains1, trains2, bias1, bias2), backend)
    return list(compress(gradients, wanted))  # type: ignore[arg-type]


def _backward_shapes(
    backend: str, z: Tensor, dy: Tensor, wanted: list[bool], trains1: list[bool], trains2: list[bool], *call: Any
) -> list[Any]:
    x, weights, experts, *_ = _gather(*call)
    stacks = [None if each is None else each[0].new_empty(len(each), *each[0].shape) for each in experts]
    return list(compress([x.new_empty(x.shape), weights.new_empty(weights.shape), *stacks], wanted))


forward_op = torch.library.custom_op(
    "moekit::expert_mlp",
    _forward_op,
    mutates_args=(),
    schema=f"(str backend, bool keep_z, bool into_main_grad, {_CALL}) -> (Tensor, Tensor)",
)
forward_op.register_fake(_forward_shapes)
forward_op.register_autograd(_backward_for_op, setup_context=_save_for_op)
backward_op = torch.library.custom_op(
    "moekit::expert_mlp_backward",
    _backward_op,
    mutates_args=(),
    schema=f"(str backend, Tensor z, Tensor dy, bool[] wanted, bool[] trains1, bool[] trains2, {_CALL}) -> Tensor[]",
)
backward_op.register_fake(_backward_shapes)
backward_op.register_autograd(_refuse_second_derivative)
