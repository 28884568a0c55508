"""Hugging Face safetensors folders. What differs between their families is in `moekit.families`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from moekit.checkpoint.files.folders import CONFIG_FILE, KEPT, side_files
from moekit.checkpoint.files.safetensors import read_tensors, write_tensors
from moekit.checkpoint.formats.hf_companions import GENERATION_FILE, TOKEN_IDS, Companions
from moekit.checkpoint.formats.hf_config import Config, make_config, read_config
from moekit.checkpoint.formats.hf_tensors import HEAD, mtp_copies, stacked, table, unstacked
from moekit.checkpoint.formats.quantised import dequantised
from moekit.checkpoint.model.assembly import gpt_traits
from moekit.checkpoint.model.names import EMBEDDING, VOCABULARY, some
from moekit.checkpoint.model.splits import padded_size
from moekit.checkpoint.model.tiled import Shape, Tiled, first_of_copies, unweave, weave
from moekit.checkpoint.model.view import Advance, Checkpoint, Hints, Layout, Output
from moekit.checkpoint.settings.arguments import check_counts
from moekit.checkpoint.settings.flags import caveats
from moekit.checkpoint.settings.meaning import Args, assumed, described
from moekit.families.family import PROJECTIONS, ExpertNames
from moekit.io.messages import RunError
from moekit.io.text_files import read_json_object

_OWN_FILES = re.compile(r"^model(-\d+-of-\d+)?\.safetensors(\.index\.json)?$|(^|/)\.")
_OTHER_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|gguf|onnx|onnx_data|h5|msgpack|index\.json)$")
_EMBEDDING = "model.embed_tokens.weight"
_LACKS_COPIES = "moekit_mtp_lacks_copies"  # among the saved arguments, so that the way back adds no tensor


def read(folder: Path, hints: Hints) -> Checkpoint:
    label = folder / CONFIG_FILE
    config = read_config(read_json_object(label), label)
    stored, notes = _stored(folder, config)
    args = config.args | _without_mtp(stored, config.args, hints, notes)
    copies = mtp_copies(args) | ({} if args["untie_embeddings_and_output_weights"] else {HEAD: EMBEDDING})
    repeated = {key: stored.pop(key) for key in copies if key in stored}

    sources = table(args, config.family.experts)
    _check_against({key: shape for each in sources.values() for key, shape in each.shapes.items()}, stored, str(label))
    weights = {}
    for name, source in sources.items():
        if len({stored[key].dtype for key in source.shapes}) > 1:
            raise RunError(f"{some(source.shapes)} differ in dtype, but are one tensor in Megatron.")
        weights[name] = weave([stored[key] for key in source.shapes], source.turns)
    for key, copy in ({} if hints.ignore_copies else repeated).items():
        first = "embedding" if copies[key] == EMBEDDING else "head"
        complaint = f"{label} ties {key} to the {first}, but they differ. To drop it, pass --ignore-copies."
        weights[copies[key]] = first_of_copies([weights[copies[key]], copy], complaint)
    if mtp_copies(args).keys() - repeated.keys():
        args[_LACKS_COPIES] = True

    args = _launch_args(args, weights[EMBEDDING], hints)
    weights |= {name: weights[name].narrow(0, 0, args["padded_vocab_size"]) for name in VOCABULARY if name in weights}
    weights, traits, extra_states = gpt_traits(weights, {}, args, hints)
    others = side_files(folder, lambda name: bool(_OWN_FILES.search(name)))
    if left := [name for name in others if _OTHER_WEIGHTS.search(name)]:
        notes.append(f"Not read or copied: {some(left)}.")
    return Checkpoint(
        *(folder, "hf", Layout((args["num_layers"],)), args, weights, traits),
        is_tied=not config.args["untie_embeddings_and_output_weights"],
        extra_states=extra_states,
        side_files={KEPT + name: path for name, path in others.items() if name not in left},
        notes=tuple(notes),
    )


def outputs(
    checkpoint: Checkpoint, companions: Companions, stack_experts: bool, max_shard_bytes: int
) -> tuple[list[Output], list[str]]:
    """And notes."""
    weights = checkpoint.weights
    if EMBEDDING not in weights:
        raise RunError(f"The checkpoint lacks {EMBEDDING}, which every transformers model needs.")
    args = described(checkpoint)
    notes = []
    if 0 < (args.get("vocab_size") or 0) < companions.vocab_size:  # the job has trained rows of the padding
        args["vocab_size"] = min(companions.vocab_size, weights[EMBEDDING].shape[0])
    if not args.get("vocab_size"):
        args["vocab_size"] = weights[EMBEDDING].shape[0]
        notes.append("The vocabulary keeps its padding, as its true size is not saved. --arg vocab_size=N cuts it.")
    elif (padding := weights[EMBEDDING].shape[0] - args["vocab_size"]) > 0:
        notes.append(f"The {padding} rows past vocab_size={args['vocab_size']} are taken for padding, and dropped.")

    path = companions.config
    config = make_config(args, read_config(read_json_object(path), path) if path else None)
    tensors = _tensors(weights, config, stack_experts, with_copies=not args.get(_LACKS_COPIES))
    is_round_trip = path in checkpoint.side_files.values() and config.fields.keys() & {"dtype", "torch_dtype"}
    fields = config.fields if is_round_trip else _typed(config, weights)
    if not config.is_original:  # an id that is left out would be the family's default, and some other token
        fields = dict.fromkeys(TOKEN_IDS) | companions.token_ids | fields
    fields = fields | companions.changed_ids
    if type(pad := fields.get("pad_token_id")) is int and pad >= fields["vocab_size"]:  # which the embedding refuses
        fields["pad_token_id"] = None
    copies = {name: Output.copy(name, file) for name, file in companions.files.items()}
    if companions.changed_ids and GENERATION_FILE in copies:
        generation = read_json_object(companions.files[GENERATION_FILE]) | companions.changed_ids
        copies[GENERATION_FILE] = _as_json(GENERATION_FILE, generation)

    notes += caveats(config.args)
    if not config.is_original and (guesses := assumed(args)):
        taken = ", ".join(f"{name}={value}" for name, value in guesses.items())
        notes.append(f"The checkpoint does not say, so Megatron's defaults are taken: {taken}. --arg gives others.")
    notes += companions.notes
    used = {path, *companions.files.values()}
    if left := [name for name, file in checkpoint.side_files.items() if file not in used]:
        notes.append(f"Not copied: {some(left)}.")

    def write(path: Path, advance: Advance) -> None:
        write_tensors(path.parent, tensors, max_shard_bytes, advance)

    return [
        Output("model*.safetensors", sum(each.nbytes for each in tensors.values()), write),
        _as_json(CONFIG_FILE, fields),
        *copies.values(),
    ], notes


def _as_json(name: str, fields: Mapping[str, Any]) -> Output:
    return Output.text(name, json.dumps(fields, indent=2, sort_keys=True) + "\n")


def _stored(folder: Path, config: Config) -> tuple[dict[str, Tiled], list[str]]:
    """The folder's tensors, dequantised and by expert, and notes."""
    label = folder / CONFIG_FILE
    stored = read_tensors(folder, with_fp8=True)
    if config.args["num_layers"] > len(stored):
        raise RunError(f"{label} has {config.args['num_layers']} layers, but there are only {len(stored)} tensors.")
    dtype = stored[_EMBEDDING].dtype if _EMBEDDING in stored else torch.bfloat16  # which is never quantised
    stored, notes = dequantised(stored, config.fields.get("quantization_config"), dtype, label)
    if config.fields.get("auto_map"):
        notes.append(f"The model's own code is not run. It is taken to be transformers' {config.family.architecture}.")
    empty = _empty_shared_experts(config, dtype)
    idle = [key for key in stored if key.endswith(".rotary_emb.inv_freq")]  # these follow from the config
    idle += [key for key in empty if key in stored and stored[key].shape == empty[key].shape]
    if idle:
        notes.append(f"Left out {some(idle)}, which the model does not use.")
    for key in idle:
        del stored[key]
    return unstacked(stored, config.family.experts) if config.family.experts else stored, notes


