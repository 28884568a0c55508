"""The flags with which Megatron loads a checkpoint that was written here, and what those flags cannot say.

`--use-checkpoint-args` restores only some of them, and Megatron loads the weights without the others and says nothing.
They are spelt for megatron-core 0.21's parser.
"""

import shlex
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from moekit.checkpoint.files.folders import KEPT
from moekit.checkpoint.model.names import EMBEDDING
from moekit.checkpoint.model.view import SCHEDULER_KEYS, Checkpoint
from moekit.checkpoint.settings.arguments import COUNTED_ENDS, ENDS, EP, ETP, LAYOUT, LIMIT, PP, TP, VIRTUAL
from moekit.checkpoint.settings.meaning import HYBRID_PATTERN, Args, hybrid_pattern

# An argument's flag is its own name, and one that is False or None needs none. These are the exceptions.
_WHEN_FALSE = {
    "add_bias_linear": "--disable-bias-linear",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
    "moe_grouped_gemm": "--no-moe-grouped-gemm",
    "apply_rope_fusion": "--no-rope-fusion",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "persist_layer_norm": "--no-persist-layer-norm",
    "masked_softmax_fusion": "--no-masked-softmax-fusion",
    "gradient_accumulation_fusion": "--no-gradient-accumulation-fusion",
}
_IMPLIED = ("params_dtype", "layernorm_epsilon", "num_layers_per_virtual_pipeline_stage", VIRTUAL)
_GROUPS = ("moe_router_num_groups", "moe_router_group_topk")
_WITHOUT_FLAG = {"beta_fast": 32, "beta_slow": 1}  # and the values that Megatron then takes
_FUSIONS = ("apply_rope_fusion", "persist_layer_norm", "masked_softmax_fusion", "gradient_accumulation_fusion")
_LATENT_EPSILON = 1e-6


def launch_notes(checkpoint: Checkpoint, folder: Path) -> list[str]:
    """The last has the flags: all of a converted model's, or else those of the new layout.

    They serve the first start and every restart, so `--finetune` and `--no-load-optim` are never among them: with
    those, each restart would throw away the job's own progress.
    """
    if checkpoint.format == "hf":
        return []
    if checkpoint.is_nested and checkpoint.format == "torch":  # a fork has flags of its own
        return list(_first_start(checkpoint))
    if checkpoint.iteration is not None and _has_training_state(checkpoint):
        start = {}
        steps = [f"To go on with the run, give {folder} as both --load and --save.", *_first_start(checkpoint)]
    else:
        start = {"pretrained_checkpoint": folder.absolute()}  # which Megatron reads only while --load is empty
        steps = ["These flags start a new run. Give one new folder as both --load and --save, and restarts resume it."]
    if checkpoint.iteration is not None or f"{KEPT}config.json" not in checkpoint.side_files:
        return [*_local_norms(checkpoint), *steps, f"Run Megatron with {_as_flags(start | _layout_args(checkpoint))}"]
    args = _model_args(checkpoint.args) | _layout_args(checkpoint)
    notes = [*caveats(args), *_launch_limits(checkpoint.args), *_local_norms(checkpoint), *_balancing(args)]
    return [*notes, *steps, f"--use-checkpoint-args is not enough. Run Megatron with {_as_flags(args | start)}"]


def caveats(args: Args) -> Iterator[str]:
    """Where Megatron and transformers compute a model differently, and no setting of either can help."""
    epsilon = args["layernorm_epsilon"]
    if args.get("multi_latent_attention") and epsilon != _LATENT_EPSILON:
        yield (
            f"The norms inside latent attention have the model's epsilon of {epsilon} in Megatron, and always "
            f"{_LATENT_EPSILON} in transformers. The logits will differ a little."
        )


def _has_training_state(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.optimizer and checkpoint.common.keys() & SCHEDULER_KEYS)


def _first_start(checkpoint: Checkpoint) -> Iterator[str]:
    """Megatron stops at state that `--load` lacks, and has no flag that passes over it only once."""
    flags = [] if _has_training_state(checkpoint) else ["--no-load-optim"]
    flags += ["--no-load-rng"] if checkpoint.format == "torch" and not checkpoint.rng else []
    if flags and checkpoint.iteration is not None:
        yield f"Only the first start takes {' '.join(flags)}. A restart with that would ignore what the job has saved."


def _model_args(saved: Args) -> dict[str, Any]:
    args = {"attention_dropout": 0.0, **saved}
    args = {name: each for name, each in args.items() if name not in _WITHOUT_FLAG and not name.startswith("moekit_")}
    args["rotary_base"] = int(args["rotary_base"])
    if args["transformer_impl"] == "local":  # the fusions need Transformer Engine or Apex
        args |= dict.fromkeys(_FUSIONS, False)
    elif args.get("num_experts"):
        args["moe_grouped_gemm"] = bool(args.get("moe_grouped_gemm"))
    if args.get("rope_type") == "rope":  # latent attention is fused only with YaRN
        args["apply_rope_fusion"] = False
    if args.get("quick_geglu") and args.get("activation_func_clamp_value") and args.get("add_bias_linear"):
        args["bias_gelu_fusion"] = False  # the fused gate clamps before it adds the bias, and gives other logits
    return args


