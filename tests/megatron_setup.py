"""Megatron's layers and models for tests that run on ranks. Ranks are forked with this module imported."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import RowParallelLinear, model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch.distributed.distributed_c10d import _world

from moekit.megatron import swap_moe
from moekit.megatron.compat import pop_logged_losses
from tests.ranks import device

VOCAB, SEQUENCE = 32, 8
_layout = None


def start(ep=1, pp=1, seed=0):
    """Put Megatron's global state in order for a test."""
    global _layout
    if _layout != (ep, pp):
        parallel_state.destroy_model_parallel()
        for group in list(_world.pg_map)[1:]:  # all but the world: Megatron leaves them open, with their threads
            dist.destroy_process_group(group)
        parallel_state.initialize_model_parallel(expert_model_parallel_size=ep, pipeline_model_parallel_size=pp)
        _layout = (ep, pp)
    torch.manual_seed(seed)
    model_parallel_cuda_manual_seed(seed)
    MoEAuxLossAutoScaler.main_loss_backward_scale = None
    pop_logged_losses()


def make_config(ep=1, **fields):
    defaults = {
        "num_layers": 2,
        "hidden_size": 16,
        "num_attention_heads": 2,
        "num_moe_experts": 8,
        "moe_ffn_hidden_size": 12,
        "use_cpu_initialization": True,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.3,
        "moe_grouped_gemm": False,
        "moe_token_dispatcher_type": "alltoall",
        "transformer_impl": "local",
    }
    return TransformerConfig(expert_model_parallel_size=ep, **defaults | fields)


def stock_spec(config):
    return gpt_layer_specs.get_gpt_layer_local_spec(config.num_moe_experts, moe_grouped_gemm=False)


def build_layer(spec, config):
    """The MoE layer of a transformer layer's spec."""
    layer = spec.submodules.mlp(config=config).to(device())
    layer.set_layer_number(1)
    return _with_own_outputs(layer)


def _with_own_outputs(model):
    """At EP=1 stock adds an expert's bias in place to a view, which autograd refuses. A copy has the same values."""
    for module in model.modules():
        if isinstance(module, RowParallelLinear) and module.is_expert:
            module.register_forward_hook(lambda module, inputs, output: (output[0].clone(), output[1]))
    return model


def build_gpt(config, ours):
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    gpt = GPTModel(
        config,
        swap_moe(spec) if ours else spec,
        VOCAB,
        SEQUENCE,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )
    return _with_own_outputs(gpt.to(device()))


class Training:
    """A GPT under Megatron's DDP, optimizer and schedule."""

    def __init__(self, gpt, distributed_optimizer=False, overlap=False, optimizer="adam"):
        self.gpt, config = gpt, gpt.config
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=distributed_optimizer,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap,
            bucket_size=100 if overlap else None,
        )
        self.model = DistributedDataParallel(config, ddp, Float16Module(config, gpt) if config.bf16 else gpt)
        options = OptimizerConfig(
            optimizer=optimizer,
            lr=0.01,
            adam_eps=1e-3,  # or Adam turns the rounding noise in a zero gradient into a full step
            weight_decay=0.1,
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=distributed_optimizer,
        )
        self.optimizer = get_megatron_optimizer(options, [self.model])
        config.finalize_model_grads_func = finalize_model_grads
        config.no_sync_func = self.model.no_sync

    def backward(self, step, micro_batches=2):
        """The same micro-batches for any layout with this many in all. Returns this rank's mean loss."""
        dp_size, dp_rank = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
        shape = (dp_size, micro_batches, 2, SEQUENCE + 1)
        batches = torch.randint(VOCAB, shape, generator=torch.Generator().manual_seed(step))[dp_rank].to(device())

        def forward_step(data, model):
            batch = next(data)
            positions = torch.arange(SEQUENCE, device=device()).expand(2, -1)
            return model(batch[:, :-1], positions, None, labels=batch[:, 1:]), loss_function

        def loss_function(losses):
            return losses.sum(), torch.tensor(losses.numel(), device=device()), {"loss": losses.mean().item()}

        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        results = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(batches),
            model=[self.model],
            num_microbatches=micro_batches,
            seq_length=SEQUENCE,
            micro_batch_size=2,
        )
        return sum(result["loss"] for result in results) / micro_batches

    def step(self, step):
        loss = self.backward(step)
        _, grad_norm, _ = self.optimizer.step()
        logged = {name: sums for name, sums in sorted(pop_logged_losses().items()) if sums.any()}
        return {"loss": loss, "grad_norm": float(grad_norm), **logged}
