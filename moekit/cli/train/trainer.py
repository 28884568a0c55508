"""One rank's model, optimizer and steps, on Megatron's DDP, optimizer and schedule."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from torch import Tensor, nn

import moekit
from moekit.cli.train import checkpoints
from moekit.cli.train.job import Job
from moekit.cli.train.text import load_tokenizer
from moekit.config import balance_coefficients
from moekit.megatron.compat import pop_logged_losses
from moekit.megatron.experts import GroupedMLP, SequentialMLP
from moekit.megatron.specs import replace_moe
from moekit.megatron.submodules import MoESubmodules
from moekit.router.controls import routers_of
from moekit.router.recompute import is_recompute

_HELD_OUT_BATCHES = 4
_WEIGHT_DECAY = 0.1
_TEMPERATURE = 0.7


class Trainer:
    """Every method runs collectives, so all ranks must call it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.settings = job.settings
        is_known = job.corpus.from_text or self.settings.tokenizer  # indexed data may come without its tokenizer
        self.tokenizer = load_tokenizer(self.settings.tokenizer) if is_known else None
        config = job.transformer_config()
        self.gpt = gpt = build_model(job, config)
        self.meter = RoutingMeter(gpt, self.settings.layer == "stock")
        self.device = next(gpt.parameters()).device

        module = Float16Module(config, gpt) if config.bf16 or config.fp16 else gpt
        ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        self.model = DistributedDataParallel(config, ddp, module)
        adam = OptimizerConfig(
            lr=self.settings.lr,
            min_lr=self.settings.lr / 10,
            weight_decay=_WEIGHT_DECAY,
            adam_beta2=0.95,
            clip_grad=1.0,
            bf16=config.bf16,
            fp16=config.fp16,
            params_dtype=config.params_dtype,
            initial_loss_scale=2**12,
            use_distributed_optimizer=True,
        )
        self.optimizer = get_megatron_optimizer(adam, [self.model])
        self.scheduler = OptimizerParamScheduler(
            self.optimizer,
            init_lr=self.settings.lr / 10,
            max_lr=self.settings.lr,
            min_lr=self.settings.lr / 10,
            lr_warmup_steps=self.settings.steps // 10,
            lr_decay_steps=self.settings.steps,
            lr_decay_style="cosine",
            start_wd=_WEIGHT_DECAY,
            end_wd=_WEIGHT_DECAY,
            wd_incr_steps=self.settings.steps,
            wd_incr_style="constant",
        )
        config.finalize_model_grads_func = finalize_model_grads
        config.grad_scale_func = self.optimizer.scale_loss
        if job.steps_done:
            checkpoints.load(self.settings.out, job.steps_done, gpt, self.optimizer)
            self.scheduler.step(job.steps_done)

    def save(self, step: int) -> None:
        checkpoints.save(self.settings.out, step, self.gpt, self.optimizer, self.job.corpus.vocab_size, self.tokenizer)

    def step(self, step: int) -> dict[str, Any]:
        """Train on one batch, and return its line of the metrics file."""
        # Like its batch, a step's dropout depends on its number alone, so a checkpoint needs no random state.
        place = parallel_state.get_data_parallel_rank(), parallel_state.get_pipeline_model_parallel_rank()
        seed_all(int(np.random.SeedSequence([self.settings.seed, step, *place]).generate_state(1)[0]))
        if not self.model.training:
            self.model.train()
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.meter.reset()
        batch = self.job.corpus.training_batch(self.settings.batch_size, self.settings.seed, step)
        loss, num_microbatches = self._run(batch, forward_only=False)
        lr = self.optimizer.param_groups[0]["lr"]
        _, grad_norm, _ = self.optimizer.step()  # no norm if fp16 overflowed, and the step was skipped
        self.scheduler.step(1)
        grad_norm = None if grad_norm is None else float(grad_norm)
        return {"step": step, "loss": loss, "lr": lr, "grad_norm": grad_norm, **self.meter.read(num_microbatches)}

    @torch.no_grad()
    def held_out_loss(self) -> float:
        self.model.eval()
        batch = self.job.corpus.held_out_batch(_HELD_OUT_BATCHES * self.settings.batch_size)
        return self._run(batch, forward_only=True)[0]

    @torch.no_grad()
    def sample(self) -> tuple[list[int], list[int]]:
        """The first few held-out tokens, and the model's continuation of them."""
        self.model.eval()
        prompt = self.job.corpus.held_out_batch(1)[0, : min(16, self.settings.seq_length)].tolist()
        ids = list(prompt)
        generator = torch.Generator().manual_seed(self.settings.seed)
        for _ in range(self.settings.sample_tokens):
            logits = self._next_logits(ids[-self.settings.seq_length :])
            ids.append(int(torch.multinomial((logits / _TEMPERATURE).softmax(0), 1, generator=generator)))
        return prompt, ids[len(prompt) :]

    def _next_logits(self, ids: list[int]) -> Tensor:
        """The context is filled up at its end, since stages and sequence parallelism count on one length."""
        context = torch.tensor([ids + [0] * (self.settings.seq_length - len(ids))], device=self.device)

        def forward_step(_: object, model: nn.Module) -> tuple[Tensor, Callable]:
            return model(context, None, None, runtime_gather_output=True), lambda logits, non_loss_data: logits

        logits = torch.zeros(self.job.corpus.vocab_size, device=self.device)
        for each in self._schedule(forward_step, [context], forward_only=True, collect_non_loss_data=True):
            logits.copy_(each[0, len(ids) - 1, : len(logits)])
        dist.broadcast(logits, dist.get_world_size() - 1)  # a rank of the last stage
        return logits.cpu()

    def _run(self, batch: np.ndarray, forward_only: bool) -> tuple[float, int]:
        """Pass this rank's share of `batch` through Megatron's schedule. Returns the whole batch's mean loss."""
        layout = self.job.layout
        share = torch.from_numpy(batch).chunk(layout.dp)[parallel_state.get_data_parallel_rank()].to(self.device)
        micro_batches = share.split(self.job.micro_batch_size)
        losses = [result["loss"] for result in self._schedule(_forward_step, micro_batches, forward_only=forward_only)]
        loss = torch.stack(losses).mean() if losses else torch.zeros((), device=self.device)  # the last stage has them
        dist.all_reduce(loss)
        return float(loss) / (layout.dp * layout.tp), len(micro_batches)

    def _schedule(self, forward_step: Callable, micro_batches: Sequence[Tensor], **options: bool) -> list[Any]:
        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(micro_batches),
            model=[self.model],
            num_microbatches=len(micro_batches),
            seq_length=self.settings.seq_length,
            micro_batch_size=len(micro_batches[0]),
            **options,
        )


