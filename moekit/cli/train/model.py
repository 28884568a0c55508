"""The GPT that `moekit train` trains."""

import copy

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from moekit.cli.train.job import Job
from moekit.megatron.experts import GroupedMLP, SequentialMLP
from moekit.megatron.specs import replace_moe
from moekit.megatron.submodules import MoESubmodules


def build_model(job: Job, config: TransformerConfig) -> GPTModel:
    """Megatron's GPT with moekit's layer or with stock's. A seed gives both the same weights."""
    settings = job.settings
    plain = copy.copy(config)
    plain.moe_grouped_gemm = False  # stock's grouped experts need packages that its SequentialMLP does not
    stock_spec = get_gpt_decoder_block_spec(
        plain, use_transformer_engine=False, normalization=config.normalization, qk_l2_norm=config.qk_l2_norm
    )
    if config.normalization == "RMSNorm":
        stock_spec.layer_norm = WrappedTorchNorm  # where Apex is installed, Megatron may choose its LayerNorm
    experts = GroupedMLP if config.moe_grouped_gemm else SequentialMLP
    options = MoESubmodules(backend=settings.backend, **vars(job.dispatch))
    spec = replace_moe(stock_spec, options, lambda _: experts)

    stage = parallel_state.get_pipeline_model_parallel_rank()
    tp = job.layout.tp

    def build(block_spec: object) -> GPTModel:
        seed_all(settings.seed + 100 * stage)  # or every stage would start with the same layers
        return GPTModel(
            config,
            block_spec,
            vocab_size=-(-job.corpus.vocab_size // tp) * tp,
            max_sequence_length=settings.seq_length,
            position_embedding_type="rope",
            pre_process=stage == 0,
            post_process=stage == job.layout.pp - 1,
        )

    model = build(spec)
    if settings.layer == "stock":
        weights = model.state_dict()
        model = build(stock_spec)
        model.load_state_dict(weights)
    return model.cuda()


def seed_all(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    model_parallel_cuda_manual_seed(seed)
