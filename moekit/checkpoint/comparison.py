"""Where two checkpoints differ, whatever their layouts and formats."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch

from moekit.checkpoint.files.pickles import equal_trees
from moekit.checkpoint.model.names import VOCABULARY
from moekit.checkpoint.model.splits import check_whole
from moekit.checkpoint.model.tiled import Tiled, bits
from moekit.checkpoint.model.view import Checkpoint
from moekit.checkpoint.settings import meaning
from moekit.checkpoint.settings.arguments import LIMIT
from moekit.io.console import progress_bar
from moekit.io.messages import RunError


@dataclass(frozen=True)
class Comparison:
    """True if nothing differs."""

    differences: tuple[str, ...]  # the first few
    tensors: int  # in either checkpoint
    notes: tuple[str, ...]

    def __bool__(self) -> bool:
        return not self.differences


class _Pair(NamedTuple):
    label: str
    a: Tiled | None
    b: Tiled | None


def compare(a: Checkpoint, b: Checkpoint, weights_only: bool, limit: int) -> Comparison:
    if limit < 1:
        raise RunError(f"--limit {limit} should be 1 or more.")
    for name in a.weights.keys() & b.weights.keys():
        if a.weights[name].shape != b.weights[name].shape:
            for each in (a, b):
                check_whole(name, each.traits[name].split)
    notes: list[str] = []
    pairs = list(_pairs("", a.weights, b.weights, a, b, notes))
    settings = [] if weights_only else list(_model_differences(a, b))
    if "hf" in (a.format, b.format):
        if not weights_only and any(each.optimizer or each.optimizer_problem for each in (a, b)):
            notes.append("Only the model is compared, as a Hugging Face folder has no optimizer state.")
    elif not weights_only:
        for each in (a, b):
            if each.optimizer_problem:
                raise RunError(
                    f"Cannot read the optimizer of {each.folder}. {each.optimizer_problem} Pass --weights-only."
                )
        settings += _setting_differences(a, b)
        if a.optimizer and b.optimizer:
            for state in a.optimizer.tensors | b.optimizer.tensors:
                ours, theirs = (each.tensors.get(state, {}) for each in (a.optimizer, b.optimizer))
                pairs += _pairs(f"{state} of ", ours, theirs, a, b, notes)

    with progress_bar("Comparing", sum(pair.a.nbytes for pair in pairs if pair.a)) as advance:

        def differences() -> Iterator[str]:
            yield from settings
            for pair in pairs:
                yield from _tensor_differences(*pair)
                advance(pair.a.nbytes if pair.a else 0)

        return Comparison(tuple(islice(differences(), limit)), len(pairs), tuple(dict.fromkeys(notes)))


def _pairs(
    prefix: str, ours: Mapping[str, Tiled], theirs: Mapping[str, Tiled], a: Checkpoint, b: Checkpoint, notes: list[str]
) -> Iterator[_Pair]:
    for name in {**ours, **theirs}:
        x = ours.get(name)
        y = theirs.get(name)
        if x and y and name in VOCABULARY and x.shape[0] != y.shape[0]:
            tokens = {each.args.get("vocab_size") for each in (a, b)} - {None}
            fewer, more = sorted((x.shape[0], y.shape[0]))
            is_padding = len(tokens) == 1 and tokens.pop() <= fewer  # type: ignore[operator]
            x, y = (each.narrow(0, 0, fewer if is_padding else more) for each in (x, y))
            outcome = "They are padding, and are not compared" if is_padding else "They are compared with zeros"
            notes.append(f"Only one vocabulary has rows {fewer} to {more - 1}. {outcome}.")
        yield _Pair(prefix + name, x, y)


def _tensor_differences(label: str, a: Tiled | None, b: Tiled | None) -> Iterator[str]:
    if a is None or b is None:
        yield f"{label} is only in the {'first' if a else 'second'}."
    elif (a.shape, a.dtype) != (b.shape, b.dtype):
        yield f"{label} is {list(a.shape)} {a.dtype} in the first, and {list(b.shape)} {b.dtype} in the second."
    elif not torch.equal(bits(x := a.load().contiguous()), bits(y := b.load().contiguous())):
        is_other = (bits(x) != bits(y)).view(*a.shape, -1).any(-1).flatten()
        first = int(is_other.byte().argmax())
        place = [int(each) for each in torch.unravel_index(torch.tensor(first), a.shape)]
        yield (
            f"{label} differs in {int(is_other.count_nonzero()):,} of {a.numel:,} values. At {place} it is "
            f"{x.flatten()[first].item()} and {y.flatten()[first].item()}."
        )


def _model_differences(a: Checkpoint, b: Checkpoint) -> Iterator[str]:
    """In the settings that decide what the model computes, and that both checkpoints state."""

    def stated(checkpoint: Checkpoint) -> dict[str, Any]:
        args = meaning.described(checkpoint)
        if limit := args.get(LIMIT):  # whose groups are the EP ranks
            groups = checkpoint.layout.ep
            args |= {LIMIT: None, "moe_router_num_groups": groups, "moe_router_group_topk": min(limit, groups)}
        return {name: each for name, each in meaning.meaning(args).items() if name in args or checkpoint.format == "hf"}

    ours = stated(a)
    theirs = stated(b)
    for name in meaning.differences(ours, theirs):
        yield f"The model's {name} is {ours[name]} and {theirs[name]}."


def _setting_differences(a: Checkpoint, b: Checkpoint) -> Iterator[str]:
    def settings(checkpoint: Checkpoint) -> dict:
        found = {"The iteration": checkpoint.iteration}
        for key, value in (checkpoint.common.get("opt_param_scheduler") or {}).items():
            found[f"The scheduler's {key}"] = value
        if optimizer := checkpoint.optimizer:
            found |= {"The optimizer's step count": optimizer.steps_taken, **optimizer.extras}
            for index, (_, group) in enumerate(sorted(optimizer.groups.items())):
                found |= {f"{key} of group {index}": each for key, each in group.items() if key != "step"}
        return found

    if (a.optimizer is None) != (b.optimizer is None):
        yield f"Only the {'first' if a.optimizer else 'second'} has optimizer state. --weights-only passes over that."
        return
    ours = settings(a)
    theirs = settings(b)
    for key in ours | theirs:
        if not equal_trees(ours.get(key), theirs.get(key)):
            is_plain = isinstance(ours.get(key), int | float | str | None)
            yield f"{key} is {ours.get(key)} and {theirs.get(key)}." if is_plain else f"{key} differs."
