"""Megatron's layers and models for tests that run on ranks. Ranks are forked with this module imported."""

from collections import Counter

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
from megatron.core.transformer.moe.router_replay import RouterReplay
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

from moekit.megatron import Router, hook_detection, swap_moe
from moekit.megatron.compat import pop_logged_losses
from moekit.torch_internals import process_groups
from tests.ranks import device

VOCAB, SEQUENCE = 32, 8
_layout = None


def start(ep=1, pp=1, seed=0, tp=1, etp=None, cp=1, vp=None):
    """Put Megatron's global state in order for a test."""
    global _layout
    sizes = layout_fields(ep, pp, tp, etp, cp, vp)
    if _layout != sizes:
        parallel_state.destroy_model_parallel()
        for group in list(process_groups())[1:]:  # all but the world: Megatron leaves them open, with their threads
            dist.destroy_process_group(group)
        parallel_state.initialize_model_parallel(**sizes)
        _layout = sizes
    torch.manual_seed(seed)
    model_parallel_cuda_manual_seed(seed)
    MoEAuxLossAutoScaler.main_loss_backward_scale = None
    pop_logged_losses()
    MTPLossLoggingHelper.tracker.clear()  # which is sized for the first model that uses it
    hook_detection.said.clear()
    RouterReplay.clear_global_router_replay_instances()


def layout_fields(ep=1, pp=1, tp=1, etp=None, cp=1, vp=None):
    return {
        "expert_model_parallel_size": ep,
        "pipeline_model_parallel_size": pp,
        "tensor_model_parallel_size": tp,
        "expert_tensor_parallel_size": etp or tp,
        "context_parallel_size": cp,
        "virtual_pipeline_model_parallel_size": vp,
    }


def make_config(ep=1, **fields):
    """The other sizes are those of the last `start`."""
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
    sizes = (_layout or layout_fields()) | {"expert_model_parallel_size": ep}
    sizes |= {
        "sequence_parallel": sizes["tensor_model_parallel_size"] > 1,
        "pipeline_dtype": fields.get("params_dtype", torch.float32),
    }
    return TransformerConfig(**defaults | sizes | fields)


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
        adds_bias = isinstance(module, RowParallelLinear) and module.is_expert and module.bias is not None
        if adds_bias and not module.explicit_expert_comm:
            module.register_forward_hook(lambda module, inputs, output: (output[0].clone(), output[1]))
    return model


def count_calls(model):
    """From now on, how often the model's routers and its shared experts run. A recompute is a second run."""
    calls = Counter()
    for path, module in model.named_modules():
        if isinstance(module, Router):  # a hook on it would take it off its fast path
            module.compose(observer=lambda *_: calls.update(["router"]))
        elif (name := path.rpartition(".")[2]) in ("router", "shared_experts"):
            module.register_forward_pre_hook(lambda *_, name=name: calls.update([name]))
    return calls


def slow_paths():
    """What moekit has said since `start` of its parts that outside code has touched."""
    return sorted(hook_detection.said)


def build_gpt(config, ours, layer_class=None, **options):
    """A model, or with virtual stages a list of this rank's parts of one."""

    def part(vp_stage):
        stage = {"ignore_virtual": vp_stage is None, "vp_stage": vp_stage}
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False, vp_stage=vp_stage)
        for each in spec.layer_specs if layer_class else ():
            each.module = layer_class
        spec = swap_moe(spec, **options) if ours else spec
        gpt = GPTModel(
            config,
            spec,
            VOCAB,
            SEQUENCE,
            pre_process=parallel_state.is_pipeline_first_stage(**stage),
            post_process=parallel_state.is_pipeline_last_stage(**stage),
            mtp_block_spec=gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False)
            if config.mtp_num_layers
            else None,
            vp_stage=vp_stage,
        )
        return _with_own_outputs(gpt.to(device()))

    count = config.virtual_pipeline_model_parallel_size
    return torch.nn.ModuleList(map(part, range(count))) if count else part(None)


class Training:
    """A GPT under Megatron's DDP, optimizer and schedule."""

    def __init__(self, gpt, distributed_optimizer=False, overlap=False, optimizer="adam"):
        parts = list(gpt) if isinstance(gpt, torch.nn.ModuleList) else [gpt]
        self.gpt, config = gpt, parts[0].config
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=distributed_optimizer,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap,
            bucket_size=100 if overlap else None,
        )
        modules = [Float16Module(config, part) if config.bf16 or config.fp16 else part for part in parts]
        self.models = [DistributedDataParallel(config, ddp, module) for module in modules]
        options = OptimizerConfig(
            optimizer=optimizer,
            lr=0.01,
            adam_eps=1e-3,  # or Adam turns the rounding noise in a zero gradient into a full step
            weight_decay=0.1,
            bf16=config.bf16,
            fp16=config.fp16,
            initial_loss_scale=64,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=distributed_optimizer,
        )
        self.optimizer = get_megatron_optimizer(options, self.models)
        self.schedule = get_forward_backward_func()  # which a test may wrap, as Megatron's training loop does
        config.finalize_model_grads_func = finalize_model_grads
        config.grad_scale_func = self.optimizer.scale_loss
        config.no_sync_func = [model.no_sync for model in self.models] if len(parts) > 1 else self.models[0].no_sync

    def backward(self, step, micro_batches=2):
        """The same micro-batches for any layout with this many in all. Returns this rank's mean loss."""
        dp_size, dp_rank = parallel_state.get_data_parallel_world_size(), parallel_state.get_data_parallel_rank()
        shape = (dp_size, micro_batches, 2, SEQUENCE + 1)
        batches = torch.randint(VOCAB, shape, generator=torch.Generator().manual_seed(step))[dp_rank].to(device())

        def forward_step(data, model, return_schedule_plan=False):
            batch = next(data)["tokens"]
            positions = torch.arange(SEQUENCE, device=device()).expand(2, -1)
            inputs = {"labels": batch[:, 1:], "loss_mask": torch.ones_like(positions).float()}
            call = model.build_schedule_plan if return_schedule_plan else model
            return call(batch[:, :-1], positions, None, **inputs), loss_function

        def loss_function(losses):
            return losses.sum(), torch.full((), losses.numel(), device=device()), {"loss": losses.detach().mean()}

        for model in self.models:
            model.zero_grad_buffer()
        self.optimizer.zero_grad()
        results = self.schedule(
            forward_step_func=forward_step,
            data_iterator=[({"tokens": batch} for batch in batches) for _ in self.models],
            model=self.models,
            num_microbatches=micro_batches,
            seq_length=SEQUENCE,
            micro_batch_size=2,
            forward_only=False,
        )
        return sum(result["loss"].item() for result in results) / micro_batches

    def step(self, step):
        loss = self.backward(step)
        _, grad_norm, _ = self.optimizer.step()
        logged = {name: sums for name, sums in sorted(pop_logged_losses(in_place=True).items()) if sums.any()}
        return {"loss": loss, "grad_norm": float(grad_norm), **logged}
