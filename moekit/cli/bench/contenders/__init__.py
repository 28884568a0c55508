"""Who is measured. A library is imported only when its contender is built."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from moekit.cli.bench.contenders import peers, stock
from moekit.cli.bench.contenders.base import Contender, DenseBound
from moekit.cli.bench.contenders.ours import moekit_layer
from moekit.config import BACKENDS
from moekit.io.messages import RunError

_BACKENDS = [name for name in BACKENDS if name != "auto"]
CONTENDERS = (
    *(Contender(f"moekit-{each}", "moekit", partial(moekit_layer, backend=each)) for each in _BACKENDS),
    Contender("megatron-sequential", "baseline", stock.Sequential),
    Contender("megatron-te", "baseline", stock.TransformerEngine),
    Contender("megatron-grouped_gemm", "baseline", stock.GroupedGemm),
    Contender("transformers", "baseline", peers.Transformers),
    Contender("liger", "peer", peers.Liger),
    Contender("sonicmoe", "peer", peers.SonicMoE),
    Contender("bmm", "bound", DenseBound),
)


def choose_contenders(names: Sequence[str] = ()) -> list[Contender]:
    """Those with the given names, where "moekit" and "megatron" stand for all of theirs. No names means everyone."""

    def matches(contender: Contender, name: str) -> bool:
        return name in (contender.name, contender.name.partition("-")[0])

    for name in names:
        if not any(matches(each, name) for each in CONTENDERS):
            known = ", ".join(each.name for each in CONTENDERS)
            raise RunError(f"There is no contender {name!r}. Choose from moekit, megatron, {known}.")
    return [each for each in CONTENDERS if not names or any(matches(each, name) for name in names)]


def with_variants(contenders: list[Contender], variants: Mapping[str, dict[str, Any]]) -> list[Contender]:
    """After moekit's own rows, if there are any, one for each of `variants`: a name, and the options that it sets."""
    ours = [each for each in contenders if each.role == "moekit"]
    backend = ours[0].name.removeprefix("moekit-") if len(ours) == 1 else "auto"
    more = [
        Contender(name, "moekit", partial(moekit_layer, backend=backend, **options))
        for name, options in variants.items()
        if ours
    ]
    return ours + more + contenders[len(ours) :]
