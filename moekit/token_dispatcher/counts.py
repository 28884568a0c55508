"""The forward pass's one exchange of counts, after which every rank knows what all will send.

Each rank adds a line to a table: its rows for each rank, its routes for each rank, any extra counts, and a header.
With `overlap_chunks`, those counts are followed by the same for each chunk.
The header says which gradients it needs, and has a checksum of all that the ranks must agree on.
"""

import copy
import zlib
from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from moekit.config import Config, MoEConfig
from moekit.distributed.agreement import from_group, on_device
from moekit.distributed.traffic import ByteCounter
from moekit.kernels import eager
from moekit.router.router import Routing

_FLAG_BITS = 8
# Ranks may differ in these: how they initialise, which kernels they run, and where they keep their activations.
_FREE_FIELDS = (
    *("init_method", "init_method_std", "output_layer_init_method", "perform_initialization"),
    *("init_model_with_meta_device", "backend"),
    *("fine_grained_activation_offloading", "offload_modules", "min_offloaded_tensor_size"),
)


class NeedsGrad:
    """The bits of a header. They are plain numbers, since an enum's operators are slow."""

    TOKENS = 1
    WEIGHTS = 2
    EXPERTS = 4  # set only by a rank that needs neither of those


class TokenCounts(NamedTuple):
    rows: np.ndarray  # [source, destination]
    routes: np.ndarray  # [source, destination]: the (token, expert) pairs that those rows stand for
    extra: np.ndarray  # [source, :]
    needs_grad: int  # the `NeedsGrad` bits of all ranks


Counts = Tensor | TokenCounts  # the flat table on the device, or what the host has read from it


class CallForm(NamedTuple):
    """What ranks must agree on besides their configs."""

    hidden_size: int
    moe_router_topk: int
    input_dtype: torch.dtype
    weights_dtype: torch.dtype
    grad_enabled: bool

    @classmethod
    def of(cls, tokens: Tensor, routing: Routing) -> "CallForm":
        ids, weights = routing
        return cls(tokens.shape[1], ids.shape[1], tokens.dtype, weights.dtype, torch.is_grad_enabled())

    def by_name(self) -> dict[str, Any]:
        return {
            "hidden_size": self.hidden_size,
            "moe_router_topk": self.moe_router_topk,
            "the input's dtype": self.input_dtype,
            "the routing weights' dtype": self.weights_dtype,
            "torch.is_grad_enabled()": self.grad_enabled,
        }


Form = CallForm | bool | None  # or, for a check before the call, the training mode or nothing