def _layout_args(checkpoint: Checkpoint) -> dict[str, Any]:
    layout = checkpoint.layout
    args: dict[str, Any] = {TP: layout.tp, PP: layout.pp}
    if checkpoint.num_experts:  # whose layer refuses to train under TP without sequence parallelism
        args |= {EP: layout.ep, ETP: layout.etp, "sequence_parallel": layout.tp > 1}
        if not checkpoint.args.get(LIMIT):  # which becomes these at another EP, and which Megatron refuses beside them
            args |= {name: checkpoint.args.get(name) for name in _GROUPS}
    args |= {name: checkpoint.args.get(name) for name in (LAYOUT, *ENDS, *COUNTED_ENDS)}
    if pattern := hybrid_pattern(checkpoint.args):
        args[HYBRID_PATTERN] = pattern
    elif layout.virtual_stages > 1 and not args[LAYOUT]:
        args["num_virtual_stages_per_pipeline_rank"] = layout.virtual_stages
    if EMBEDDING in checkpoint.weights:  # or Megatron would go by the tokenizer, which may have fewer tokens
        args["padded_vocab_size"] = checkpoint.weights[EMBEDDING].shape[0]
    return args | {"ckpt_format": checkpoint.format}


def _as_flags(args: Args) -> str:
    words = []
    for name, value in args.items():
        if value is False and name in _WHEN_FALSE:
            words.append(_WHEN_FALSE[name])
        elif value is True and name == "add_bias_linear":  # which is the default, and has no flag
            continue
        elif value is not False and value is not None and name not in _IMPLIED:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [_as_text(name, value)])]
    return shlex.join(words)


def _as_text(name: str, value: Any) -> str:
    if name == "window_size":
        return ",".join(map(str, value))
    if not isinstance(value, list):
        return str(value)
    runs = "+".join(f"[{each}]*{len(list(run))}" for each, run in groupby(value))  # a value for each layer
    return min(str(value).replace(" ", ""), runs, key=len)


def _launch_limits(args: Args) -> Iterator[str]:
    flagless = {name: args[name] for name, usual in _WITHOUT_FLAG.items() if args.get(name, usual) != usual}
    if args["rotary_base"] % 1:
        flagless["rotary_base"] = args["rotary_base"]
    if flagless:
        lines = "; ".join(f"args.{name} = {value}" for name, value in flagless.items())
        yield f"Megatron has no flag for a part of this model's RoPE. After your script parses its flags, set {lines}"
    is_softmax = args.get("moe_router_score_function", "softmax") == "softmax"
    if args.get("moe_router_topk") == 1 and is_softmax and not args.get("moe_router_pre_softmax"):
        yield "Megatron refuses top-1 without --moe-router-pre-softmax, which would change the logits."
    if args.get("use_mup"):
        yield (
            "The model's multipliers become Megatron's options for muP, which megatron-core 0.16.1 lacks. The residual "
            "multiplier goes into --mup-embedding-mult and --norm-epsilon. No weight, logit or learning rate changes."
        )
    if args.get("mtp_num_layers") and args.get("ckpt_format") == "torch":
        yield "MTP layers have megatron-core 0.21's names. For 0.16.1, which has others, convert --to torch_dist."
    if args.get("multi_latent_attention") and args["transformer_impl"] == "local":
        yield "Stock's local spec cannot build latent attention. It needs a core_attention of your own."
    if args.get("multi_latent_attention") and not args.get("q_lora_rank"):
        yield (
            "Without q_lora_rank, megatron-core 0.21 adds a norm to linear_q_proj, which this model does not have. Use "
            "0.16.1, or a subclass of MLASelfAttention whose _resolve_qk_norm_config takes the spec's classes."
        )


def _local_norms(checkpoint: Checkpoint) -> Iterator[str]:
    has_torchs = (checkpoint.args.get("transformer_impl"), checkpoint.args.get("normalization")) == ("local", "RMSNorm")
    if has_torchs and _layout_args(checkpoint).get("sequence_parallel"):
        yield (
            "Experts train under TP only with --sequence-parallel, which the RMSNorm of stock's local spec refuses. "
            "Launch with `moekit run` or call moekit.megatron.install(), which fix that norm. Or convert the model "
            "from Hugging Face's format with --arg transformer_impl=transformer_engine."
        )


def _balancing(args: Args) -> Iterator[str]:
    if args.get("moe_aux_loss_coeff") and not args.get("moe_router_enable_expert_bias"):
        yield (
            f"router_aux_loss_coef={args['moe_aux_loss_coeff']} becomes --moe-aux-loss-coeff. The two losses differ: "
            "Megatron's is summed over the layers, while transformers' pools them and is top-k times as large."
        )
    elif args.get("num_experts") and not args.get("moe_aux_loss_coeff"):
        rest = "only the expert bias" if args.get("moe_router_enable_expert_bias") else "nothing"
        yield f"No balance loss is set, so {rest} will balance the experts."
