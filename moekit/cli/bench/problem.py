"""The weights and tokens that all contenders share, and how those tokens are routed."""

import torch
from torch import Tensor

from moekit.cli.bench.workloads import Workload
from moekit.cli.launcher import Rank
from moekit.io.memory import check_room, host_room
from moekit.kernels.permute import fp8

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PROCESS_BYTES = 2**29  # what a rank takes before it holds a tensor
_LEAST_MARGIN = 1e-3  # logits are about 1, and SonicMoE's top-k overwrites up to 12 of their last bits
_SKEW = 0.5  # the n-th most popular expert's logit is lowered by this times log(n)


class Problem:
    """One rank's share of a workload. The tensors are seeded, and scaled so that activations are about 1."""

    def __init__(self, workload: Workload, rank: Rank) -> None:
        self.workload = workload
        self.rank = rank
        self.dtype = DTYPES[workload.dtype]
        self.device = rank.device
        self._generator = torch.Generator(self.device)
        count = workload.local_experts
        hidden = workload.hidden_size
        width = workload.expert_size
        self.local = range(rank.index * count, (rank.index + 1) * count)

        self.router = self._draw_router()  # [E, H]
        self.weight1 = self.router.new_empty(count, 2 * width, hidden)  # gate rows, then up rows
        self.weight2 = self.router.new_empty(count, hidden, width)
        for place, expert in enumerate(self.local):
            self.weight1[place], self.weight2[place] = self.draw_expert(expert)

        self._generator.manual_seed(1 + workload.experts + rank.index)
        self.x = self._draw_tokens()  # [T, H]
        self.dy = self._as_sent(self._normal(workload.tokens, hidden))

        # Every contender's `main_grad` is a part of this one buffer, since a buffer for each would not fit.
        self.main_grads = torch.zeros(workload.num_parameters if workload.as_megatron else 0, device=self.device)
        self.balance_coefficient = self._choose_balance_coefficient() if workload.as_megatron else 0.0

    def draw_expert(self, expert: int) -> tuple[Tensor, Tensor]:
        """An expert's two weights, which depend only on its global id, so that any rank can draw them."""
        hidden = self.workload.hidden_size
        width = self.workload.expert_size
        self._generator.manual_seed(1 + expert)
        return self._normal(2 * width, hidden, std=hidden**-0.5), self._normal(hidden, width, std=width**-0.5)

    def _draw_router(self) -> Tensor:
        """Every token's first feature is 1, so the first column is each expert's popularity."""
        experts = self.workload.experts
        self._generator.manual_seed(0)
        router = torch.nn.functional.normalize(self._normal(experts, self.workload.hidden_size).float())
        places = 1 + torch.randperm(experts, generator=self._generator, device=self.device)
        router[:, 0] = -_SKEW * places.log() if self.workload.routing == "skewed" else 0
        return router.to(self.dtype)

    def _draw_tokens(self) -> Tensor:
        """A token whose choice of experts could turn on rounding is drawn again, so all contenders route alike."""
        x = self.router.new_empty(self.workload.tokens, self.workload.hidden_size)
        unsettled = torch.arange(len(x), device=self.device)
        for _ in range(100):
            x[unsettled] = self._normal(len(unsettled), x.shape[1])
            x[:, 0] = 1
            x = self._as_sent(x)
            logits = x[unsettled].float() @ self.router.float().T
            unsettled = unsettled[margins(logits, self.workload) < _LEAST_MARGIN]
            if not len(unsettled):
                return x
        raise ValueError(f"a hidden size of {x.shape[1]} is too small to tell {len(self.router)} experts apart")

    def _choose_balance_coefficient(self) -> float:
        """One that makes the loss about a sixth of the router's gradient, so that the check sees both parts.

        With a usual 0.01, a contender could leave the loss out and pass. The value does not change the time.
        """
        workload = self.workload
        router = self.router.detach().float().requires_grad_()
        logits = self.x.float() @ router.T
        ids, _ = route(logits, workload)
        (gradient,) = torch.autograd.grad(balance_loss(logits, count_routes(ids, workload), workload), router)
        wanted_norm = 0.1 * workload.hidden_size * (workload.tokens / workload.top_k) ** 0.5
        most = workload.tokens * workload.hidden_size  # with equal counts, the gradient is only rounding error
        return self.rank.gather(float((wanted_norm / gradient.norm()).clamp(max=most)))[0]

    def _as_sent(self, rows: Tensor) -> Tensor:
        """For FP8 dispatch the rows are rounded beforehand, so that all contenders have one right answer."""
        if not self.workload.dispatch.get("dispatch_dtype"):
            return rows
        return fp8.restore_rows(fp8.quantise_rows(rows, None), rows.shape[1], rows.dtype)

    def _normal(self, *shape: int, std: float = 1.0) -> Tensor:
        return torch.empty(shape, device=self.device).normal_(0, std, generator=self._generator).to(self.dtype)


