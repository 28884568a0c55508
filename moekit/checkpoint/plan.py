"""The files of a new checkpoint, all worked out before the first is written, and the writing of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rich.filesize import decimal

from moekit.checkpoint.companions import Companions
from moekit.checkpoint.folders import RUN_CONFIG, TRACKER, iteration_folder
from moekit.checkpoint.formats import dcp, huggingface, per_rank, torch_dist
from moekit.checkpoint.optimizer.interleaving import in_running_order
from moekit.checkpoint.run_config import run_config_text
from moekit.checkpoint.transform import refusal_of_optimizer
from moekit.checkpoint.view import Checkpoint, Output
from moekit.distributed.placement import ExpertPlacement
from moekit.io.messages import RunError
from moekit.io.staging import staged_folder

Advance = Callable[[float], None]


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


def plan_huggingface(
    source: Checkpoint, target: Checkpoint, companions: Companions, stack_experts: bool, max_shard_bytes: int
) -> Plan:
    files, notes = huggingface.outputs(target, companions, stack_experts, max_shard_bytes)
    return Plan(source, target, tuple(files), (*target.notes, *notes))


def plan_megatron(source: Checkpoint, target: Checkpoint, max_shard_bytes: int) -> Plan:
    def own_files(checkpoint: Checkpoint) -> list[Output]:
        if checkpoint.optimizer:
            checkpoint = replace(checkpoint, optimizer=in_running_order(checkpoint, checkpoint.optimizer))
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
