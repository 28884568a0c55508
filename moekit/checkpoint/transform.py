"""A checkpoint as it will be in another layout and format. Nothing here reads a tensor or writes a file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from moekit.checkpoint.model import names
from moekit.checkpoint.model.splits import Split, check_divides, check_whole, repadded_size
from moekit.checkpoint.model.tiled import Tiled
from moekit.checkpoint.model.view import MAX_RANKS, SCHEDULER_KEYS, Checkpoint, Format, Layout, Rank
from moekit.checkpoint.settings import arguments
from moekit.checkpoint.settings.run_config import changed_run_config
from moekit.io.messages import RunError

Changes = dict[str, Any]  # to the saved arguments


def choose_layout(
    source: Checkpoint,
    tp: int | None,
    pp: int | None,
    ep: int | None,
    etp: int | None,
    stage_layers: Sequence[int] | None,
    virtual_stages: int | None,
) -> Layout:
    """A size that is not given stays. But expert TP that equalled TP follows it, and new stages are not virtual."""
    sizes = {"--tp": tp, "--pp": pp, "--ep": ep, "--etp": etp, "--virtual-stages": virtual_stages}
    for flag, size in sizes.items():
        if size is not None and (type(size) is not int or not 0 < size <= MAX_RANKS):
            raise RunError(f"{flag} {size} should be a whole number from 1 to {MAX_RANKS:,}.")
    old = source.layout
    layers = sum(source.layout.stage_layers)
    stages = old.stage_layers
    virtual = old.virtual_stages
    if stage_layers is not None:
        stages = tuple(stage_layers)
        virtual = virtual_stages or 1
        flag = f"--stage-layers {','.join(map(str, stages))}"
        if any(type(count) is not int or count < 0 for count in stages):
            raise RunError(f"{flag} should be whole numbers from 0.")
        if sum(stages) != layers:
            raise RunError(f"{flag} places {sum(stages)} layers, but the model has {layers}.")
        if len(stages) % virtual or pp not in (None, len(stages) // virtual):
            raise RunError(f"{flag} needs a number for each of --pp times --virtual-stages.")
    elif pp is not None or virtual_stages is not None:
        virtual = virtual_stages or 1
        count = (pp or old.pp) * virtual
        if layers % count:
            raise RunError(
                f"{layers} layers do not divide into {count} even stages. Give --stage-layers, such as 3,2,2."
            )
        stages = (layers // count,) * count
    if virtual > 1 and len(stages) == virtual:
        raise RunError("--virtual-stages needs more than one pipeline stage.")
    tp = tp or old.tp
    has_experts = source.num_experts or any(map(names.of_experts, source.weights))
    if not has_experts and ((ep or 1) > 1 or etp not in (None, tp)):
        raise RunError("--ep and --etp are for experts, and the model has none.")
    if source.num_experts and source.args.get("add_bias_linear") and old.etp == 1:
        if etp not in (None, 1):
            raise RunError(f"--etp {etp} is not possible: Megatron takes experts with biases only at expert TP 1.")
        etp = 1
    return Layout(stages, tp, ep or old.ep, etp or (tp if old.etp == old.tp else old.etp), virtual)


def transform(
    source: Checkpoint, layout: Layout, to: Format, drop_optimizer: bool, vocabulary_rows: int | None = None
) -> Checkpoint:
    """The result's notes say what changed beyond the layout. By default the vocabulary is padded as Megatron does."""
    _check_fits(source, layout, to)
    if source.optimizer_problem and not drop_optimizer:
        raise refusal_of_optimizer(source.optimizer_problem)
    if source.optimizer and to == "hf" and not drop_optimizer:
        raise refusal_of_optimizer("A Hugging Face folder has no place for it.")
    target = replace(source, layout=layout, format=to, optimizer_problem=None)
    if source.format == "hf":  # Megatron checks a checkpoint's arguments against its own
        target = replace(target, common={"args": source.args, "checkpoint_version": 3.0})
    if drop_optimizer and (source.optimizer or source.optimizer_problem):
        common = {key: value for key, value in target.common.items() if key not in SCHEDULER_KEYS}
        note = "The optimizer's and the scheduler's state is dropped."
        target = _changed(replace(target, optimizer=None, common=common), {"no_save_optim": True}, note)
    if to == "hf":
        return _changed(target, {}, "RNG state is dropped." if source.rng else None)
    changes = arguments.layout_args(source, layout, source.is_nested and to == "torch") | {"ckpt_format": to}
    changes |= {"use_dist_ckpt": to == "torch_dist"} if "use_dist_ckpt" in source.args else {}
    if to == "torch_dist" and target.optimizer and target.optimizer.kind == "distributed":
        changes["dist_ckpt_optim_fully_reshardable"] = True
    target = _repad_vocabulary(source, _changed(target, changes), vocabulary_rows)
    for step in (_keep_routing, _move_rng, _reset_rank_state):
        target = step(source, target)
    if (layout.tp, layout.etp) != (source.layout.tp, source.layout.etp):
        _check_cuts(target)
    return target


