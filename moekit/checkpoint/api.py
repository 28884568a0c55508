"""The four commands as functions, and `read`, which they all start from."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

from rich.filesize import decimal

from moekit.checkpoint.comparison import Comparison, compare
from moekit.checkpoint.files.folders import UNFINISHED, locate
from moekit.checkpoint.formats import huggingface, per_rank, torch_dist
from moekit.checkpoint.formats.hf_companions import companions_of
from moekit.checkpoint.formats.hub import as_folder
from moekit.checkpoint.model.assembly import check_complete
from moekit.checkpoint.model.names import EMBEDDING, expert_of, layer_of, of_experts, some
from moekit.checkpoint.model.splits import Unknown
from moekit.checkpoint.model.tiled import Tiled
from moekit.checkpoint.model.view import Checkpoint, Format, Hints
from moekit.checkpoint.plan import Plan, check_ranks, plan_megatron, write_files, write_ranks
from moekit.checkpoint.settings.arguments import SIZES, stated_args
from moekit.checkpoint.settings.flags import launch_notes
from moekit.checkpoint.settings.meaning import Args, overruled
from moekit.checkpoint.transform import choose_layout, transform
from moekit.io.console import progress_bar
from moekit.io.messages import RunError
from moekit.io.staging import check_target, leftover_note, leftovers

Place = str | os.PathLike[str]
_MAX_SHARD_BYTES = 2 * 10**9


def read(path: Place, hints: Hints | None = None, *, weights_only: bool = False) -> Checkpoint:
    """A checkpoint of any format, its tensors whole and still on disk.

    `path` is its root, an iteration's folder, or a model's name on the hub.
    """
    folder, form, iteration = locate(as_folder(path))
    hints = hints or Hints()
    if form == "hf":
        checkpoint = huggingface.read(folder, hints)
    else:
        checkpoint = (per_rank if form == "torch" else torch_dist).read(folder, iteration, hints, weights_only)
    check_complete(checkpoint)
    if hints.args:
        checkpoint = replace(checkpoint, notes=(*checkpoint.notes, *_notes_on_args(checkpoint, hints.args)))
    saved = checkpoint.common.get("iteration")
    if iteration is None and folder.absolute().name != "release" and type(saved) is int:  # the folder was renamed
        return replace(checkpoint, iteration=saved)
    return checkpoint


def inspect(path: Place, hints: Hints | None = None) -> str:
    """The layout, sizes, dtypes, experts and optimizer state, as a table. `read` has the same as values."""
    checkpoint = read(path, hints)
    weights = checkpoint.weights
    optimizer = checkpoint.optimizer
    values = sum(each.numel for each in weights.values())
    rows = {
        "Folder": checkpoint.folder,
        "Format": checkpoint.format + ", nested" * checkpoint.is_nested,
        "Iteration": "release" if checkpoint.iteration is None else checkpoint.iteration,
        "Layout": checkpoint.layout,
        "Weights": f"{len(weights):,} tensors, {values:,} values: {_sizes(weights.values())}",
    }
    if EMBEDDING in weights:
        tokens = f" for {checkpoint.args['vocab_size']:,} tokens" if checkpoint.args.get("vocab_size") else ""
        tied = "tied" if checkpoint.is_tied else "untied"
        rows["Vocabulary"] = f"{weights[EMBEDDING].shape[0]:,} rows{tokens}, {tied}"
    rows["Experts"] = "none"
    if experts := [name for name in weights if of_experts(name)]:
        layers = {layer_of(name) for name in experts} - {None}
        top_k = f", top-{checkpoint.args['moe_router_topk']}" if checkpoint.args.get("moe_router_topk") else ""
        sizes = _sizes(weights[name] for name in experts)
        rows["Experts"] = f"{checkpoint.num_experts or 'some'} in each of {len(layers)} layers{top_k}: {sizes}"
    rows["Optimizer"] = f"cannot be read. {checkpoint.optimizer_problem}" if checkpoint.optimizer_problem else "none"
    if optimizer:
        sizes = _sizes(tensor for state in optimizer.tensors.values() for tensor in state.values())
        states = f"{', '.join(optimizer.tensors)}: {sizes}" if optimizer.tensors else "no tensors"
        rows["Optimizer"] = f"{optimizer.kind}, after {optimizer.steps_taken or 0} steps, with {states}"
    rows["Scheduler"] = "saved" if "opt_param_scheduler" in checkpoint.common else "none"
    rows["RNG state"] = f"of {len(checkpoint.rng)} ranks" if checkpoint.rng else "none"
    unknown = [name for name in weights if isinstance(checkpoint.traits[name].split, Unknown) and not expert_of(name)]
    if unknown:
        rows["Unknown split"] = some(unknown)
    lines = [f"{label:<15}{value}" for label, value in rows.items()]
    return "\n".join([*lines, *(f"note: {note}" for note in checkpoint.notes)])


def convert(
    source: Place,
    target: Place,
    to: Format | None,
    *,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    etp: int | None = None,
    stage_layers: Sequence[int] | None = None,
    virtual_stages: int | None = None,
    drop_optimizer: bool = False,
    stack_experts: bool = False,
    original: Place | None = None,
    max_shard_bytes: int = _MAX_SHARD_BYTES,
    only_ranks: Collection[int] | None = None,
    dry_run: bool = False,
    hints: Hints | None = None,
) -> Plan:
    """Writes `source` to the new folder `target`, in the format `to` or in its own. Sizes that are None stay."""
    if to not in (None, *get_args(Format)):
        raise RunError(f"--to {to} should be one of {', '.join(get_args(Format))}.")
    folder = Path(target)
    if only_ranks is None or not (folder / UNFINISHED).exists():
        check_target(folder)
    old = read(source, hints)
    if any(folder.resolve().is_relative_to(each.resolve()) for each in (Path(source), old.folder)):
        raise RunError(f"{target} is inside the source, which is never written. Name a place outside it.")
    sizes = (tp, pp, ep, etp, stage_layers, virtual_stages)
    if (to or old.format) == "hf" and any(size is not None for size in sizes):
        raise RunError("A Hugging Face folder has no parallel layout. Convert --to torch or torch_dist.")
    if stack_experts and to != "hf":
        raise RunError("--stack-experts is for --to hf.")
    if original is not None and to != "hf":
        raise RunError("--original is for --to hf.")
    layout = choose_layout(old, *sizes)
    rows = hints.args.get("padded_vocab_size") if hints else None
    new = transform(old, layout, to or old.format, drop_optimizer, rows)
    if new.format == "hf":
        origin = None if original is None else as_folder(original, with_weights=False)
        companions = companions_of(new, origin, partial(read, weights_only=True))
        files, notes = huggingface.outputs(new, companions, stack_experts, max_shard_bytes)
        plan = Plan(old, new, tuple(files), (*new.notes, *notes))
    else:
        plan = plan_megatron(old, new, max_shard_bytes)
    drafts = leftovers(folder, *(folder / name for name in plan.rank_paths))
    plan = replace(plan, notes=(*plan.notes, *map(leftover_note, drafts), *launch_notes(new, folder)))
    if only_ranks is not None:
        check_ranks(plan, only_ranks)
    if dry_run:
        return plan
    if only_ranks is not None:
        return write_ranks(plan, folder, only_ranks)
    with progress_bar("Writing", plan.nbytes) as advance:
        write_files(folder, plan.files, advance)
    return plan


def reshard(
    source: Place,
    target: Place,
    *,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    etp: int | None = None,
    stage_layers: Sequence[int] | None = None,
    virtual_stages: int | None = None,
    drop_optimizer: bool = False,
    max_shard_bytes: int = _MAX_SHARD_BYTES,
    only_ranks: Collection[int] | None = None,
    dry_run: bool = False,
    hints: Hints | None = None,
) -> Plan:
    """`convert`, to the source's own format."""
    return convert(**locals(), to=None)


