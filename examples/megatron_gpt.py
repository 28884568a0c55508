"""A Megatron training loop of your own, with moekit put in by `swap_moe`.

    torchrun --standalone --nproc-per-node 2 examples/megatron_gpt.py

The experts are spread over all ranks. The model learns to count.
"""

import os
from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

from moekit.megatron import cpu_host, swap_moe, torch_fallbacks

VOCAB = 64
LENGTH = 16
BATCH = 4


def forward_step(_, model):
    tokens = ((torch.randint(VOCAB, (BATCH, 1)) + torch.arange(LENGTH + 1)) % VOCAB).cuda()
    positions = torch.arange(LENGTH).expand(BATCH, -1).cuda()
    token_losses = model(tokens[:, :-1], positions, None, labels=tokens[:, 1:])
    return token_losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})


def train():
    ep = dist.get_world_size()
    parallel_state.initialize_model_parallel(expert_model_parallel_size=ep)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        num_moe_experts=4 * ep,
        expert_model_parallel_size=ep,
        moe_aux_loss_coeff=0.01,
        add_bias_linear=False,
        transformer_impl="local",
        finalize_model_grads_func=finalize_model_grads,
    )

    spec = get_gpt_layer_local_spec(num_experts=config.num_moe_experts)
    spec = swap_moe(spec)  # the one line that moekit needs

    gpt = GPTModel(config, spec, VOCAB, LENGTH).cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=3e-3), [model])
    run = partial(get_forward_backward_func(), forward_step_func=forward_step, data_iterator=None, model=[model])
    torch.manual_seed(dist.get_rank())  # each rank draws its own batches
    for step in range(41):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        (result,) = run(num_microbatches=1, seq_length=LENGTH, micro_batch_size=BATCH)
        optimizer.step()
        if step % 10 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {result['loss']:.3f}")


if __name__ == "__main__":
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    with torch_fallbacks() if on_gpus else cpu_host():
        train()
    dist.destroy_process_group()
