"""What each rank of a layout holds. Readers of unnamed optimizer state and writers both go by this."""

import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

from moekit.checkpoint.model.names import EMBEDDING, NESTED_HEAD, OUTPUT, layer_of, renumber
from moekit.checkpoint.model.splits import cut, join
from moekit.checkpoint.model.tiled import Tiled, stack
from moekit.checkpoint.model.view import ByPlace, Checkpoint, Home, Layout, Rank, Traits
from moekit.distributed.placement import ExpertPlacement
from moekit.io.messages import RunError

_OF_GROUP = re.compile(r"(.*\.experts\.linear_fc\d\.(weight|bias))\d+")


class Held(NamedTuple):
    """One rank's shard of a tensor."""

    name: str
    key: str  # in the rank's own state dict
    shard: int
    shards: int
    experts: tuple[str, ...] = ()  # if it is a single grouped weight, the names along its first axis

    @property
    def names(self) -> tuple[str, ...]:
        return self.experts or (self.name,)

    def cut_from(self, tensors: Mapping[str, Tiled], checkpoint: Checkpoint) -> Tiled:
        """`tensors` are the weights, or one kind of optimizer state."""
        split = checkpoint.traits[self.name].split
        parts = [cut(name, tensors[name], split, self.shard, self.shards) for name in self.names]
        return stack(parts) if self.experts else parts[0]


def held_weights(checkpoint: Checkpoint, rank: Rank) -> list[list[Held]]:
    """For each of the rank's virtual stages, in the model's order."""
    layout = checkpoint.layout
    chunks = [_held(checkpoint, checkpoint.weights_by_place, rank, chunk) for chunk in layout.chunks(rank.pp)]
    if kinds := single_grouped(checkpoint.args):
        chunks = [_grouped(chunk, kinds) for chunk in chunks]
    if checkpoint.is_tied and layout.pp > 1 and rank.pp == layout.pp - 1:
        chunks[-1].append(Held(EMBEDDING, NESTED_HEAD if checkpoint.is_nested else OUTPUT, rank.tp, layout.tp))
    return chunks


def held_extra_states(checkpoint: Checkpoint, rank: Rank, chunk: int) -> list[Held]:
    return _held(checkpoint, checkpoint.extra_states_by_place, rank, chunk)


def single_grouped(args: Mapping[str, Any]) -> list[str]:
    """Of "weight" and "bias", those that a rank holds in one tensor for all its experts."""
    return [kind for kind in ("weight", "bias") if args.get(f"moe_single_grouped_{kind}")]


def _held(checkpoint: Checkpoint, by_place: ByPlace, rank: Rank, chunk: int) -> list[Held]:
    """It looks only at what may be the rank's, so all ranks together take no longer than there are tensors."""
    layout = checkpoint.layout
    layers = layout.layers(chunk)
    experts = ExpertPlacement(checkpoint.num_experts, rank.ep, layout.ep).local_experts
    found = [each for place in product((None, *layers), (None, *experts)) for each in by_place.get(place, ())]
    held = []
    for _, name in sorted(found):
        if layer_of(name) is not None or _is_home(checkpoint, name, chunk):
            key = renumber(checkpoint.traits[name].spelling, -layers.start, -experts.start)
            held.append(Held(name, key, *layout.shard(name, rank)))
    return held


def _grouped(chunk: list[Held], kinds: list[str]) -> list[Held]:
    groups: dict[str, list[Held]] = defaultdict(list)
    for held in chunk:
        match = _OF_GROUP.fullmatch(held.key)
        groups[match[1] if match and match[2] in kinds else held.key].append(held)
    return [
        first if first.key == key else first._replace(key=key, experts=(first.name, *(each.name for each in others)))
        for key, (first, *others) in groups.items()
    ]


def usual_home(name: str) -> Home | None:
    if name.startswith("embedding."):
        return "first"
    return "last" if name.startswith(("decoder.final_", "encoder.final_", "mtp.", "output_layer.")) else None


def _is_home(checkpoint: Checkpoint, name: str, chunk: int) -> bool:
    home = checkpoint.traits[name].home
    last = len(checkpoint.layout.stage_layers) - 1
    if home is None and last:
        raise RunError(f"{name} is in no layer, and it is not known which stage should hold it. Keep to one stage.")
    if home == "first":  # multi-token prediction, on the last stage, has a copy of the embedding
        return chunk == 0 or (chunk == last and checkpoint.has_mtp and name.startswith("embedding."))
    return home == "every" or chunk == last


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