def verify(
    a: Place, b: Place, *, weights_only: bool = False, limit: int = 10, hints: Hints | None = None
) -> Comparison:
    """Compares weights, optimizer state, scheduler and the model's settings, and stops after `limit` differences."""
    first = read(a, hints, weights_only=weights_only)
    if hints is not None and hints.args.keys() & SIZES:  # which are A's, and B's only if it cannot do without
        unsized = replace(hints, args={name: value for name, value in hints.args.items() if name not in SIZES})
        with suppress(RunError):
            if not (second := read(b, unsized, weights_only=weights_only)).optimizer_problem:
                return compare(first, second, weights_only, limit)
    return compare(first, read(b, hints, weights_only=weights_only), weights_only, limit)


def _sizes(tensors: Iterable[Tiled]) -> str:
    nbytes: Counter[str] = Counter()
    for tensor in tensors:
        nbytes[str(tensor.dtype).removeprefix("torch.")] += tensor.nbytes
    return ", ".join(f"{decimal(size)} in {dtype}" for dtype, size in nbytes.most_common())


def _notes_on_args(checkpoint: Checkpoint, given: Args) -> Iterator[str]:
    """Those that may not do what the user meant."""
    if (stated := stated_args(checkpoint.common, checkpoint.run_config)) and (new := given.keys() - stated.keys()):
        yield f"--arg adds {some(new)} to the saved arguments."
    if checkpoint.format != "hf" and (idle := given.keys() & {"transformer_impl", "moe_grouped_gemm"}):
        yield f"--arg {some(idle)} only describes a Megatron source: it renames nothing."
    if shown := overruled(checkpoint, given):
        yield f"--arg changes no tensors, and they show {', '.join(f'{name}={each}' for name, each in shown.items())}."
