"""Stock Megatron, started from the flags that a conversion prints: its own parser, builder and loader.

These functions run on ranks. Only megatron-core 0.21 ships those three.
"""

import re
import shlex
from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models import backends
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.module import MegatronModule

import moekit.megatron
from moekit.megatron.patching import applied
from tests.megatron_setup import start
from tests.stand_ins import NormedLinear, stand_ins
from tests.unit_tests.checkpoint.megatron_runs import exit_on_any, parse_flags, set_up_job

# What any job adds, and what a machine without a GPU or a compiler does.
_JOB = """
--seq-length 8 --micro-batch-size 2 --train-iters 1 --lr 0.01 --mock-data --eval-interval 9 --eval-iters 0
--tokenizer-type HuggingFaceTokenizer --distributed-backend gloo --use-cpu-initialization --no-initialization
--no-one-logger --save-interval 1
"""
_WITHOUT_TRANSFORMER_ENGINE = (
    "--no-rope-fusion --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm"
)


@torch.no_grad()
def launch(folder, notes, tokens):
    """The logits and the output of any MTP layer, with stock's MoE layer and then with moekit's.

    Megatron then saves the model, with its own arguments, as `FOLDER-run`, and the same flags must resume that.
    """
    from megatron.training.checkpointing import load_checkpoint, save_checkpoint

    args = _parsed(folder, notes)
    with ExitStack() as patches:
        if args.multi_latent_attention or args.transformer_impl != "local":
            _stand_in_for_transformer_engine(patches, args)
        config = _configured(args)
        results = [_forward(_loaded(args, config), tokens)]
        with moekit.megatron.install():
            parts = _loaded(args, config)
        layers = [module.mlp for part in parts for module in part.modules() if getattr(module, "is_moe_layer", False)]
        assert all(type(layer).__module__.startswith("moekit.") for layer in layers)
        results.append(_forward(parts, tokens))
        save_checkpoint(1, parts, None, None, 0)
        assert load_checkpoint(parts, None, None, restore_training_state=True)[0] == 1
        return results


def configured_for_transformer_engine(folder, notes):
    """As far as a model with Transformer Engine's grouped experts gets without it. Returns some of its config."""
    args = _parsed(folder, notes)
    with applied(stand_ins()), mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)):
        config = _configured(args).transformer
    return config.transformer_impl, config.moe_grouped_gemm, config.params_dtype


def _parsed(folder, notes):
    flags = notes[-1].partition("Run Megatron with ")[2]
    if "--transformer-impl local" not in flags:
        flags += f" {_WITHOUT_TRANSFORMER_ENGINE}"
    paths = [f"--load={folder}-run", f"--save={folder}-run", f"--tokenizer-model={folder.with_name('tokenizer')}"]
    args = parse_flags([*shlex.split(flags), *_JOB.split(), *paths])
    for name, value in re.findall(r"args\.(\w+) = ([\d.]+)", " ".join(notes)):
        setattr(args, name, float(value))
    return args


def _configured(args):
    from megatron.training import global_vars

    container = set_up_job(args)
    assert global_vars.get_tokenizer().vocab_size < args.vocab_size
    start(
        ep=args.expert_model_parallel_size,
        pp=args.pipeline_model_parallel_size,
        tp=args.tensor_model_parallel_size,
        etp=args.expert_tensor_parallel_size,
        vp=args.virtual_pipeline_model_parallel_size,
    )
    return container.model


def _loaded(args, config):
    from megatron.training.checkpointing import load_checkpoint
    from megatron.training.models.gpt import GPTModelBuilder

    virtual = args.virtual_pipeline_model_parallel_size
    groups = ProcessGroupCollection.use_mpu_process_groups()
    stages = range(virtual) if virtual else [None]
    parts = [GPTModelBuilder(config).build_model(groups, vp_stage=stage).eval() for stage in stages]
    for part in parts:
        if args.transformer_impl != "local":
            part.register_load_state_dict_post_hook(_pass_over_extra_states)
        part.register_load_state_dict_post_hook(exit_on_any)
        for tensor in part.parameters():
            tensor.fill_(float("nan"))
    assert load_checkpoint(parts, None, None)[0] == 0
    return parts


def _pass_over_extra_states(module, incompatible):
    """Every module of Transformer Engine has one, but not every stand-in."""
    incompatible.unexpected_keys[:] = [key for key in incompatible.unexpected_keys if not key.endswith("_extra_state")]


def _forward(parts, tokens):
    """Each chunk in turn hands its output to the next stage."""
    group = parallel_state.get_pipeline_model_parallel_group()
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    predicted = []
    passed = [None]
    for chunk in range(len(parts) * group.size()):
        if chunk % group.size() == group.rank():
            part = parts[chunk // group.size()]
            if hasattr(part, "mtp"):
                part.mtp.layers[0].final_layernorm.register_forward_hook(lambda *call: predicted.append(call[-1]))
            part.set_input_tensor(passed[0])
            passed = [part(tokens, positions, None, runtime_gather_output=True)]
        passed = [_from_stage(passed[0], chunk % group.size(), group)]
    return passed[0].float(), predicted


def _from_stage(tensor, stage, group):
    shape = torch.tensor(tensor.shape if group.rank() == stage else (0, 0, 0))
    dist.broadcast(shape, group=group, group_src=stage)
    tensor = tensor.contiguous() if group.rank() == stage else torch.empty(shape.tolist())
    dist.broadcast(tensor, group=group, group_src=stage)
    return tensor


class _Duplicated(MegatronModule):
    """`TELinear`, of which each rank has a copy."""

    def __init__(self, input_size, output_size, *, config, parallel_mode, **_):
        assert parallel_mode == "duplicated"
        super().__init__(config)
        self.weight = torch.nn.Parameter(torch.empty(output_size, input_size))

    def forward(self, x):
        return F.linear(x, self.weight), None


def _stand_in_for_transformer_engine(patches, args):
    """Megatron's own spec for Transformer Engine still decides which norms are fused and which linears are copied."""
    from megatron.core.extensions import transformer_engine_spec_provider

    class Provider(backends.LocalSpecProvider):
        def __init__(self, use_te_op_fuser, **options):
            super().__init__(**options)

        def fuse_layernorm_and_linear(self):
            return True

        def column_parallel_layer_norm_linear(self):
            return NormedLinear

        def linear(self):
            return _Duplicated

        def layer_norm(self, rms_norm=True, **options):
            return super().layer_norm(True, **options)

    def classes_of_spec(attention, submodules):
        """As the conversion's note advises, and as megatron-core 0.16.1 does."""
        return vars(submodules)

    patches.enter_context(applied(stand_ins()))
    patches.enter_context(mock.patch.object(transformer_engine_spec_provider, "TESpecProvider", Provider))
    patches.enter_context(mock.patch.object(multi_latent_attention, "TELinear", _Duplicated))
    if args.multi_latent_attention and not args.q_lora_rank:
        attention = multi_latent_attention.MLASelfAttention
        patches.enter_context(mock.patch.object(attention, "_resolve_qk_norm_config", classes_of_spec))
