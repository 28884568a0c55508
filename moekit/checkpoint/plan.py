"""The files of a new checkpoint, all worked out before the first is written, and the writing of them.

With `only_ranks` several runs write one target. They may be on different machines, and on different disks.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from moekit.checkpoint.files import dcp
from moekit.checkpoint.files.archive import read_archive
from moekit.checkpoint.files.folders import RUN_CONFIG, TRACKER, UNFINISHED, iteration_folder
from moekit.checkpoint.formats import per_rank, torch_dist
from moekit.checkpoint.model.view import Advance, Checkpoint, Hints, Output
from moekit.checkpoint.optimizer import reorder_glu_rows
from moekit.checkpoint.settings.arguments import saved_args
from moekit.checkpoint.settings.run_config import run_config_text
from moekit.checkpoint.transform import refusal_of_optimizer
from moekit.distributed.placement import ExpertPlacement
from moekit.io.console import progress_bar
from moekit.io.messages import RunError
from moekit.io.staging import remove_leftovers, staged_file, staged_folder
from moekit.io.text_files import read_json_object

_UNFINISHED_VERSION = 2


@dataclass(frozen=True)
class Plan:
    """What `reshard` or `convert` writes. As a string it is what `--dry-run` prints."""

    source: Checkpoint
    target: Checkpoint
    files: tuple[Output, ...]  # by their paths within the new folder, in the order of writing
    notes: tuple[str, ...]
    ranks_left: tuple[int, ...] = ()  # after a run with `only_ranks`

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for file in self.files)

    @property
    def rank_folders(self) -> list[str]:
        layout = self.target.layout
        folder = iteration_folder(self.target.iteration)
        return [f"{folder}/{layout.folder(rank)}" for rank in layout.ranks()] if self.target.format == "torch" else []

    @property
    def rank_paths(self) -> list[str]:
        """`only_ranks` counts these: the ranks' folders, or the files that hold a `torch_dist` target's tensors."""
        if self.target.format == "torch_dist":
            return [file.name for file in self.files if dcp.is_data_file(file.name.partition("/")[2])]
        return self.rank_folders

    def __str__(self) -> str:
        lines = [f"{word} {each.format}: {each.layout}" for word, each in (("From", self.source), ("To", self.target))]
        layout = self.target.layout
        ranks = dict(zip(self.rank_folders, enumerate(layout.ranks()), strict=False))
        numbers = {path: number for number, path in enumerate(self.rank_paths)}
        for file in self.files:
            lines.append(f"{decimal(file.nbytes) if file.nbytes else '':>10}  {file.name}")
            if found := ranks.pop(file.name.rpartition("/")[0], None):
                index, rank = found
                own = ExpertPlacement(self.target.num_experts, rank.ep, layout.ep).local_experts
                layers = " and ".join(_span(layout.layers(chunk)) for chunk in layout.chunks(rank.pp))
                experts = f", experts {_span(own)}" if own else ""
                lines[-1] += f"  (rank {index}: layers {layers}{experts})"
            elif file.name in numbers:
                lines[-1] += f"  (rank {numbers[file.name]})"
        return "\n".join(lines)


def plan_megatron(source: Checkpoint, target: Checkpoint, max_shard_bytes: int) -> Plan:
    def own_files(checkpoint: Checkpoint) -> list[Output]:
        if checkpoint.optimizer:
            optimizer = reorder_glu_rows(checkpoint, checkpoint.optimizer, interleave=True)
            checkpoint = replace(checkpoint, optimizer=optimizer)
        is_dist = checkpoint.format == "torch_dist"
        return torch_dist.outputs(checkpoint, max_shard_bytes) if is_dist else per_rank.outputs(checkpoint)

    try:
        files = own_files(target)
    except RunError as error:
        own_files(replace(target, optimizer=None))  # raises the same, unless the optimizer is the cause
        raise refusal_of_optimizer(str(error)) from None
    files += [Output.copy(name, path) for name, path in target.side_files.items()]
    if target.run_config is not None:
        files.append(Output.text(RUN_CONFIG, run_config_text(target.run_config)))
    files = [file._replace(name=f"{iteration_folder(target.iteration)}/{file.name}") for file in files]
    if train_state := target.side_files.get("train_state.pt"):
        files.append(Output.copy("latest_train_state.pt", train_state))
    files.append(Output.text(TRACKER, "release" if target.iteration is None else str(target.iteration)))
    return Plan(source, target, tuple(files), target.notes)


def write_files(folder: Path, files: Sequence[Output], advance: Advance) -> None:
    with staged_folder(folder, sum(file.nbytes for file in files)) as draft:
        for file in files:
            (draft / file.name).parent.mkdir(parents=True, exist_ok=True)
            file.write(draft / file.name, advance)


def _span(ids: range) -> str:
    return "none" if not ids else str(ids[0]) if len(ids) == 1 else f"{ids[0]}-{ids[-1]}"


def check_ranks(plan: Plan, ranks: Collection[int]) -> None:
    paths = plan.rank_paths
    if not paths:
        raise RunError("--only-ranks is for the torch and torch_dist formats. hf has no files by rank.")
    if odd := [rank for rank in ranks if rank not in range(len(paths))]:
        raise RunError(f"--only-ranks has {odd[0]}, but the ranks are 0 to {len(paths) - 1}. --dry-run lists them.")


def write_ranks(plan: Plan, folder: Path, ranks: Collection[int]) -> Plan:
    """Runs with the same plan share `folder`. Each rank's path appears whole, and the last run adds the tracker."""
    paths = plan.rank_paths
    index = f"{iteration_folder(plan.target.iteration)}/{dcp.INDEX}"  # which is made from all the ranks' files
    by_path: dict[str, list[Output]] = {name: [] for name in (*paths, index)}
    shared: list[Output] = []
    *files, tracker = plan.files
    for file in files:
        path = file.name if file.name in by_path else file.name.rpartition("/")[0]
        by_path.get(path, shared).append(file)
    _begin(plan, folder, shared)
    chosen = {paths[rank]: by_path[paths[rank]] for rank in ranks}
    with progress_bar("Writing", sum(file.nbytes for own in chosen.values() for file in own)) as advance:
        for name, own in chosen.items():
            _write_rank(folder, name, own, advance)
    whole = filter(Path.exists, (folder, *(folder / name for name in (*paths, index))))
    remove_leftovers(*whole)  # a copy from another disk may have brought some
    left = tuple(rank for rank, name in enumerate(paths) if not (folder / name).exists())
    if not left:
        _write_rank(folder, index, by_path[index], _unreported)
        if absent := [file.name for file in files if not (folder / file.name).is_file()]:  # lost in a copy
            raise RunError(f"{folder / absent[0]} is missing. Copy it again, or delete its rank's folder and rerun.")
        for rank_file in (folder / iteration_folder(plan.target.iteration)).glob("mp_rank_*/*.pt"):
            read_archive(rank_file, allowed=None)  # which refuses one that was cut short
        tracker.write(folder / tracker.name, _unreported)
        (folder / UNFINISHED).unlink(missing_ok=True)
    return replace(plan, ranks_left=left)