class CountExchange:
    """If the ranks of `group` differ in `fixed_terms`, in `config` or in a call's form, `read` raises on all of them.

    A script may change its config between calls, so each call looks at it.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        fixed_terms: dict[str, Any],
        config: "Config | None",
        extra: int = 0,
        num_chunks: int = 1,
    ) -> None:
        self.group = group
        self.size = 1 if group is None else group.size()
        self._sections = 1 if num_chunks == 1 else 1 + num_chunks
        self.length = self.size  # of the table, which so far has only its headers
        self.add_counts(2 * self.size + extra)
        self._fixed_terms = fixed_terms
        self._config = config
        names = (field.name for field in fields(MoEConfig))
        self._fields = [name for name in names if name not in _FREE_FIELDS and hasattr(config, name)]
        self._read_fields = attrgetter(*self._fields) if self._fields else None
        self._values: tuple = ()  # of those fields, when the checksums were made
        self._checksums: dict[Form, int] = {}
        self._agreed = False

    def add_counts(self, num_counts: int) -> None:
        """Each rank sends so many more from now on."""
        self.length += self.size * self._sections * num_counts

    def start(self, counts: Sequence[Tensor], needs_grad: int, form: Form) -> Tensor:
        """This rank's rows, routes and extra counts -> the flat table, on the device. The host does not wait."""
        if len(counts) > 2:  # some options add counts, so a rank without them would send a shorter line
            self.check_agreement(counts[0].device, None, ByteCounter())
        header = self._checksum(form) << _FLAG_BITS | needs_grad  # one number, which reaches a GPU without a copy
        line = torch.cat([*counts, counts[0].new_full((1,), header)])
        if self.group is None:
            return line
        table = line.new_empty(self.size * line.shape[0])
        dist.all_gather_into_tensor(table, line, group=self.group)
        return table

    def read(self, table: Tensor, form: Form, sent: ByteCounter) -> TokenCounts:
        """The dispatcher's one host sync. The bytes are counted here, since a CUDA graph may stand in for `start`."""
        if torch.compiler.is_compiling():  # nothing here is work for the device
            return torch.compiler.disable(self.read)(table, form, sent)
        if eager.is_capturing(table.device):
            raise RuntimeError("A CUDA graph can capture the dispatch only with static_dispatch=True.")
        size = self.size
        table = table.view(size, -1)
        sent.add_rows(size - 1, table)
        on_host = table.numpy(force=True)
        headers = set(on_host[:, -1].tolist())
        if len({header >> _FLAG_BITS for header in headers}) > 1:
            with on_device(table.device):
                raise ValueError(self._disagreement(form))
        needs_grad = 0
        for header in headers:
            needs_grad |= header % 2**_FLAG_BITS
        return TokenCounts(on_host[:, :size], on_host[:, size : 2 * size], on_host[:, 2 * size : -1], needs_grad)

    def exchange_chunks(
        self, by_chunk: Sequence[Sequence[Tensor]], whole: TokenCounts, sent: ByteCounter
    ) -> list[TokenCounts]:
        """`start` and `read` for several chunks at once. There is no header, since `whole` has had one."""
        size = self.size
        line = torch.cat([each for counts in by_chunk for each in counts])
        table = line.new_empty(size * len(line))
        dist.all_gather_into_tensor(table, line, group=self.group)
        sent.add_rows(size - 1, line[None])
        return self._in_sections(table.view(size, -1).numpy(force=True), len(by_chunk), whole.needs_grad)

    def by_chunk(self, whole: TokenCounts) -> list[TokenCounts]:
        """The counts of each of the `overlap_chunks`, which have come with those of the `whole` call."""
        return self._in_sections(np.hstack(whole[:3]), self._sections, whole.needs_grad)[1:]

    def _in_sections(self, table: np.ndarray, count: int, needs_grad: int) -> list[TokenCounts]:
        sections = (np.hsplit(each, [self.size, 2 * self.size]) for each in np.hsplit(table, count))
        return [TokenCounts(rows, routes, extra, needs_grad) for rows, routes, extra in sections]

    def check_agreement(self, device: torch.device, training: bool | None, sent: ByteCounter) -> None:
        """It is as long as an exchange of counts, so it also pairs up with that of a rank which skips this check.

        The first is as long as an exchange with no option, since the ranks may still differ in those.
        """
        if training is not None or not self._agreed:
            if torch.compiler.is_compiling():
                return torch.compiler.disable(self.check_agreement)(device, training, sent)
            num_counts = self.length // self.size - 1 if self._agreed else 2 * self.size
            with eager.outside_transforms():
                nothing = torch.zeros(num_counts, dtype=torch.int64, device=device)
                self.read(self.start([nothing], 0, training), training, sent)
            self._agreed = True

    def share(self, device: torch.device, *numbers: int) -> list[list[int]]:
        """Up to four `numbers` -> each as all the ranks have it. They travel in a first `check_agreement`."""
        with eager.outside_transforms():
            line = torch.tensor([*numbers, *[0] * (2 * self.size - len(numbers))], device=device)
            table = self.read(self.start([line], 0, None), None, ByteCounter())
        self._agreed = True
        return np.hstack([table.rows, table.routes]).T[: len(numbers)].tolist()

    def _checksum(self, form: Form) -> int:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._checksum)(form)
        if self._read_fields and (values := self._read_fields(self._config)) != self._values:
            self._values = tuple(copy.copy(each) if isinstance(each, list) else each for each in values)
            self._checksums.clear()
        if form not in self._checksums:
            self._checksums[form] = zlib.crc32(repr(self._terms(form)).encode())
        return self._checksums[form]

    def _terms(self, form: Form) -> dict[str, Any]:
        of_call = form.by_name() if isinstance(form, CallForm) else {} if form is None else {"layer.training": form}
        of_config = dict(zip(self._fields, map(_comparable, self._values), strict=True))
        return of_config | self._fixed_terms | of_call

    def _disagreement(self, form: Form) -> str:
        by_rank = from_group({name: repr(value) for name, value in self._terms(form).items()}, self.group)
        first = by_rank[0]
        rank, other = next((rank, terms) for rank, terms in enumerate(by_rank) if terms != first)
        names = [name for name in first if first[name] != other.get(name, first[name])]
        found = "; ".join(f"{name} is {first[name]} on rank 0 and {other[name]} on rank {rank}" for name in names)
        return f"The ranks of an expert-parallel group disagree: {found}."


def _comparable(value: Any) -> Any:
    return getattr(value, "__name__", type(value).__name__) if callable(value) else value
