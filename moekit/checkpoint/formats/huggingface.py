"""Hugging Face safetensors folders. One table of where each tensor goes serves both directions."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moekit.checkpoint.arguments import check_counts
from moekit.checkpoint.assembly import gpt_traits
from moekit.checkpoint.folders import side_files
from moekit.checkpoint.formats.hf_config import family_of, to_args, to_config
from moekit.checkpoint.layout import Layout
from moekit.checkpoint.names import EMBEDDING, OUTPUT, VOCABULARY, some
from moekit.checkpoint.reader import LazyTensor, read_tensors
from moekit.checkpoint.tiled import Shape, Tiled, first_of_copies, stack, unweave, weave
from moekit.checkpoint.view import Checkpoint, Hints, Output
from moekit.checkpoint.vocabulary import padded_size
from moekit.checkpoint.writer import write_tensors
from moekit.io.messages import RunError
from moekit.io.text_files import read_json_object

CONFIG_FILE = "config.json"
KEPT = "huggingface/"  # where a Megatron checkpoint keeps the config and the tokenizer, for the way back
_OWN_FILES = re.compile(r"^model(-\d+-of-\d+)?\.safetensors(\.index\.json)?$|(^|/)\.")
_OTHER_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|gguf|onnx|onnx_data|h5|msgpack|index\.json)$")
_HEAD = "lm_head.weight"
_STACKED = {"linear_fc1": "gate_up_proj", "linear_fc2": "down_proj"}


class _Source(NamedTuple):
    """A Megatron tensor is made of the rows of these, taken in `turns` turns."""

    shapes: dict[str, Shape]
    turns: int = 1


def read(folder: Path, hints: Hints) -> Checkpoint:
    label = folder / CONFIG_FILE
    config = read_json_object(label)
    args = to_args(config, label)
    family = family_of(config, label)
    stored = {key: Tiled.lazy(each.shape, each.dtype, each.load) for key, each in read_tensors(folder).items()}
    if args["num_layers"] > len(stored):
        raise RunError(f"{label} has {args['num_layers']} layers, but there are only {len(stored)} tensors.")
    notes = [f"Left out {some(idle)}, which the model does not use."] if (idle := _idle(stored, args)) else []
    stored = _unstacked({key: tensor for key, tensor in stored.items() if key not in idle}, family)
    is_tied = not args["untie_embeddings_and_output_weights"]
    head = stored.pop(_HEAD, None) if is_tied else None

    table = dict(_table(args, family))
    _check_against({key: shape for each in table.values() for key, shape in each.shapes.items()}, stored, str(label))
    weights = {}
    for name, source in table.items():
        if len({stored[key].dtype for key in source.shapes}) > 1:
            raise RunError(f"{some(source.shapes)} differ in dtype, but are one tensor in Megatron.")
        weights[name] = weave([stored[key] for key in source.shapes], source.turns)
    if head is not None and not hints.ignore_copies:
        complaint = f"{label} ties {_HEAD} to the embedding, but they differ. To drop it, pass --ignore-copies."
        weights[EMBEDDING] = first_of_copies([weights[EMBEDDING], head], complaint)

    dtype = weights[EMBEDDING].dtype
    args |= {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    args |= {"make_vocab_size_divisible_by": 1, "transformer_impl": "local", "hidden_dropout": 0.0, **hints.args}
    check_counts(args)
    if "padded_vocab_size" in hints.args:
        raise RunError("padded_vocab_size follows from TP and --arg make_vocab_size_divisible_by=N. Pass that instead.")
    args |= {"norm_epsilon": args["layernorm_epsilon"], "padded_vocab_size": padded_size(args["vocab_size"], args, 1)}
    if args["vocab_size"] != weights[EMBEDDING].shape[0]:
        raise RunError(f"--arg vocab_size={args['vocab_size']} is not the model's {weights[EMBEDDING].shape[0]}.")
    weights |= {name: weights[name].narrow(0, 0, args["padded_vocab_size"]) for name in VOCABULARY if name in weights}
    weights, traits, extra_states = gpt_traits(weights, {}, args, hints)
    others = side_files(folder, lambda name: bool(_OWN_FILES.search(name)))
    if left := [name for name in others if _OTHER_WEIGHTS.search(name)]:
        notes.append(f"Not read or copied: {some(left)}.")
    kept = {KEPT + name: path for name, path in others.items() if name not in left}
    layout = Layout((args["num_layers"],))
    return Checkpoint(
        *(folder, "hf", layout, args, weights, traits, is_tied),
        extra_states=extra_states,
        side_files=kept,
        notes=tuple(notes),
    )


def outputs(checkpoint: Checkpoint, stack_experts: bool, max_shard_bytes: int) -> tuple[list[Output], list[str]]:
    """And notes."""
    weights = checkpoint.weights
    args = dict(checkpoint.args)
    notes = []
    if not args.get("vocab_size") and EMBEDDING in weights:
        args["vocab_size"] = weights[EMBEDDING].shape[0]
        notes.append("The vocabulary keeps its padding, as its true size is not saved. --arg vocab_size=N cuts it.")
    elif EMBEDDING in weights and (padding := weights[EMBEDDING].shape[0] - args["vocab_size"]) > 0:
        notes.append(f"The {padding} rows past vocab_size={args['vocab_size']} are taken for padding, and dropped.")
    config = to_config(args | {"num_experts": checkpoint.num_experts}, weights)
    described = to_args(config, "The new config")
    tensors = _tensors(weights, described, config["model_type"], stack_experts)
    config["torch_dtype"] = str(weights[EMBEDDING].dtype).removeprefix("torch.")

    kept = {name.removeprefix(KEPT): path for name, path in checkpoint.side_files.items() if name.startswith(KEPT)}
    if original := kept.pop(CONFIG_FILE, None):  # it has the tokens' ids too
        fields = read_json_object(original)
        if to_args(fields, original) == described and fields["model_type"] == config["model_type"]:
            config = fields
        else:
            config = {name: value for name, value in fields.items() if name.endswith("_token_id")} | config
    if not kept:
        notes.append("There is no tokenizer to copy. Add yours, and the special tokens' ids to config.json.")
    if left := [name for name in checkpoint.side_files if not name.startswith(KEPT)]:
        notes.append(f"Not copied: {some(left)}.")

    def write(path: Path, advance: Callable[[float], None]) -> None:
        lazy = {key: LazyTensor(each.shape, each.dtype, each.load) for key, each in tensors.items()}
        write_tensors(path.parent, lazy, max_shard_bytes, advance)

    return [
        Output("model*.safetensors", sum(each.nbytes for each in tensors.values()), write),
        Output.text(CONFIG_FILE, json.dumps(config, indent=2, sort_keys=True) + "\n"),
        *(Output.copy(name, path) for name, path in kept.items()),
    ], notes


def _tensors(weights: dict[str, Tiled], args: dict[str, Any], family: str, stack_experts: bool) -> dict[str, Tiled]:
    table = dict(_table(args, family))
    rows = args["vocab_size"]
    weights = weights | {
        name: weights[name].narrow(0, 0, min(rows, weights[name].shape[0])) for name in VOCABULARY if name in weights
    }
    shapes = {name: list(source.shapes.values()) for name, source in table.items()}
    joined = {name: (sum(shape[0] for shape in each), *each[0][1:]) for name, each in shapes.items()}
    _check_against(joined, weights, f"transformers' {family}")
    tensors = {}
    for name, source in table.items():
        if stack_experts and (match := re.fullmatch(r"decoder(.*\.experts)\.(\d+)\.(linear_fc\d)\.weight", name)):
            if match[2] == "0":
                experts = [f"decoder{match[1]}.{expert}.{match[3]}.weight" for expert in range(args["num_experts"])]
                tensors[f"model{match[1]}.{_STACKED[match[3]]}"] = stack([weights[each] for each in experts])
            continue
        parts = unweave(weights[name], [shape[0] for shape in shapes[name]], source.turns)
        keys = [key.replace(".block_sparse_moe.", ".mlp.") if stack_experts else key for key in source.shapes]
        tensors |= zip(keys, parts, strict=True)
    if family == "qwen2_moe" and not args["moe_shared_expert_gate"]:  # it cannot do without, but takes one of no width
        hidden = args["hidden_size"]
        dtype = weights[EMBEDDING].dtype
        empty = {".gate_proj": (0, hidden), ".up_proj": (0, hidden), ".down_proj": (hidden, 0), "_gate": (1, hidden)}
        for mlp in [key.removesuffix("gate.weight") for key in tensors if key.endswith(".mlp.gate.weight")]:
            tensors |= {f"{mlp}shared_expert{end}.weight": Tiled(shape, dtype) for end, shape in empty.items()}
    return tensors


def _table(args: Mapping[str, Any], family: str) -> Iterator[tuple[str, _Source]]:
    hidden = args["hidden_size"]
    yield EMBEDDING, _Source({"model.embed_tokens.weight": (args["vocab_size"], hidden)})
    for layer in range(args["num_layers"]):
        is_sparse = args["num_experts"] and (args["moe_layer_freq"] == 1 or args["moe_layer_freq"][layer])
        mlp = _experts(args, family) if is_sparse else _mlp("mlp", "mlp", args["ffn_hidden_size"], hidden)
        for name, source in (*_attention(args), *mlp):
            shapes = {f"model.layers.{layer}.{key}": shape for key, shape in source.shapes.items()}
            yield f"decoder.layers.{layer}.{name}", source._replace(shapes=shapes)
    yield "decoder.final_layernorm.weight", _Source({"model.norm.weight": (hidden,)})
    if args["untie_embeddings_and_output_weights"]:
        yield OUTPUT, _Source({_HEAD: (args["vocab_size"], hidden)})


def _attention(args: Mapping[str, Any]) -> Iterator[tuple[str, _Source]]:
    hidden = args["hidden_size"]
    head = args["kv_channels"]
    groups = args["num_query_groups"]
    rows = {"q": args["num_attention_heads"] * head, "k": groups * head, "v": groups * head}
    yield "input_layernorm.weight", _Source({"input_layernorm.weight": (hidden,)})
    yield "pre_mlp_layernorm.weight", _Source({"post_attention_layernorm.weight": (hidden,)})
    yield "self_attention.linear_proj.weight", _Source({"self_attn.o_proj.weight": (hidden, rows["q"])})
    for kind, columns in {"weight": (hidden,), **({"bias": ()} if args["add_qkv_bias"] else {})}.items():
        shapes = {f"self_attn.{part}_proj.{kind}": (size, *columns) for part, size in rows.items()}
        yield f"self_attention.linear_qkv.{kind}", _Source(shapes, groups)  # each group's queries, key and value
    for part in "qk" if args["qk_layernorm"] else "":
        yield f"self_attention.{part}_layernorm.weight", _Source({f"self_attn.{part}_norm.weight": (head,)})


def _experts(args: Mapping[str, Any], family: str) -> Iterator[tuple[str, _Source]]:
    hidden = args["hidden_size"]
    block = "block_sparse_moe" if family == "mixtral" else "mlp"
    yield "mlp.router.weight", _Source({f"{block}.gate.weight": (args["num_experts"], hidden)})
    for expert in range(args["num_experts"]):
        yield from _mlp(f"mlp.experts.{expert}", f"{block}.experts.{expert}", args["moe_ffn_hidden_size"], hidden)
    if width := args["moe_shared_expert_intermediate_size"]:
        yield "mlp.shared_experts.gate_weight", _Source({"mlp.shared_expert_gate.weight": (1, hidden)})
        yield from _mlp("mlp.shared_experts", "mlp.shared_expert", width, hidden)


def _mlp(ours: str, theirs: str, width: int, hidden: int) -> Iterator[tuple[str, _Source]]:
    gate, up, down = _projections(theirs)
    yield f"{ours}.linear_fc1.weight", _Source({gate: (width, hidden), up: (width, hidden)})
    yield f"{ours}.linear_fc2.weight", _Source({down: (hidden, width)})


def _projections(mlp: str) -> list[str]:
    names = ("w1", "w3", "w2") if "block_sparse_moe" in mlp else ("gate_proj", "up_proj", "down_proj")
    return [f"{mlp}.{name}.weight" for name in names]


def _unstacked(stored: dict[str, Tiled], family: str) -> dict[str, Tiled]:
    """With the per-expert keys that published checkpoints have."""
    result: dict[str, Tiled] = {}
    for key, tensor in stored.items():
        key = key.replace(".mlp.", ".block_sparse_moe.") if family == "mixtral" else key
        experts, _, end = key.rpartition(".")
        found = {key: tensor}
        if end in _STACKED.values() and len(tensor.shape) == 3 and (end == "down_proj" or tensor.shape[1] % 2 == 0):
            found = {}
            for expert, each in enumerate(tensor.unbind()):
                gate, up, down = _projections(f"{experts}.{expert}")
                found |= {down: each} if end == "down_proj" else dict(zip((gate, up), each.chunk(2), strict=True))
        if twice := found.keys() & result.keys():
            raise RunError(f"The checkpoint has {some(twice)} twice, under different keys.")
        result |= found
    return result


def _idle(stored: dict[str, Tiled], args: Mapping[str, Any]) -> set[str]:
    """Rotary frequencies, which follow from the config, and shared experts of no width, with their gates."""
    is_empty = not args.get("moe_shared_expert_gate")
    shared = (
        {key for key, tensor in stored.items() if ".shared_expert." in key and not tensor.numel} if is_empty else ()
    )
    gates = {key.partition(".shared_expert.")[0] + ".shared_expert_gate.weight" for key in shared}
    return {key for key in stored if key.endswith(".rotary_emb.inv_freq") or key in shared or key in gates}


def _check_against(expected: Mapping[str, Shape], found: Mapping[str, Tiled], model: str) -> None:
    if homeless := found.keys() - expected.keys():
        raise RunError(f"The model of {model} has no place for {some(homeless)}.")
    if missing := expected.keys() - found.keys():
        raise RunError(f"The checkpoint lacks {some(missing)}, which the model of {model} needs.")
    for key, shape in expected.items():
        if found[key].shape != shape:
            raise RunError(f"{key} is {list(found[key].shape)}, but the model of {model} needs {list(shape)}.")