def _unreported(nbytes: float) -> None:
    """The progress bar counts only the ranks' own files."""


def _begin(plan: Plan, folder: Path, shared: list[Output]) -> None:
    marker = folder / UNFINISHED
    stamp = {"version": _UNFINISHED_VERSION, "plan": _digest(plan, plan.target.args)}
    if not marker.exists():
        try:
            write_files(folder, [*shared, Output.text(UNFINISHED, json.dumps(stamp))], _unreported)
        except RunError:
            if not marker.exists():  # or another run was quicker
                raise
    found = read_json_object(marker)
    older = _older_digests(plan, folder) if found.get("version") == 1 else ()
    if found != stamp and not any(found.get("plan") == each for each in older):
        raise RunError(f"{folder} was begun from another source, with other options, or by another version of moekit.")


def _older_digests(plan: Plan, folder: Path) -> Iterator[str]:
    """Version 1 read fewer of a source's settings, and a rank that it wrote shows which."""
    args = plan.target.args
    yield _digest(plan, args)
    for path in filter(Path.is_file, (folder / name / per_rank.MODEL_FILE for name in plan.rank_folders)):
        saved = saved_args(read_archive(path, allowed=None), None, Hints())
        yield _digest(plan, {name: args.get(name, value) for name, value in saved.items()})


def _write_rank(folder: Path, name: str, files: list[Output], advance: Advance) -> None:
    """`name` is the folder of `files`, or the one file itself."""
    if (folder / name).exists() or not files:
        advance(sum(file.nbytes for file in files))
    elif files[0].name == name:
        with staged_file(folder / name, files[0].nbytes) as draft:
            files[0].write(draft, advance)
    else:
        write_files(folder / name, [file._replace(name=file.name.rpartition("/")[2]) for file in files], advance)


def _digest(plan: Plan, target_args: Mapping[str, Any]) -> str:
    """Of what the plan makes, and of a sample of the source, wherever a machine has that mounted."""
    args = {name: value for name, value in target_args.items() if isinstance(value, int | float | str)}
    splits = [each.split for each in plan.target.traits.values()]
    sample = min(plan.source.weights.values(), key=lambda each: (len(each.shape) < 2 or not each.numel, each.numel))
    return hashlib.sha256(f"{plan}{args}{splits}{sample.load().flatten()[:4096].tolist()}".encode()).hexdigest()
