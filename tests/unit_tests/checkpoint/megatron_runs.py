"""Runs that stock Megatron saves and resumes. These functions run on ranks, and take Megatron's arguments by name.

megatron-core 0.21 ships `megatron.training`, whose `save_checkpoint` and `load_checkpoint` then do the work. 0.16.1
does not, so there the same calls into Megatron-Core are made from here.
"""

import copy
import dataclasses
import functools
import importlib.util
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, num_microbatches_calculator, parallel_state
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from moekit.megatron import swap_moe
from moekit.megatron.patching import applied
from tests.megatron_setup import SEQUENCE, VOCAB, Training, _with_own_outputs, start
from tests.ranks import device
from tests.stand_ins import stand_ins
from tests.tensors import tensor
from tests.unit_tests.megatron.te_parts import latent_parts
from tests.unit_tests.megatron.test_specs import te_grouped_spec

HAS_TRAINING = importlib.util.find_spec("megatron.training") is not None
TP, PP, EP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
ETP, VIRTUAL = "expert_tensor_parallel_size", "virtual_pipeline_model_parallel_size"
LAYOUT = "pipeline_model_parallel_layout"
PATTERN = "hybrid_layer_pattern"

MODEL = {
    **{"num_layers": 4, "hidden_size": 16, "num_attention_heads": 4, "ffn_hidden_size": 24, "swiglu": True},
    **{"group_query_attention": True, "num_query_groups": 2, "add_bias_linear": False, "add_qkv_bias": True},
    **{"num_experts": 4, "moe_ffn_hidden_size": 12, "moe_router_load_balancing_type": "none"},
    **{"vocab_size": VOCAB, "make_vocab_size_divisible_by": 4, "max_position_embeddings": SEQUENCE},
    **{"hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.3},
}
_DEFAULTS = {
    **{TP: 1, PP: 1, EP: 1, "moe_token_dispatcher_type": "alltoall", "transformer_impl": "local", "bf16": False},
    **{"use_cpu_initialization": True, "untie_embeddings_and_output_weights": False, "rotary_base": 10000},
    **{"position_embedding_type": "learned_absolute", "use_rope_scaling": False, "rope_scaling_factor": 8.0},
    "rotary_percent": 1.0,
    **{"use_distributed_optimizer": False, "overlap_grad_reduce": False, "dist_ckpt_optim_fully_reshardable": False},
    "ckpt_format": "torch",
}
_FLAGS = f"""
--seq-length {SEQUENCE} --micro-batch-size 2 --global-batch-size 16 --train-iters 9 --lr 0.01 --mock-data
--tokenizer-type NullTokenizer --distributed-backend gloo --no-one-logger --no-gradient-accumulation-fusion
--no-persist-layer-norm --no-masked-softmax-fusion --no-rope-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion
--no-bias-gelu-fusion --save-interval 9 --eval-interval 9 --eval-iters 0 --no-ckpt-load-validate-sharding-integrity
"""


def _without_transformer_engine(function):
    """Latent attention, latent experts and the hybrid stack's spec each need stand-ins for its modules."""

    @functools.wraps(function)
    def run(folder, given, *more):
        has_stand_ins = given.get("multi_latent_attention") or given.get(PATTERN)
        with applied(stand_ins()) if has_stand_ins else nullcontext(), latent_parts():
            return function(folder, given, *more)

    return run


@_without_transformer_engine
def train_and_save(folder, given):
    """Saves after two steps, and returns the losses of the next two."""
    run = _Run(given | {"save": str(folder)}, seed=1)
    run.losses(range(2))
    run.save(2)
    return run.losses(range(2, 4))


@_without_transformer_engine
def resume(folder, given, save=None):
    """Returns the losses of two steps. With `save`, Megatron first writes out what it has loaded."""
    run = _Run(given | {"load": str(folder), "save": save and str(save)}, seed=2)
    assert run.load() == 2
    if save:
        run.save(2)
    return run.losses(range(2, 4))


@_without_transformer_engine
@torch.no_grad()
def logits(folder, given, tokens, ours, change=None):
    """Of a model on one stage, once it has loaded and gone through `change`."""
    run = _Run(given | {"load": str(folder), "perform_initialization": False}, seed=2, ours=ours, trains=False)
    run.load()
    gpt, tokens = run.models[0].eval(), tokens.to(device())
    if change:
        change(gpt)
    gpt.mtp_process = False  # its layers have loaded, but megatron-core 0.16.1 runs them only for a loss
    gpt.config.mtp_num_layers = None
    positions = torch.arange(tokens.shape[1], device=device()).expand_as(tokens)
    return gpt(tokens, positions, None, runtime_gather_output=True).float().cpu()


class _Run:
    def __init__(self, given, seed, ours=False, trains=True):
        given = _DEFAULTS | given | {"sequence_parallel": given.get(TP, 1) > 1}
        self.args, config = (_configure_training if HAS_TRAINING else _configure_core)(given)
        args, virtual = self.args, config.virtual_pipeline_model_parallel_size
        start(given[EP], given[PP], seed, given[TP], given.get(ETP), vp=virtual)
        build = _hybrid if given.get(PATTERN) else _gpt
        self.parts = [build(args, config, stage, ours) for stage in (range(virtual) if virtual else [None])]
        self.models, self.optimizer, self.scheduler = self.parts, None, None
        if trains:
            gpt = torch.nn.ModuleList(self.parts) if virtual else self.parts[0]
            self.training = Training(gpt, args.use_distributed_optimizer, args.overlap_grad_reduce)
            self.models, self.optimizer = self.training.models, self.training.optimizer
            for group in self.optimizer.param_groups:
                group["min_lr"] = 0.0
            decay = {"lr_warmup_steps": 1, "lr_decay_steps": 9, "lr_decay_style": "linear"}
            constant = {"start_wd": 0.1, "end_wd": 0.1, "wd_incr_steps": 9, "wd_incr_style": "constant"}
            self.scheduler = OptimizerParamScheduler(self.optimizer, 0.005, 0.01, 0.0, **decay, **constant)

    def losses(self, steps):
        """Of batches that do not depend on the layout."""
        replicas, losses = parallel_state.get_data_parallel_world_size(), []
        for step in steps:
            loss = tensor(self.training.backward(step, dist.get_world_size() // replicas))
            self.optimizer.step()
            self.scheduler.step(1)
            dist.all_reduce(loss)
            losses.append(loss.item() / replicas / parallel_state.get_tensor_model_parallel_world_size())
        return losses

    def save(self, iteration):
        if HAS_TRAINING:
            from megatron.training.checkpointing import save_checkpoint

            return save_checkpoint(iteration, self.models, self.optimizer, self.scheduler, 0)
        folder = Path(self.args.save, f"iter_{iteration:07d}")
        folder.mkdir(parents=True, exist_ok=True)
        dist.barrier()
        common = {"args": self.args, "iteration": iteration, "checkpoint_version": 3.0}
        common["opt_param_scheduler"] = self.scheduler.state_dict()
        if self.args.ckpt_format == "torch_dist":
            metadata = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
            if self.args.use_distributed_optimizer:
                kind = "fully" if self.args.dist_ckpt_optim_fully_reshardable else "dp"
                metadata["distrib_optim_sharding_type"] = f"{kind}_reshardable"
            dist_checkpointing.save(self._sharded(metadata) | common, str(folder), content_metadata=metadata)
        else:
            (own := _rank_folder(folder)).mkdir(exist_ok=True)
            if self.args.use_distributed_optimizer:
                self.optimizer.save_parameter_state(str(own / "distrib_optim.pt"))
            if 0 in (parallel_state.get_data_parallel_rank(), parallel_state.get_expert_data_parallel_rank()):
                models = {key: part.state_dict_for_save_checkpoint() for key, part in self._keyed().items()}
                torch.save(common | models | {"optimizer": self.optimizer.state_dict()}, own / "model_optim_rng.pt")
        Path(self.args.save, "latest_checkpointed_iteration.txt").write_text(str(iteration))
        return dist.barrier()

    def load(self):
        """Returns the iteration. A key that is missing or left over is an error."""
        for part in self.parts:  # load_checkpoint would try again with strict=False
            part.register_load_state_dict_post_hook(exit_on_any)
        if HAS_TRAINING:
            from megatron.training.checkpointing import load_checkpoint

            trains = self.optimizer is not None
            return load_checkpoint(self.models, self.optimizer, self.scheduler, restore_training_state=trains)[0]
        latest = Path(self.args.load, "latest_checkpointed_iteration.txt").read_text().strip()
        folder = Path(self.args.load, f"iter_{int(latest):07d}" if latest.isdigit() else latest)
        if self.args.ckpt_format == "torch_dist":
            metadata = dist_checkpointing.load_content_metadata(str(folder))
            state = dist_checkpointing.load(self._sharded(metadata, is_loading=True), str(folder))
        else:
            state = torch.load(_rank_folder(folder) / "model_optim_rng.pt", weights_only=False)
        for key, part in self._keyed().items():
            part.load_state_dict(state[key])
        if self.optimizer:
            self.optimizer.load_state_dict(state["optimizer"])
            if self.args.use_distributed_optimizer and self.args.ckpt_format == "torch":
                self.optimizer.load_parameter_state(str(_rank_folder(folder) / "distrib_optim.pt"))
            self.scheduler.load_state_dict(state["opt_param_scheduler"])
        return state.get("iteration")

    def _keyed(self):
        return {"model" + str(index) * (len(self.parts) > 1): part for index, part in enumerate(self.parts)}

    def _sharded(self, metadata, **options):
        metadata = metadata | {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        state = {key: part.sharded_state_dict(metadata=metadata) for key, part in self._keyed().items()}
        if self.optimizer:
            state["optimizer"] = self.optimizer.sharded_state_dict(state, metadata=metadata, **options)
        return state


def exit_on_any(module, incompatible):
    if incompatible.missing_keys or incompatible.unexpected_keys:
        sys.exit(str(incompatible))


def _rank_folder(folder):
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    for group in (parallel_state.get_pipeline_model_parallel_group(), parallel_state.get_expert_model_parallel_group()):
        name += f"_{group.rank():03d}" * (group.size() > 1)
    return folder / name


def _gpt(args, config, vp_stage, ours):
    stage = {"ignore_virtual": vp_stage is None, "vp_stage": vp_stage}
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, False, config.normalization, vp_stage=vp_stage)
    if getattr(config, "moe_mlp_glu_interleave_size", None):  # which only grouped experts do
        spec.layer_specs = [swap_moe(te_grouped_spec()) for _ in spec.layer_specs]
    is_last = parallel_state.is_pipeline_last_stage(**stage)
    has_mtp = config.mtp_num_layers and is_last
    gpt = GPTModel(
        config,
        swap_moe(spec) if ours else spec,
        args.padded_vocab_size,
        args.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(**stage),
        post_process=is_last,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rotary_percent=args.rotary_percent,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        mtp_block_spec=gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False, vp_stage) if has_mtp else None,
        vp_stage=vp_stage,
    )
    return _with_own_outputs(gpt.to(device()))


def _hybrid(args, config, vp_stage, ours):
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    def having(spec, **submodules):
        return dataclasses.replace(spec, submodules=dataclasses.replace(spec.submodules, **submodules))

    local_experts = get_moe_module_spec(False, args.num_experts, False)
    spec = having(hybrid_stack_spec, moe_layer=having(hybrid_stack_spec.submodules.moe_layer, mlp=local_experts))
    stage = {"ignore_virtual": vp_stage is None, "vp_stage": vp_stage}
    model = HybridModel(
        config,
        swap_moe(spec) if ours else spec,
        args.padded_vocab_size,
        args.max_position_embeddings,
        args.hybrid_layer_pattern,
        pre_process=parallel_state.is_pipeline_first_stage(**stage),
        post_process=parallel_state.is_pipeline_last_stage(**stage),
        vp_stage=vp_stage,
    )
    return _with_own_outputs(model.to(device()))


@functools.cache
def _parser():
    """It is slow to build."""
    from megatron.training.arguments import add_megatron_arguments

    return add_megatron_arguments(ArgumentParser(allow_abbrev=False))


def parse_flags(flags):
    from megatron.training import arguments

    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()), CUDA_DEVICE_MAX_CONNECTIONS="1")
    parser = _parser()
    with (
        mock.patch.object(sys, "argv", ["pretrain_gpt.py", *flags]),
        mock.patch.object(arguments, "add_megatron_arguments", return_value=parser),
    ):
        return copy.deepcopy(arguments.parse_args())


