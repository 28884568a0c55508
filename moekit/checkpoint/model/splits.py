"""How tensor parallelism cuts each tensor and pads the vocabulary, and the joining and cutting themselves."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from moekit.checkpoint.model.tiled import Shape, Tiled, cat, first_of_copies, stack, weave
from moekit.io.messages import RunError


class Split(NamedTuple):
    axis: int | None  # None if each rank has a copy
    parts: int = 1  # along the axis, each cut by itself: the gate rows and the up rows are two


class Unknown(NamedTuple):
    """No rule knows the tensor. If it came in several shards, they are kept apart, along a new first axis."""

    shards: int = 1


_RULES = {
    Split(0): r"word_embeddings\.weight|^output_layer\.(weight|bias)|\.eh_proj\.weight"
    r"|\.self_attention\.linear_(qkv|q_proj|q_up_proj|kv_up_proj)\.(weight|bias)|\.core_attention\.softmax_offset",
    Split(1): r"\.(self_attention\.linear_proj|linear_fc2)\.weight",
    Split(None): r"\.(self_attention\.linear_proj|linear_fc2)\.bias|(position|tokentype)_embeddings\.weight"
    r"|\.((input|pre_mlp|final|q|k|kv)_layernorm|final_norm|enorm|hnorm)\.(weight|bias)|\.inv_freq"
    r"|\.router\.(weight|bias|expert_bias|local_tokens_per_expert|tid2eid|qb_beta|qb_bin_bounds)"
    r"|\.shared_experts\.gate_weight|\.mlp\.(fc[12]_latent_proj|fc2_norm)\.(weight|bias)"
    r"|\.linear_q_proj\.layer_norm_weight",
}
_PATTERNS = {split: re.compile(f"(?:{rule})$") for split, rule in _RULES.items()}


def parse_split(pattern: str, text: str | int | None) -> Split:
    if not (match := re.fullmatch(r"none|(\d)(?::([1-9]\d{0,3}))?", str(text).strip().lower())):
        raise RunError(
            f"--split {pattern}={text} should end in an axis such as 0, an axis and its parts such as 0:2, or none."
        )
    return Split(int(match[1]), int(match[2] or 1)) if match[1] else Split(None)


def matches(pattern: str, name: str) -> bool:
    """A pattern is a name's end, and may have wildcards."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*[./]{pattern}")


def find_split(
    name: str, spelling: str, shapes: Mapping[str, Shape], given: Mapping[str, Split], transformer_engine: bool
) -> Split | None:
    """`shapes` are of whole tensors or of one rank's shards."""
    for pattern, split in given.items():
        if matches(pattern, name) or matches(pattern, spelling):
            if split.axis is not None and split.axis >= len(shapes[name]):
                raise RunError(f"--split gives axis {split.axis} to {name}, whose shape is {list(shapes[name])}.")
            return split
    if match := re.fullmatch(r"(.*)\.linear_fc1\.(weight|bias)", name):  # gated if twice as wide as what follows it
        width = shapes.get(f"{match[1]}.linear_fc2.weight", ())[1:]
        return next((Split(0, parts) for parts in (1, 2) if width and shapes[name][:1] == (parts * width[0],)), None)
    if name.endswith((".linear_q_down_proj.weight", ".linear_kv_down_proj.weight")):
        # Transformer Engine's spec copies these. The local spec cuts their rows, as that one once did.
        rank = shapes.get(name.replace("_down_proj.", "_up_proj."), ())[1:]
        return Split(None) if transformer_engine and shapes[name][:1] >= rank else Split(0)
    found = next((split for split, pattern in _PATTERNS.items() if pattern.search(name)), None)
    return found if found is None or found.axis is None or found.axis < len(shapes[name]) else None


def join(name: str, shards: Sequence[Sequence[Tiled]], split: Split | Unknown, compare_copies: bool) -> Tiled:
    """`shards` has, for each shard, the copies that ranks hold of it."""
    copies = [copy for shard in shards for copy in shard]
    if len(kinds := {f"{list(copy.shape)} {copy.dtype}" for copy in copies}) > 1:
        raise RunError(f"The shards of {name} do not fit together: they are {' and '.join(sorted(kinds))}.")
    if isinstance(split, Split) and split.axis is None:
        shards = [copies]
    complaint = (
        f"Ranks that should hold copies of {name} hold different values. If they are really shards, say so with "
        "--split. To take the first rank's, pass --ignore-copies."
    )
    firsts = [first_of_copies(shard, complaint) if compare_copies else shard[0] for shard in shards]
    if len(firsts) == 1:
        return firsts[0]
    if isinstance(split, Unknown):
        return stack(firsts)
    assert split.axis is not None
    check_divides(name, firsts[0], split.axis, split.parts)
    return weave(firsts, split.parts, split.axis)


def cut(name: str, whole: Tiled, split: Split | Unknown, index: int, count: int) -> Tiled:
    """Shard `index` of `count`."""
    if isinstance(split, Unknown):
        if count != split.shards:
            raise RunError(unknown_split(name))
        return whole.unbind()[index] if count > 1 else whole
    if split.axis is None or count == 1:
        return whole
    check_divides(name, whole, split.axis, split.parts * count)
    size = whole.shape[split.axis] // split.parts // count
    pieces = [part.narrow(split.axis, index * size, size) for part in whole.chunk(split.parts, split.axis)]
    return cat(pieces, split.axis)


def check_whole(name: str, split: Split | Unknown) -> None:
    if isinstance(split, Unknown) and split.shards > 1:
        raise RunError(unknown_split(name))


def unknown_split(name: str) -> str:
    end = re.sub(r".*\.\d+\.", "", name)
    return (
        f"It is not known how ranks share {name}. Give its axis, as in --split {end}=0, or --split {end}=none if "
        "each rank has a copy."
    )


def check_divides(name: str, tensor: Tiled, axis: int, pieces: int) -> None:
    if tensor.shape[axis] % pieces:
        raise RunError(f"{name} is {list(tensor.shape)}, so its axis {axis} cannot be cut into {pieces} equal pieces.")


def padded_size(tokens: int, args: Mapping[str, Any], tp: int) -> int:
    multiple = (args.get("make_vocab_size_divisible_by") or 1) * tp
    return -(-tokens // multiple) * multiple


def repadded_size(rows: int, args: Mapping[str, Any], old_tp: int, tp: int) -> int:
    """How many rows Megatron builds at `tp`, if it built `rows` at `old_tp`."""
    tokens = args.get("vocab_size")
    divisor = args.get("make_vocab_size_divisible_by")
    if tp == old_tp:
        return rows
    if tokens and padded_size(tokens, args, old_tp) == rows:
        return padded_size(tokens, args, tp) if divisor or rows % tp else rows
    if not divisor or rows % (divisor * old_tp):  # something else chose the size
        return rows
    fewest = rows - divisor * old_tp + 1
    if padded_size(fewest, args, tp) != padded_size(rows, args, tp):
        raise RunError(
            f"The vocabulary's padding at TP {tp} depends on its true size, which is from {fewest} to {rows}. Give it "
            "as --arg vocab_size=N."
        )
    return padded_size(rows, args, tp)
