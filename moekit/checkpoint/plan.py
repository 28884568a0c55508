"""The files of a new checkpoint, all worked out before the first is written, and the writing of them."""

import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rich.filesize import decimal

from moekit.checkpoint.arguments import run_config_text
from moekit.checkpoint.folders import RUN_CONFIG, TRACKER, UNFINISHED, iteration_folder
from moekit.checkpoint.formats import huggingface, per_rank, torch_dist
from moekit.checkpoint.transform import refusal_of_optimizer
from moekit.checkpoint.view import Checkpoint, Output
from moekit.distributed.placement import ExpertPlacement
from moekit.io.messages import RunError
from moekit.io.staging import remove_leftovers, staged_folder
from moekit.io.text_files import read_json_object

Advance = Callable[[float], None]
_UNFINISHED_VERSION = 1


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
        """`only_ranks` counts these."""
        layout = self.target.layout
        folder = iteration_folder(self.target.iteration)
        return [f"{folder}/{layout.folder(rank)}" for rank in layout.ranks()] if self.target.format == "torch" else []

    def __str__(self) -> str:
        lines = [f"{word} {each.format}: {each.layout}" for word, each in (("From", self.source), ("To", self.target))]
        layout = self.target.layout
        ranks = {folder: (index, layout.ranks()[index]) for index, folder in enumerate(self.rank_folders)}
        for file in self.files:
            lines.append(f"{decimal(file.nbytes) if file.nbytes else '':>10}  {file.name}")
            if found := ranks.pop(file.name.rpartition("/")[0], None):
                index, rank = found
                own = ExpertPlacement(self.target.num_experts, rank.ep, layout.ep).local_experts
                layers = " and ".join(_span(layout.layers(chunk)) for chunk in layout.chunks(rank.pp))
                experts = f", experts {_span(own)}" if own else ""
                lines[-1] += f"  (rank {index}: layers {layers}{experts})"
        return "\n".join(lines)


def make_plan(source: Checkpoint, target: Checkpoint, stack_experts: bool, max_shard_bytes: int) -> Plan:
    if target.format == "hf":
        files, notes = huggingface.outputs(target, stack_experts, max_shard_bytes)
        return Plan(source, target, tuple(files), (*target.notes, *notes))

    def own_files(checkpoint: Checkpoint) -> list[Output]:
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


def files_of_ranks(plan: Plan, ranks: Collection[int]) -> dict[str, list[Output]]:
    folders = plan.rank_folders
    if not folders:
        raise RunError(f"--only-ranks is for the torch format. {plan.target.format} has no files by rank.")
    if odd := [rank for rank in ranks if rank not in range(len(folders))]:
        raise RunError(f"--only-ranks has {odd[0]}, but the ranks are 0 to {len(folders) - 1}. --dry-run lists them.")
    return {folders[rank]: [file for file in plan.files if file.name.startswith(f"{folders[rank]}/")] for rank in ranks}


def write_ranks(plan: Plan, folder: Path, ranks: Collection[int], advance: Advance) -> Plan:
    """Runs with the same plan share `folder`. Each rank's folder appears whole, and the last run adds the tracker."""
    chosen = files_of_ranks(plan, ranks)
    marker = folder / UNFINISHED
    stamp = {"version": _UNFINISHED_VERSION, "plan": _digest(plan)}
    *shared, tracker = (file for file in plan.files if file.name.rpartition("/")[0] not in plan.rank_folders)
    if not marker.exists():
        try:
            write_files(folder, [*shared, Output.text(UNFINISHED, json.dumps(stamp))], lambda nbytes: None)
        except RunError:
            if not marker.exists():  # or another run was quicker
                raise
    if read_json_object(marker) != stamp:
        raise RunError(f"{folder} was begun from another source, with other options, or by another version of moekit.")
    for name, files in chosen.items():
        if (folder / name).exists():
            advance(sum(file.nbytes for file in files))
        else:
            write_files(folder / name, [file._replace(name=file.name.rpartition("/")[2]) for file in files], advance)
    for whole in filter(Path.exists, (folder, *(folder / name for name in plan.rank_folders))):
        remove_leftovers(whole)  # a copy from another disk may have brought some
    left = tuple(rank for rank, name in enumerate(plan.rank_folders) if not (folder / name).exists())
    if not left:
        if absent := [file.name for file in plan.files[:-1] if not (folder / file.name).is_file()]:  # lost in a copy
            raise RunError(f"{folder / absent[0]} is missing. Copy it again, or delete its rank's folder and rerun.")
        per_rank.check_files(folder / iteration_folder(plan.target.iteration))
        tracker.write(folder / tracker.name, advance)
        marker.unlink(missing_ok=True)
    return replace(plan, ranks_left=left)


def write_files(folder: Path, files: Sequence[Output], advance: Advance) -> None:
    with staged_folder(folder, sum(file.nbytes for file in files)) as draft:
        for file in files:
            (draft / file.name).parent.mkdir(parents=True, exist_ok=True)
            file.write(draft / file.name, advance)


def _digest(plan: Plan) -> str:
    """Of what the plan makes, and of a sample of the source, wherever a machine has that mounted."""
    args = {name: value for name, value in plan.target.args.items() if isinstance(value, int | float | str)}
    splits = [each.split for each in plan.target.traits.values()]
    sample = min(plan.source.weights.values(), key=lambda each: (len(each.shape) < 2 or not each.numel, each.numel))
    return hashlib.sha256(f"{plan}{args}{splits}{sample.load().flatten()[:4096].tolist()}".encode()).hexdigest()


def _span(ids: range) -> str:
    return "none" if not ids else str(ids[0]) if len(ids) == 1 else f"{ids[0]}-{ids[-1]}"
