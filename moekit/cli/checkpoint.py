"""`moekit checkpoint`. The work is `moekit.checkpoint`'s, whose names load on first use: torch takes seconds."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.filesize import decimal

from moekit import checkpoint as api
from moekit.cli.options import in_panel, parse_indices, parse_size
from moekit.cli.signals import unwinding_on_signals
from moekit.io.console import console, print_notes
from moekit.io.messages import RunError, one_line, printable

if TYPE_CHECKING:
    from moekit.checkpoint import Hints

checkpoint = typer.Typer(no_args_is_help=True, help="Inspect, reshard, convert and verify checkpoints, on one CPU.")


def _size(help: str, default: str = "as the source") -> Any:
    return in_panel("New layout", help, show_default=default, metavar="N")


def _hint(help: str, flag: str, metavar: str) -> Any:
    return in_panel(
        "What the source does not say", f"{help} May be repeated.", flag, metavar=metavar, show_default=False
    )


Source = Annotated[
    str,
    typer.Argument(metavar="SRC", help="A checkpoint's root, one iteration's folder, or a model's name on the hub."),
]
Target = Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder.")]
Tp = Annotated[int | None, _size("Tensor-parallel ranks.")]
Pp = Annotated[int | None, _size("Even pipeline stages.")]
Ep = Annotated[int | None, _size("Expert-parallel ranks.")]
Etp = Annotated[int | None, _size("Expert tensor-parallel ranks.", "follows --tp if it equalled TP")]
Virtual = Annotated[int | None, _size("Virtual stages on each pipeline rank.", "1 if the stages change")]
Stages = Annotated[str | None, in_panel("New layout", "Each stage's layers, such as 3,2,2.", show_default=False)]
Drop = Annotated[bool, in_panel("Output", "Leave out the optimizer's and the scheduler's state.", "--drop-optimizer")]
ShardSize = Annotated[str, in_panel("Output", "Of an hf or torch_dist file.")]
OnlyRanks = Annotated[
    str | None,
    in_panel("Output", "Write only these ranks, such as 0,2-3, of those that --dry-run lists.", show_default="all"),
]
DryRun = Annotated[bool, in_panel("Output", "Print the plan, and write nothing.", "--dry-run")]
Args = Annotated[list[str] | None, _hint("A saved argument, by Megatron's name.", "--arg", "NAME=VALUE")]
Splits = Annotated[list[str] | None, _hint("An unknown tensor's TP axis: 0, 1, 0:2 or none.", "--split", "NAME=AXIS")]
Classes = Annotated[list[str] | None, _hint("A pickled class to carry along, unrun.", "--allow-class", "MODULE.NAME")]
IgnoreCopies = Annotated[
    bool, in_panel("What the source does not say", "Where ranks' copies differ, take the first.", "--ignore-copies")
]


@checkpoint.command()
def inspect(source: Source, arg: Args = None, split: Splits = None, allow_class: Classes = None) -> None:
    """Print the layout, sizes, dtypes, experts and optimizer state."""
    console().print(printable(api.inspect(source, _hints(arg, split, allow_class, False))))


@checkpoint.command()
def reshard(
    source: Source,
    target: Target,
    tp: Tp = None,
    pp: Pp = None,
    stage_layers: Stages = None,
    virtual_stages: Virtual = None,
    ep: Ep = None,
    etp: Etp = None,
    max_shard_size: ShardSize = "2GB",
    drop_optimizer: Drop = False,
    only_ranks: OnlyRanks = None,
    dry_run: DryRun = False,
    arg: Args = None,
    split: Splits = None,
    allow_class: Classes = None,
    ignore_copies: IgnoreCopies = False,
) -> None:
    """Write a Megatron checkpoint for another parallel layout, with its optimizer state."""
    _write(**locals(), to=None)


@checkpoint.command()
def convert(
    source: Source,
    target: Target,
    to: Annotated[Literal["hf", "torch_dist", "torch"], in_panel("Output", "The new format.", show_default=False)],
    tp: Tp = None,
    pp: Pp = None,
    stage_layers: Stages = None,
    virtual_stages: Virtual = None,
    ep: Ep = None,
    etp: Etp = None,
    stack_experts: Annotated[
        bool, in_panel("Output", "hf only: one tensor for all experts.", "--stack-experts")
    ] = False,
    original: Annotated[
        str | None,
        in_panel(
            "Output",
            "hf only: the model that the job started from, for its tokenizer and generation config.",
            metavar="FOLDER",
            show_default="where the job found it",
        ),
    ] = None,
    max_shard_size: ShardSize = "2GB",
    drop_optimizer: Drop = False,
    only_ranks: OnlyRanks = None,
    dry_run: DryRun = False,
    arg: Args = None,
    split: Splits = None,
    allow_class: Classes = None,
    ignore_copies: IgnoreCopies = False,
) -> None:
    """Write a checkpoint in another format: Hugging Face's, or either of Megatron's."""
    _write(**locals())


@checkpoint.command()
def verify(
    a: Annotated[str, typer.Argument(metavar="A")],
    b: Annotated[str, typer.Argument(metavar="B")],
    weights_only: Annotated[
        bool, typer.Option("--weights-only", help="Leave out optimizer state and settings.")
    ] = False,
    limit: Annotated[int, typer.Option(help="Stop after this many differences.")] = 10,
    arg: Args = None,
    split: Splits = None,
    allow_class: Classes = None,
    ignore_copies: IgnoreCopies = False,
) -> None:
    """Compare two checkpoints bit for bit, in any layouts or formats. Exits with 1 if they differ."""
    hints = _hints(arg, split, allow_class, ignore_copies)
    comparison = api.verify(a, b, weights_only=weights_only, limit=limit, hints=hints)
    print_notes(comparison.notes)
    for line in comparison.differences or [f"All {comparison.tensors:,} tensors are the same."]:
        console().print(one_line(line))
    raise typer.Exit(0 if comparison else 1)


def _write(
    target: Path,
    stage_layers: str | None,
    only_ranks: str | None,
    arg: list[str] | None,
    split: list[str] | None,
    allow_class: list[str] | None,
    ignore_copies: bool,
    max_shard_size: str,
    **options: Any,
) -> None:
    if stage_layers is not None and not re.fullmatch(r"\s*\d{1,5}\s*(,\s*\d{1,5}\s*)*", stage_layers, re.ASCII):
        raise RunError(f"--stage-layers {stage_layers!r} should be each stage's number of layers, such as 3,2,2.")
    with unwinding_on_signals():
        plan = api.convert(
            target=target,
            stage_layers=None if stage_layers is None else list(map(int, stage_layers.split(","))),
            only_ranks=None if only_ranks is None else parse_indices("--only-ranks", only_ranks),
            max_shard_bytes=parse_size(max_shard_size),
            hints=_hints(arg, split, allow_class, ignore_copies),
            **options,
        )
    print_notes(plan.notes)
    if options["dry_run"]:
        message = f"{plan}\nNothing was written. In all it would be {decimal(plan.nbytes)}."
    elif plan.ranks_left:
        message = f"{target} is not whole yet. Still to write: --only-ranks {','.join(map(str, plan.ranks_left))}"
    else:
        layout = "" if plan.target.format == "hf" else f", {plan.target.layout}"
        message = f"Wrote {target}: {decimal(plan.nbytes)} as {plan.target.format}{layout}."
    console().print(printable(message))


def _hints(args: list[str] | None, splits: list[str] | None, classes: list[str] | None, ignore_copies: bool) -> "Hints":
    values = {name: _value(text) for name, text in _pairs("--arg", args).items()}
    return api.Hints(values, _pairs("--split", splits), classes or (), ignore_copies)


def _pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    pairs = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals or not name.strip():
            raise RunError(f"{flag} {text!r} should be a name, an equals sign and a value.")
        pairs[name.strip().lstrip("-").replace("-", "_") if flag == "--arg" else name.strip()] = value.strip()
    return pairs


def _value(text: str) -> Any:
    try:
        return json.loads({"true": "true", "false": "false", "none": "null"}.get(text.lower(), text))
    except ValueError:
        return text