def _forward_step(micro_batches: Iterator[Tensor], model: nn.Module) -> tuple[Tensor, Callable]:
    windows = next(micro_batches)
    return model(windows[:, :-1], None, None, labels=windows[:, 1:]), _loss


def _loss(token_losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Megatron's convention: the sum, the number of tokens to divide it by, and what to report."""
    count = torch.full((), token_losses.numel(), dtype=torch.int, device=token_losses.device)
    return token_losses.float().sum(), count, {"loss": token_losses.detach().float().mean()}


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
    spec = replace_moe(stock_spec, options, experts)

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


class RoutingMeter:
    """Each step's expert load and router losses, from moekit's layers or from stock's."""

    def __init__(self, model: GPTModel, is_stock: bool) -> None:
        self.config = model.config
        self.is_stock = is_stock
        self.routers = {each.layer_number - 1: each.mlp.router for each in model.decoder.layers if each.is_moe_layer}
        self._stats_source = nn.ModuleList(self.routers.values())  # quicker to search than the whole model
        shape = (model.config.num_layers, model.config.num_moe_experts)
        self.counts = torch.zeros(shape, dtype=torch.int64, device=torch.cuda.current_device())
        for layer, router in self.routers.items():
            if not isinstance(router, moekit.Router):
                router.register_forward_hook(partial(self._count_stock_routes, layer))

    def _count_stock_routes(self, row: int, router: nn.Module, inputs: object, output: tuple[Tensor, ...]) -> None:
        if not is_recompute():
            self.counts[row] += output[1].sum(0)

    def _collect(self) -> list[moekit.LayerStats]:
        """Nothing from stock's routers, or on a stage with only dense layers."""
        return moekit.collect_stats(self._stats_source) if routers_of(self._stats_source) else []

    def reset(self) -> None:
        """Forget the passes so far, such as an evaluation's."""
        self._collect()
        pop_logged_losses()
        self.counts.zero_()

    def read(self, num_microbatches: int) -> dict[str, Any]:
        """Over all ranks since `reset`: the load by layer, and the losses' means over layers."""
        config = self.config
        stats = self._collect()
        for layer, each in zip(self.routers, stats, strict=False):
            self.counts[layer] = each.tokens_per_expert
        dist.all_reduce(self.counts)
        load = {str(layer): counts for layer, counts in enumerate(self.counts.tolist()) if any(counts)}

        # Megatron logs only the losses that have a coefficient, while moekit's layers always know both.
        if self.is_stock:
            logged = {name: float(values.sum()) / num_microbatches for name, values in pop_logged_losses().items()}
            sums = {}
            if "aux_loss" in balance_coefficients(config):
                sums["aux_loss"] = logged.get("load_balancing_loss", 0) * config.tensor_model_parallel_size
            if config.moe_z_loss_coeff:
                sums["z_loss"] = logged.get("z_loss", 0)
        else:
            sums = {name: sum(getattr(each, name) or 0 for each in stats) for name in ("aux_loss", "z_loss")}
        ranks_per_layer = dist.get_world_size() // config.pipeline_model_parallel_size
        means = torch.tensor(list(sums.values()), device=self.counts.device) / (max(len(load), 1) * ranks_per_layer)
        if sums:
            dist.all_reduce(means)
        return {**dict(zip(sums, means.tolist(), strict=True)), "tokens_per_expert": load}