def refusal_of_optimizer(reason: str) -> RunError:
    return RunError(f"The optimizer's state cannot be carried over. {reason} To go on without, pass --drop-optimizer.")


def _changed(checkpoint: Checkpoint, changes: Changes, note: str | None = None) -> Checkpoint:
    run_config = changed_run_config(checkpoint.run_config, changes) if changes else checkpoint.run_config
    notes = (*checkpoint.notes, note) if note else checkpoint.notes
    return replace(checkpoint, args=checkpoint.args | changes, run_config=run_config, notes=notes)


def _check_fits(source: Checkpoint, layout: Layout, to: Format) -> None:
    old = source.layout
    args = source.args
    if source.num_experts % layout.ep:
        raise RunError(f"--ep {layout.ep} does not divide the model's {source.num_experts} experts.")
    heads = args.get("num_attention_heads")
    groups = args.get("num_query_groups") if args.get("group_query_attention") else None
    if layout.tp != old.tp and heads and heads % layout.tp:
        raise RunError(f"--tp {layout.tp} does not divide the model's {heads} attention heads.")
    if layout.tp != old.tp and groups and groups % layout.tp and (layout.tp % groups or source.is_nested):
        raise RunError(f"--tp {layout.tp} does not divide the model's {groups} query groups.")
    mtp_is_early = "m" in str(args.get(arguments.LAYOUT)).rpartition("|")[0]
    if to == "torch" and mtp_is_early and layout.stage_layers == old.stage_layers:
        raise RunError(
            f"{arguments.LAYOUT} has MTP before the last stage, but files by rank are written with it there."
        )
    if layout.pp > 1 and source.is_tied and source.has_mtp:
        raise RunError("On several stages, Megatron gives a tied model with MTP a head that it never uses. Use --pp 1.")
    if {source.format, to} == {"torch", "torch_dist"} and names.has_latent_attention(source.weights):
        for name in ("mla_down_proj_fusion", "experimental_attention_variant"):
            if args.get(name):
                raise RunError(f"With {name}, the two formats hold latent attention differently. Keep the format.")
    if to != "torch" and source.is_nested and (source.common.get("checkpoint_version") or 0) < 2:
        raise RunError(
            "Before checkpoint_version 2, QKV rows had another order. Such a checkpoint stays in its format."
        )
    for name in source.weights:
        split = source.traits[name].split
        if to != "torch":
            check_whole(name, split)
        if names.of_experts(name) and names.expert_of(name) is None and (layout.ep, layout.etp) != (old.ep, old.etp):
            if name.endswith((".experts.weight1", ".experts.weight2")) or max(layout.etp, old.etp) > 1:
                raise RunError(
                    f"{name} holds all of a rank's experts, in an order that no axis gives. Keep EP and ETP."
                )
            if split == Split(None):
                raise RunError(f"{name} belongs to the experts, so --split cannot make it a copy.")


def _check_cuts(target: Checkpoint) -> None:
    """`torch_dist` holds whole tensors, so there only Megatron would find that it cannot cut one."""
    for name, weight in target.weights.items():
        split = target.traits[name].split
        if isinstance(split, Split) and split.axis is not None:
            check_divides(name, weight, split.axis, split.parts * target.layout.shard(name, Rank())[1])


