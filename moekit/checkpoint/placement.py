"""What each rank of a layout holds. Readers of unnamed optimizer state and writers both go by this."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from moekit.checkpoint.layout import Layout, Rank
from moekit.checkpoint.names import EMBEDDING, NESTED_HEAD, OUTPUT, expert_of, layer_of, renumber
from moekit.checkpoint.splits import cut, join
from moekit.checkpoint.tiled import Tiled
from moekit.checkpoint.view import Checkpoint, Home, Traits
from moekit.distributed.placement import ExpertPlacement
from moekit.io.messages import RunError


class Held(NamedTuple):
    name: str
    key: str  # in the rank's own state dict
    shard: int
    shards: int

    def cut_from(self, tensors: Mapping[str, Tiled], checkpoint: Checkpoint) -> Tiled:
        """`tensors` are the weights, or one kind of optimizer state."""
        return cut(self.name, tensors[self.name], checkpoint.traits[self.name].split, self.shard, self.shards)


def held_weights(checkpoint: Checkpoint, rank: Rank) -> list[list[Held]]:
    """For each of the rank's virtual stages, in the model's order."""
    layout = checkpoint.layout
    chunks = [held_of(checkpoint, checkpoint.weights, rank, chunk) for chunk in layout.chunks(rank.pp)]
    if checkpoint.is_tied and layout.pp > 1 and rank.pp == layout.pp - 1:
        chunks[-1].append(Held(EMBEDDING, NESTED_HEAD if checkpoint.is_nested else OUTPUT, rank.tp, layout.tp))
    return chunks


def held_of(checkpoint: Checkpoint, names: Iterable[str], rank: Rank, chunk: int) -> list[Held]:
    layout = checkpoint.layout
    held = []
    layers = layout.layers(chunk)
    experts = ExpertPlacement(checkpoint.num_experts, rank.ep, layout.ep).local_experts
    for name in names:
        layer = layer_of(name)
        expert = expert_of(name)
        is_here = _is_home(checkpoint, name, chunk) if layer is None else layer in layers
        if is_here and (expert is None or expert in experts):
            key = renumber(checkpoint.traits[name].spelling, -layers.start, -experts.start)
            held.append(Held(name, key, *layout.shard(name, rank)))
    return held


def usual_home(name: str) -> Home | None:
    if name.startswith("embedding."):
        return Home.FIRST
    return Home.LAST if name.startswith(("decoder.final_", "encoder.final_", "mtp.", "output_layer.")) else None


def _is_home(checkpoint: Checkpoint, name: str, chunk: int) -> bool:
    home = checkpoint.traits[name].home
    last = len(checkpoint.layout.stage_layers) - 1
    if home is None and last:
        raise RunError(f"{name} is in no layer, and it is not known which stage should hold it. Keep to one stage.")
    if home is Home.FIRST:  # multi-token prediction, on the last stage, has a copy of the embedding
        return chunk == 0 or (chunk == last and checkpoint.has_mtp and name.startswith("embedding."))
    return home is Home.EVERY or chunk == last


class Gathered:
    """The shards that ranks hold, on their way to being whole tensors."""

    def __init__(self) -> None:
        self.shards: dict[str, dict[int, list[Tiled]]] = defaultdict(lambda: defaultdict(list))

    def add(self, name: str, shard: int, tensor: Tiled) -> None:
        self.shards[name][shard].append(tensor)

    def join(self, traits: Mapping[str, Traits], layout: Layout, compare_copies: bool) -> dict[str, Tiled]:
        whole = {}
        for name in filter(self.shards.__contains__, traits):
            shards = self.shards[name]
            _, count = layout.shard(name, Rank())
            if len(shards) != count:
                raise RunError(f"Only {len(shards)} of the {count} shards of {name} are there.")
            whole[name] = join(name, [shards[index] for index in range(count)], traits[name].split, compare_copies)
        return whole
