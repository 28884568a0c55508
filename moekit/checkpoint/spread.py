"""One target, written by several runs with `only_ranks`. They may be on different machines, and on different disks."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from moekit.checkpoint.archive import read_archive
from moekit.checkpoint.arguments import saved_args
from moekit.checkpoint.folders import UNFINISHED, iteration_folder
from moekit.checkpoint.formats import dcp, per_rank
from moekit.checkpoint.plan import Advance, Plan, write_files
from moekit.checkpoint.view import Hints, Output
from moekit.io.messages import RunError
from moekit.io.staging import remove_leftovers, staged_file
from moekit.io.text_files import read_json_object

_VERSION = 2


def files_of_ranks(plan: Plan, ranks: Collection[int]) -> dict[str, list[Output]]:
    """By each rank's path."""
    paths = plan.rank_paths
    if not paths:
        raise RunError("--only-ranks is for the torch and torch_dist formats. hf has no files by rank.")
    if odd := [rank for rank in ranks if rank not in range(len(paths))]:
        raise RunError(f"--only-ranks has {odd[0]}, but the ranks are 0 to {len(paths) - 1}. --dry-run lists them.")
    files = defaultdict(list)
    for file in plan.files:
        files[file.name].append(file)
        files[file.name.rpartition("/")[0]].append(file)
    return {paths[rank]: files[paths[rank]] for rank in ranks}


def write_ranks(plan: Plan, folder: Path, ranks: Collection[int], advance: Advance) -> Plan:
    """Runs with the same plan share `folder`. Each rank's path appears whole, and the last run adds the tracker."""
    chosen = files_of_ranks(plan, ranks)
    paths = plan.rank_paths
    of_ranks = {file.name for own in files_of_ranks(plan, range(len(paths))).values() for file in own}
    index = f"{iteration_folder(plan.target.iteration)}/{dcp.INDEX}"  # which is made from all the ranks' files
    *others, tracker = (file for file in plan.files if file.name not in of_ranks)
    _begin(plan, folder, [file for file in others if file.name != index])
    for name, files in chosen.items():
        _write_rank(folder, name, files, advance)
    whole = filter(Path.exists, (folder, *(folder / name for name in (*paths, index))))
    remove_leftovers(*whole)  # a copy from another disk may have brought some
    left = tuple(rank for rank, name in enumerate(paths) if not (folder / name).exists())
    if not left:
        _write_rank(folder, index, [file for file in others if file.name == index], advance)
        if absent := [file.name for file in plan.files[:-1] if not (folder / file.name).is_file()]:  # lost in a copy
            raise RunError(f"{folder / absent[0]} is missing. Copy it again, or delete its rank's folder and rerun.")
        per_rank.check_files(folder / iteration_folder(plan.target.iteration))
        tracker.write(folder / tracker.name, advance)
        (folder / UNFINISHED).unlink(missing_ok=True)
    return replace(plan, ranks_left=left)


def _begin(plan: Plan, folder: Path, shared: list[Output]) -> None:
    marker = folder / UNFINISHED
    stamp = {"version": _VERSION, "plan": _digest(plan, plan.target.args)}
    if not marker.exists():
        try:
            write_files(folder, [*shared, Output.text(UNFINISHED, json.dumps(stamp))], lambda nbytes: None)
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