def _repad_vocabulary(source: Checkpoint, target: Checkpoint, rows: int | None) -> Checkpoint:
    if (embedding := source.weights.get(names.EMBEDDING)) is None:
        return target
    old = embedding.shape[0]
    tp = target.layout.tp
    tokens = source.args.get("vocab_size")
    if rows is not None and (rows % tp or rows < (tokens or old)):
        raise RunError(f"--arg padded_vocab_size={rows} should be a multiple of TP {tp}, and at least {tokens or old}.")
    new = rows or repadded_size(old, source.args, source.layout.tp, tp)
    if rows is not None and "should_pad_vocab" in source.args:
        target = _changed(target, {"should_pad_vocab": False, "padded_vocab_size": rows})
    if old == new:
        return target

    def repadded(tensors: dict[str, Tiled]) -> dict[str, Tiled]:
        return {name: each.narrow(0, 0, new) if name in names.VOCABULARY else each for name, each in tensors.items()}

    optimizer = target.optimizer and replace(
        target.optimizer, tensors={state: repadded(each) for state, each in target.optimizer.tensors.items()}
    )
    note = (
        f"At TP {tp} the vocabulary is padded to {new} rows, not {old}, so rows of padding are "
        f"{'added, as zeros' if new > old else 'dropped'}. Megatron's loss counts those rows, and will shift a little."
    )
    if rows is None and old % tp == 0:
        note += f" To keep the rows and the loss, pass --arg padded_vocab_size={old}."
    if new < old and tokens:
        note += f" That trusts vocab_size={tokens}. If your tokenizer has more tokens, pass --arg vocab_size=N."
    target = replace(target, weights=repadded(target.weights), optimizer=optimizer)
    return _changed(target, {"padded_vocab_size": new}, note)


def _keep_routing(source: Checkpoint, target: Checkpoint) -> Checkpoint:
    """A device limit's groups are the EP ranks, so it would mean another thing at another EP."""
    limit = source.args.get(arguments.LIMIT)
    groups = source.layout.ep
    if not limit or groups == target.layout.ep:
        return target
    changes = {arguments.LIMIT: None, "moe_router_num_groups": groups, "moe_router_group_topk": limit}
    note = (
        f"To route as before, {arguments.LIMIT}={limit} becomes moe_router_num_groups={groups} with "
        f'moe_router_group_topk={limit}. If the job scored a device by its best expert, give it group_score="max".'
    )
    if limit >= groups:
        changes = dict.fromkeys(changes)
        note = f"{arguments.LIMIT}={limit} limited nothing at EP {groups}. To route as before, run without it."
    return _changed(target, changes, note)


def _move_rng(source: Checkpoint, target: Checkpoint) -> Checkpoint:
    """Each rank has a stream of its own, and two that shared one would drop the same activations."""
    if not source.rng:
        return target
    old = source.layout
    ranks = target.layout.ranks()
    first_of_stage = {each[:2]: each for each in reversed(source.rng)}

    def donors(rank: Rank) -> Iterator[Rank]:
        yield Rank(rank.tp % old.tp, rank.pp % old.pp, rank.ep % old.ep)
        if (place := (rank.tp % old.tp, rank.pp % old.pp)) in first_of_stage:
            yield first_of_stage[place]

    chosen = {rank: next(filter(source.rng.__contains__, donors(rank)), None) for rank in ranks}
    dropouts = [source.args.get(name) for name in ("hidden_dropout", "attention_dropout")]
    draws_nothing = dropouts == [0, 0] and not source.args.get("moe_input_jitter_eps")
    is_distinct = len(set(chosen.values())) == len(ranks)
    if target.format != "torch" or None in chosen.values() or not (draws_nothing or is_distinct):
        note = "RNG state belongs to the old ranks and is dropped, so dropout starts again from the seed."
        return _changed(replace(target, rng={}), {"no_save_rng": True}, note)
    is_same = all(rank == donor for rank, donor in chosen.items()) and old == target.layout
    note = "Each rank has an old rank's RNG state, so Megatron loads it. Dropout, if any, will draw other masks."
    rng = {rank: source.rng[donor] for rank, donor in chosen.items() if donor is not None}
    return _changed(replace(target, rng=rng), {}, "RNG state is kept." if is_same else note)


def _reset_rank_state(source: Checkpoint, target: Checkpoint) -> Checkpoint:
    """What else describes the old ranks, and is rebuilt by training."""
    old = source.layout
    new = target.layout
    stale = ["rerun_state_machine"] if (old, source.format) != (new, target.format) or target.format != "torch" else []
    stale += ["content_metadata"] if target.format == "torch" else []
    target = replace(target, common={key: value for key, value in target.common.items() if key not in stale})
    is_recut = target.format == "torch" and (old.tp, old.ep, old.etp) != (new.tp, new.ep, new.etp)
    if source.args.get("fp8") and (is_recut or (source.format == "torch") != (target.format == "torch")):
        target = replace(target, extra_states={name: {Rank(): None} for name in target.extra_states})
        return _changed(target, {}, "FP8's history of scales is dropped, and will rebuild.")
    return target
