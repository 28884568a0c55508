"""A dense GPT's provider, and the ways in which the tests of `moefy_provider` look at its models."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.models.gpt import GPTModel, gpt_layer_specs

from tests.megatron_setup import SEQUENCE, VOCAB, make_config
from tests.ranks import device

GATED = {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}


def dense_config(**fields):
    dense = {"num_layers": 4, "ffn_hidden_size": 24, "num_moe_experts": None, "moe_ffn_hidden_size": None}
    return make_config(**dense | fields)


def dense_gpt(config, vp_stage=None, vocab=VOCAB, tied=False, use_te=False):
    """Like the provider of Megatron's own scripts, it builds an MoE model if the config has experts."""
    stage = {"ignore_virtual": vp_stage is None, "vp_stage": vp_stage}
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_te, vp_stage=vp_stage)
    gpt = GPTModel(
        config,
        spec,
        vocab,
        SEQUENCE,
        pre_process=parallel_state.is_pipeline_first_stage(**stage),
        post_process=parallel_state.is_pipeline_last_stage(**stage),
        share_embeddings_and_output_weights=tied,
        mtp_block_spec=gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False) if config.mtp_num_layers else None,
        vp_stage=vp_stage,
    )
    for parameter in gpt.parameters():  # zeros and ones would hide a bias or a norm that went astray
        if parameter.ndim == 1:
            parameter.data += torch.randn(parameter.shape).to(parameter) * 0.3
    return gpt.to(device())


def build(provider, config, **options):
    """This rank's virtual stages, or its one stage."""
    count = config.virtual_pipeline_model_parallel_size
    return torch.nn.ModuleList(provider(config, stage, **options) for stage in (range(count) if count else [None]))


def logits(gpt):
    tokens = torch.randint(VOCAB, (2, SEQUENCE), generator=torch.Generator().manual_seed(0)).to(device())
    return gpt(tokens, torch.arange(SEQUENCE, device=device()).expand(2, -1), None, runtime_gather_output=True)


def whole(stages, of=lambda parameter: parameter):
    """`of` each parameter of the whole model, from all ranks' shards, in a form that the layout does not change."""
    shards = []
    for stage in stages:
        for entry in stage.sharded_state_dict(metadata={"non_homogeneous_layers": True}).values():
            if isinstance(entry, ShardedTensorFactory):
                parts = entry.build_fn(entry.key, of(entry.data), 0, None)
                shards += [(part, part.data) for part in parts]
            elif isinstance(entry, ShardedTensor):
                shards.append((entry, of(entry.data)))
    own = [(each.key, each.global_shape, each.global_offset, data.shape, data.tolist()) for each, data in shards]
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    tensors = {}
    for key, shape, offset, local, values in sorted(each for rank in everyone for each in rank):
        local = (1,) * (len(shape) - len(local)) + tuple(local)
        tensor = tensors.setdefault(key, torch.full(shape, torch.nan))
        place = tensor[tuple(slice(start, start + size) for start, size in zip(offset, local, strict=True))]
        values = torch.tensor(values).view(local)
        assert place.isnan().all() or torch.allclose(place, values, atol=1e-6), f"the copies of {key} differ"
        place.copy_(values)
    return tensors