def set_up_job(args):
    """What Megatron's scripts do between parsing and building. Returns the job's whole configuration."""
    from megatron.training import argument_utils, arguments, checkpointing, global_vars

    global_vars.destroy_global_vars()
    num_microbatches_calculator.destroy_num_microbatches_calculator()
    checkpointing._CHECKPOINT_VERSION = None
    with (
        mock.patch.object(arguments, "get_device_arch_version", return_value=9),  # it asks only to choose a warning
        mock.patch.object(arguments, "_print_args"),
    ):
        arguments.validate_args(args, {})
    container = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    global_vars.set_global_variables(args, container)
    return container


def _configure_training(given):
    from megatron.training import arguments

    args = parse_flags(_FLAGS.split())
    vars(args).update(given, num_virtual_stages_per_pipeline_rank=None if given.get(LAYOUT) else given.get(VIRTUAL))
    container = set_up_job(args)
    args.padded_vocab_size = container.tokenizer.padded_vocab_size
    return args, arguments.core_transformer_config_from_args(args)


def _configure_core(given):
    multiple = given["make_vocab_size_divisible_by"] * given[TP]
    args = Namespace(**given | {"padded_vocab_size": -(-given["vocab_size"] // multiple) * multiple})
    dtype = torch.bfloat16 if args.bf16 else torch.float16 if given.get("fp16") else torch.float32
    kind = MLATransformerConfig if given.get("multi_latent_attention") else TransformerConfig
    fields = {each.name: given[each.name] for each in dataclasses.fields(kind) if each.name in given}
    fields |= {"num_moe_experts": args.num_experts, "params_dtype": dtype, "pipeline_dtype": dtype}
    if given.get(VIRTUAL):  # as Megatron's arguments demand: in one batch, two stages' messages get mixed up
        fields |= {"overlap_p2p_comm": True, "batch_p2p_comm": False}
    is_quick = bool(given.get("quick_geglu"))
    config = kind(
        **fields, gated_linear_unit=args.swiglu or is_quick, activation_func=quick_gelu if is_quick else F.silu
    )
    if args.position_embedding_type == "yarn":  # GPTModel looks for these on the config, which has no such fields
        vars(config).update(
            {f"yarn_{name}": given[name] for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim")}
        )
        vars(config).update({name: value for name, value in given.items() if name.startswith("yarn_")})
    return args, config
