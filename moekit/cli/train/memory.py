"""Whether a run can fit in memory. Every term is a lower bound, so a run that fits is never refused."""

from typing import TYPE_CHECKING

import torch

from moekit.cli.train.job import Job
from moekit.io.memory import check_room, host_room

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig

_RANK_BYTES = 2**26  # that a forked rank does not share with its launcher
# Python's objects, which outweigh the numbers in a model of many tiny parts.
_LAYER_BYTES = 2**15
_EXPERT_BYTES = 2**11
_ADVICE = "Lower --layers, --experts, --hidden-size, --expert-size, --seq-length, --batch-size or the number of ranks."


def check_fits(job: Job, local_ranks: int) -> None:
    """`local_ranks` of the job's ranks run on this machine."""
    config = job.transformer_config()
    on_host = _host_bytes(job, config)
    on_device = tensor_bytes(job, config)
    if job.device == "cuda":
        gpus = range(torch.cuda.device_count())
        room = max(torch.cuda.get_device_properties(index).total_memory for index in gpus)
        check_room("Each rank", on_device, "GPU", room, _ADVICE)
    else:
        on_host += on_device
    check_room("This run", local_ranks * on_host, "host", host_room(), _ADVICE)


def tensor_bytes(job: Job, config: "TransformerConfig") -> int:
    """Of the mean rank."""
    layout = job.layout
    dense, experts = count_parameters(config, job.corpus.vocab_size)
    held = (dense // layout.tp + experts // (layout.ep * layout.expert_tp)) // layout.pp
    weights_and_gradients = held * (config.params_dtype.itemsize + 4)
    moments = 8 * (dense + experts) // layout.ranks
    activations = _activation_bytes(job, config)
    if job.settings.steps == 1:  # Adam makes its moments only after the first backward
        return weights_and_gradients + max(moments, activations)
    return weights_and_gradients + moments + activations


def count_parameters(config: "TransformerConfig", vocab_size: int) -> tuple[int, int]:
    """In the whole model's matrices: those outside the routed experts, and those in them."""
    hidden = config.hidden_size
    moe_layers = _moe_layers(config)
    per_width = hidden * (3 if config.gated_linear_unit else 2)
    attention = 2 * hidden * config.kv_channels * (config.num_attention_heads + config.num_query_groups)
    router = hidden * config.num_moe_experts
    shared = per_width * (config.moe_shared_expert_intermediate_size or 0)
    dense = (
        2 * vocab_size * hidden
        + config.num_layers * attention
        + moe_layers * (router + shared)
        + (config.num_layers - moe_layers) * per_width * config.ffn_hidden_size
    )
    return dense, moe_layers * config.num_moe_experts * per_width * config.moe_ffn_hidden_size


def _activation_bytes(job: Job, config: "TransformerConfig") -> int:
    """What one micro-batch keeps for its backward."""
    layout = job.layout
    length = job.settings.seq_length
    tokens = job.micro_batch_size * length // layout.tp
    item = config.params_dtype.itemsize
    attention = config.num_attention_heads * (length + config.kv_channels) + config.hidden_size
    routes = 0 if config.moe_expert_capacity_factor is not None else config.moe_router_topk
    moe = config.num_moe_experts + routes * config.moe_ffn_hidden_size
    if config.recompute_granularity:
        layers = max(attention, moe)
    else:
        layers = config.num_layers * attention + _moe_layers(config) * moe
    return tokens * (item * layers + 4 * job.corpus.vocab_size) // layout.pp


def _host_bytes(job: Job, config: "TransformerConfig") -> int:
    """Of the mean rank, wherever its tensors are."""
    layout = job.layout
    experts = _moe_layers(config) * config.num_moe_experts // layout.ep
    objects = (config.num_layers * _LAYER_BYTES + experts * _EXPERT_BYTES) // layout.pp
    batch = 8 * job.settings.batch_size * job.corpus.window  # each rank draws all of it
    return _RANK_BYTES + objects + batch


def _moe_layers(config: "TransformerConfig") -> int:
    pattern = config.moe_layer_freq
    return -(-config.num_layers // pattern) if isinstance(pattern, int) else sum(pattern)