def _without_mtp(stored: dict[str, Tiled], args: Args, hints: Hints, notes: list[str]) -> dict[str, Any]:
    """The arguments that change if the MTP layers are absent or unwanted. Unwanted ones leave `stored`."""
    depths = args.get("mtp_num_layers") or 0
    if hints.args.get("mtp_num_layers", depths) not in (depths, 0, None):
        raise RunError(f"--arg mtp_num_layers may be 0, to leave MTP out, or the model's {depths}.")
    layers = {str(args["num_layers"] + depth) for depth in range(min(depths, len(stored)))}
    own = [key for key in stored if key.startswith("model.layers.") and key.split(".")[2] in layers]
    if not depths or (own and hints.args.get("mtp_num_layers", depths)):
        return {}
    for key in own:
        del stored[key]
    cause = "as --arg says" if own else "since the files do not have them: transformers saves a model without"
    notes.append(f"The config's {depths} MTP layers are left out, {cause}.")
    return {"mtp_num_layers": None}


def _launch_args(model: Args, embedding: Tiled, hints: Hints) -> dict[str, Any]:
    """The model's arguments, and those that say how Megatron is to hold it."""
    dtype = embedding.dtype
    args = {**model, "params_dtype": dtype, "bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    args |= {"make_vocab_size_divisible_by": 1, "transformer_impl": "local", "hidden_dropout": 0.0}
    if args.get("multi_latent_attention") and "transformer_impl" not in hints.args:  # stock's local attention lacks it
        args |= {"transformer_impl": "transformer_engine", "moe_grouped_gemm": True}
    if args.get("mtp_num_layers"):
        args["mtp_use_repeated_layer"] = False
    args |= {name: value for name, value in hints.args.items() if name != "mtp_num_layers"}
    check_counts(args)
    if args["vocab_size"] != embedding.shape[0]:
        raise RunError(f"--arg vocab_size={args['vocab_size']} is not the model's {embedding.shape[0]}.")
    rows = padded_size(args["vocab_size"], args, 1)
    return args | {"norm_epsilon": args["layernorm_epsilon"], "padded_vocab_size": rows}


def _tensors(weights: dict[str, Tiled], config: Config, stack_experts: bool, with_copies: bool) -> dict[str, Tiled]:
    experts = config.family.experts
    sources = table(config.args, experts)
    rows = config.args["vocab_size"]
    weights = weights | {
        name: weights[name].narrow(0, 0, min(rows, weights[name].shape[0])) for name in VOCABULARY if name in weights
    }
    shapes = {name: list(source.shapes.values()) for name, source in sources.items()}
    joined = {name: (sum(shape[0] for shape in each), *each[0][1:]) for name, each in shapes.items()}
    _check_against(joined, weights, f"transformers' {config.family.model_type}")
    tensors: dict[str, Tiled] = {}
    for name, source in sources.items():
        parts = unweave(weights[name], [shape[0] for shape in shapes[name]], source.turns)
        tensors |= zip(source.shapes, parts, strict=True)
    if with_copies:
        tensors |= {key: weights[name] for key, name in mtp_copies(config.args).items()}
    empty = _empty_shared_experts(config, weights[EMBEDDING].dtype)
    if experts and empty:
        routers = f"{experts.block}.{experts.router}.weight"
        tensors |= {key: each for key, each in empty.items() if key.partition(experts.block)[0] + routers in tensors}
    return stacked(tensors, experts) if experts and (stack_experts or experts.is_stacked) else tensors


def _empty_shared_experts(config: Config, dtype: torch.dtype) -> dict[str, Tiled]:
    """What transformers has in any layer's place for a shared expert, if the model has none."""
    args = config.args
    experts = config.family.experts or ExpertNames()
    if not experts.shared or args["moe_shared_expert_intermediate_size"]:
        return {}
    hidden = args["hidden_size"]
    modules = (f"{experts.shared}.{each}" for each in PROJECTIONS)
    shapes = dict(zip(modules, ((0, hidden), (0, hidden), (hidden, 0)), strict=True))
    if experts.shared_gate:
        shapes[experts.shared_gate] = (1, hidden)
    return {
        f"model.layers.{layer}.{experts.block}.{module}.weight": Tiled(shape, dtype)
        for layer in range(args["num_layers"] + (args.get("mtp_num_layers") or 0))
        for module, shape in shapes.items()
    }


def _typed(config: Config, weights: Mapping[str, Tiled]) -> dict[str, Any]:
    spellings = {"torch_dtype"} | config.fields.keys() & {"dtype"}
    return config.fields | dict.fromkeys(spellings, str(weights[EMBEDDING].dtype).removeprefix("torch."))


def _check_against(expected: Mapping[str, Shape], found: Mapping[str, Tiled], model: str) -> None:
    if unexpected := found.keys() - expected.keys():
        raise RunError(f"The model of {model} has no place for {some(unexpected)}.")
    if missing := expected.keys() - found.keys():
        raise RunError(f"The checkpoint lacks {some(missing)}, which the model of {model} needs.")
    for key, shape in expected.items():
        if found[key].shape != shape:
            raise RunError(f"{key} is {list(found[key].shape)}, but the model of {model} needs {list(shape)}.")