def check_fits(workload: Workload, device: str) -> None:
    """Refuse what no contender could run. One that needs more than the least fails in its own row."""
    needed = workload.least_bytes() + _PROCESS_BYTES
    room: int | None
    if device == "cuda":
        room = min(torch.cuda.get_device_properties(index).total_memory for index in range(workload.ep))
    else:
        needed *= workload.ep
        room = host_room()
    check_room(workload.name, needed, device, room, "Lower --tokens, --experts, --hidden-size or --expert-size.")


# Top-k routing and its balance loss in plain torch, for the reference and for contenders that bring only experts.


def route(logits: Tensor, workload: Workload) -> tuple[Tensor, Tensor]:
    """[T, E] -> expert ids and weights, both [T, k]."""
    chosen, ids = allowed(logits, workload).topk(workload.top_k)
    return ids, logits.softmax(1).gather(1, ids) if workload.pre_softmax else chosen.softmax(1)


def count_routes(ids: Tensor, workload: Workload) -> Tensor:
    """[E]. Unlike `bincount`, this does not make the host wait."""
    return ids.float().histc(workload.experts, 0, workload.experts)


def balance_loss(logits: Tensor, counts: Tensor, workload: Workload) -> Tensor:
    """Megatron's `aux_loss`, without its coefficient. `counts` [E] are those of the routes that were chosen."""
    if workload.limited:  # Megatron counts the routes that the tokens would take without the limit
        counts = count_routes(logits.detach().topk(workload.top_k).indices, workload)
    return (logits.softmax(1).sum(0) * counts).sum() * (workload.experts / (workload.tokens * workload.rows))


def margins(logits: Tensor, workload: Workload) -> Tensor:
    """[T]: by how much each token's last chosen expert, or group, beats the first that is left out."""
    margin = _gap(allowed(logits, workload), workload.top_k)
    if workload.as_megatron:  # for the counts of `balance_loss`
        margin = margin.minimum(_gap(logits, workload.top_k))
    return margin.minimum(_gap(_group_scores(logits, workload), workload.kept_groups)) if workload.limited else margin


def allowed(logits: Tensor, workload: Workload) -> Tensor:
    """`logits`, with the lowest value for the groups that a token may not use.

    That value is finite, since SonicMoE's top-k writes each expert's id into the last bits of its logit.
    """
    if not workload.limited:
        return logits
    scores = _group_scores(logits, workload)
    barred = torch.ones_like(scores, dtype=torch.bool).scatter_(1, scores.topk(workload.kept_groups).indices, False)
    lowest = torch.finfo(logits.dtype).min
    return logits.unflatten(1, (workload.groups, -1)).masked_fill(barred[:, :, None], lowest).flatten(1)


def _group_scores(logits: Tensor, workload: Workload) -> Tensor:
    """Megatron's rule, which for DeepSeek-V3's shape is DeepSeek's: the sum of the group's best few."""
    by_group = logits.detach().unflatten(1, (workload.groups, -1))
    return by_group.topk(workload.top_k // workload.kept_groups).values.sum(2)


def _gap(scores: Tensor, kept: int) -> Tensor:
    best = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf).topk(kept + 1).values
    return best[:, -2] - best[:, -1]
