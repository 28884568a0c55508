"""What `inspect` says of a checkpoint."""

from collections import Counter
from collections.abc import Iterable

from rich.filesize import decimal

from moekit.checkpoint.model.names import EMBEDDING, expert_of, layer_of, of_experts, some
from moekit.checkpoint.model.splits import Unknown
from moekit.checkpoint.model.tiled import Tiled
from moekit.checkpoint.model.view import Checkpoint


def summarize(checkpoint: Checkpoint) -> str:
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
        rows["Vocabulary"] = (
            f"{weights[EMBEDDING].shape[0]:,} rows{tokens}, {'tied' if checkpoint.is_tied else 'untied'}"
        )
    rows["Experts"] = "none"
    if experts := [name for name in weights if of_experts(name)]:
        layers = {layer_of(name) for name in experts} - {None}
        top_k = f", top-{checkpoint.args['moe_router_topk']}" if checkpoint.args.get("moe_router_topk") else ""
        rows["Experts"] = (
            f"{checkpoint.num_experts or 'some'} in each of {len(layers)} layers{top_k}: "
            f"{_sizes(weights[name] for name in experts)}"
        )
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
    return "\n".join(f"{label:<15}{value}" for label, value in rows.items())


def _sizes(tensors: Iterable[Tiled]) -> str:
    nbytes: Counter[str] = Counter()
    for tensor in tensors:
        nbytes[str(tensor.dtype).removeprefix("torch.")] += tensor.nbytes
    return ", ".join(f"{decimal(size)} in {dtype}" for dtype, size in nbytes.most_common())
