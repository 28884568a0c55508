"""One table of where each of Megatron's tensors lies in a transformers model. It serves both directions.

The table has a key for each expert. A file may instead stack them as [E, out, in], with all gate rows before the up
rows. An interleaved family has [E, in, out], in which gate and up columns alternate.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from moekit.checkpoint.model.names import EMBEDDING, OUTPUT, some
from moekit.checkpoint.model.tiled import Shape, Tiled, cat, stack
from moekit.checkpoint.settings.meaning import Args, meaning
from moekit.families.family import PROJECTIONS, ExpertNames
from moekit.io.messages import RunError

HEAD = "lm_head.weight"
_STACK = re.compile(r"(model\.layers\.\d+\.)\w+\.experts\.(gate_up_proj|down_proj)(_bias)?")
_OF_EXPERT = re.compile(r"(model\.layers\.\d+\.)\w+\.experts\.(\d+)\.\w+\.(weight|bias)")


class Source(NamedTuple):
    """A Megatron tensor is made of the rows of these, taken in `turns` turns."""

    shapes: dict[str, Shape]
    turns: int = 1


Entries = Iterator[tuple[str, Source]]


def table(args: Args, experts: ExpertNames | None) -> dict[str, Source]:
    """Each expert has keys of its own. MTP layers are numbered on from the decoder's."""
    args = {**args, **meaning(args)}
    hidden = args["hidden_size"]
    layers = args["num_layers"]
    entries = {EMBEDDING: Source({"model.embed_tokens.weight": (args["vocab_size"], hidden)})}

    def add(ours: str, layer: int, own: Entries) -> None:
        for name, (shapes, turns) in own:
            entries[ours + name] = Source({f"model.layers.{layer}.{key}": each for key, each in shapes.items()}, turns)

    for layer in range(layers):
        is_sparse = experts and args["moe_layer_freq"][layer]
        add(f"decoder.layers.{layer}.", layer, _layer(args, experts if is_sparse else None))
    entries["decoder.final_layernorm.weight"] = Source({"model.norm.weight": (hidden,)})
    for depth in range(args["mtp_num_layers"] or 0):
        add(f"mtp.layers.{depth}.", layers + depth, _predictor(hidden))
        add(f"mtp.layers.{depth}.transformer_layer.", layers + depth, _layer(args, experts))
    if args["untie_embeddings_and_output_weights"]:
        entries[OUTPUT] = Source({HEAD: (args["vocab_size"], hidden)})
    return entries


def mtp_copies(args: Args) -> dict[str, str]:
    """The keys under which MTP layers may repeat the embedding and the head, and what each repeats."""
    head = OUTPUT if args["untie_embeddings_and_output_weights"] else EMBEDDING
    copies: dict[str, str] = {}
    for depth in range(args.get("mtp_num_layers") or 0):
        layer = f"model.layers.{args['num_layers'] + depth}"
        copies |= {f"{layer}.embed_tokens.weight": EMBEDDING, f"{layer}.shared_head.head.weight": head}
    return copies


def _layer(args: Args, experts: ExpertNames | None) -> Entries:
    hidden = args["hidden_size"]
    yield from _norm("input_layernorm", "input_layernorm", hidden)
    yield from _latent_attention(args) if args["multi_latent_attention"] else _attention(args)
    yield from _norm("pre_mlp_layernorm", "post_attention_layernorm", hidden)
    if experts:
        yield from _experts(args, experts)
    else:
        yield from _mlp(args, "mlp", [f"mlp.{each}" for each in PROJECTIONS], args["ffn_hidden_size"])


def _predictor(hidden: int) -> Entries:
    yield from _norm("enorm", "enorm", hidden)
    yield from _norm("hnorm", "hnorm", hidden)
    yield from _linear("eh_proj", {"eh_proj": hidden}, 2 * hidden)
    yield from _norm("final_layernorm", "shared_head.norm", hidden)


def _attention(args: Args) -> Entries:
    hidden = args["hidden_size"]
    heads = args["num_attention_heads"]
    head = args["kv_channels"]
    groups = args["num_query_groups"]
    rows = {"self_attn.q_proj": heads * head, "self_attn.k_proj": groups * head, "self_attn.v_proj": groups * head}
    # Each group's queries, then its key and its value.
    yield from _linear("self_attention.linear_qkv", rows, hidden, args["add_qkv_bias"], turns=groups)
    yield from _linear(
        "self_attention.linear_proj", {"self_attn.o_proj": hidden}, heads * head, args["add_bias_linear"]
    )
    for part in "qk" if args["qk_layernorm"] else "":
        yield from _norm(f"self_attention.{part}_layernorm", f"self_attn.{part}_norm", head)
    if args["softmax_type"] == "learnable":
        yield "self_attention.core_attention.softmax_offset", Source({"self_attn.sinks": (heads,)})


def _latent_attention(args: Args) -> Entries:
    hidden = args["hidden_size"]
    heads = args["num_attention_heads"]
    rotated = args["qk_pos_emb_head_dim"]

    def linear(ours: str, theirs: str, rows: int, columns: int) -> Entries:
        return _linear(f"self_attention.{ours}", {f"self_attn.{theirs}": rows}, columns)

    queries = heads * (args["qk_head_dim"] + rotated)
    if rank := args["q_lora_rank"]:
        yield from linear("linear_q_down_proj", "q_a_proj", rank, hidden)
        yield from _norm("self_attention.q_layernorm", "self_attn.q_a_layernorm", rank)
        yield from linear("linear_q_up_proj", "q_b_proj", queries, rank)
    else:
        yield from linear("linear_q_proj", "q_proj", queries, hidden)
    rank = args["kv_lora_rank"]
    yield from linear("linear_kv_down_proj", "kv_a_proj_with_mqa", rank + rotated, hidden)
    yield from _norm("self_attention.kv_layernorm", "self_attn.kv_a_layernorm", rank)
    yield from linear("linear_kv_up_proj", "kv_b_proj", heads * (args["qk_head_dim"] + args["v_head_dim"]), rank)
    yield from linear("linear_proj", "o_proj", hidden, heads * args["v_head_dim"])


def _experts(args: Args, names: ExpertNames) -> Entries:
    hidden = args["hidden_size"]
    count = args["num_experts"]
    router = f"{names.block}.{names.router}"
    yield from _linear("mlp.router", {router: count}, hidden, args["add_bias_linear"])
    if args["moe_router_enable_expert_bias"]:
        yield "mlp.router.expert_bias", Source({f"{router}.{names.router_bias}": (count,)})
    for expert in range(count):
        yield from _mlp(args, f"mlp.experts.{expert}", names.of_expert(expert), args["moe_ffn_hidden_size"])
    if args["moe_shared_expert_gate"]:
        yield "mlp.shared_experts.gate_weight", Source({f"{names.block}.{names.shared_gate}.weight": (1, hidden)})
    if width := args["moe_shared_expert_intermediate_size"]:
        modules = [f"{names.block}.{names.shared}.{each}" for each in PROJECTIONS]
        yield from _mlp(args, "mlp.shared_experts", modules, width)


def _mlp(args: Args, ours: str, theirs: list[str], width: int) -> Entries:
    gate, up, down = theirs
    yield from _linear(f"{ours}.linear_fc1", {gate: width, up: width}, args["hidden_size"], args["add_bias_linear"])
    yield from _linear(f"{ours}.linear_fc2", {down: args["hidden_size"]}, width, args["add_bias_linear"])


def _linear(ours: str, rows: dict[str, int], columns: int, has_bias: bool = False, turns: int = 1) -> Entries:
    yield f"{ours}.weight", Source({f"{module}.weight": (size, columns) for module, size in rows.items()}, turns)
    if has_bias:
        yield f"{ours}.bias", Source({f"{module}.bias": (size,) for module, size in rows.items()}, turns)


def _norm(ours: str, theirs: str, size: int) -> Entries:
    yield f"{ours}.weight", Source({f"{theirs}.weight": (size,)})


def unstacked(stored: dict[str, Tiled], names: ExpertNames) -> dict[str, Tiled]:
    """With the per-expert keys that most published checkpoints have."""
    result: dict[str, Tiled] = {}
    for stored_key, tensor in stored.items():
        key = _respelt(stored_key, names.block, {theirs: own for own, theirs in names.renamed.items()})
        found = _experts_in(key, tensor, names) or {key.replace(f".{names.module}.", f".{names.block}."): tensor}
        if twice := [each for each in found if each in result]:
            raise RunError(f"The checkpoint has {some(twice)} twice, under different keys.")
        result |= found
    return result


def stacked(tensors: dict[str, Tiled], names: ExpertNames) -> dict[str, Tiled]:
    """The opposite of `unstacked`, under the names of transformers' own parameters, unless the family has `renamed`.

    Experts come in their order.
    """
    result = {}
    stacks: dict[str, list[Tiled]] = defaultdict(list)
    for key, tensor in tensors.items():
        if not (match := _OF_EXPERT.fullmatch(key)):
            result[key.replace(f".{names.block}.", f".{names.module}.")] = tensor
            continue
        layer, expert, kind = match.groups()
        gate, up, down = (f"{layer}{module}.{kind}" for module in names.of_expert(expert))
        end = "_bias" if kind == "bias" else ""
        if key == gate:
            stacks[f"{layer}{names.module}.experts.gate_up_proj{end}"].append(_joined([tensor, tensors[up]], names))
        elif key == down:
            stacks[f"{layer}{names.module}.experts.down_proj{end}"].append(_joined([tensor], names))
    result |= {key: stack(parts) for key, parts in stacks.items()}
    return {_respelt(key, names.module, names.renamed): tensor for key, tensor in result.items()}


def _respelt(key: str, block: str, spellings: Mapping[str, str]) -> str:
    start, dots, end = key.partition(f".{block}.")
    return start + dots + spellings.get(end, end)


def _experts_in(key: str, tensor: Tiled, names: ExpertNames) -> dict[str, Tiled]:
    """Nothing, if the tensor is no stack of experts."""
    if not (match := _STACK.fullmatch(key)):
        return {}
    layer, projection, bias = match.groups()
    count = 2 if projection == "gate_up_proj" else 1
    if len(tensor.shape) != (2 if bias else 3) or tensor.shape[-1 if names.is_interleaved else 1] % count:
        return {}
    found = {}
    for expert, own in enumerate(tensor.unbind()):
        gate, up, down = names.of_expert(expert)
        for module, part in zip((gate, up) if count == 2 else (down,), _parts(own, count, names), strict=True):
            found[f"{layer}{module}.{'bias' if bias else 'weight'}"] = part
    return found


def _parts(whole: Tiled, count: int, names: ExpertNames) -> list[Tiled]:
    if not names.is_interleaved:
        return whole.chunk(count)
    shape = (whole.shape[-1] // count, *whole.shape[:-1])

    def part(first: int) -> Tiled:
        return Tiled.lazy(shape, whole.dtype, lambda: whole.load()[..., first::count].t())

    return list(map(part, range(count)))


def _joined(parts: list[Tiled], names: ExpertNames) -> Tiled:
    if not names.is_interleaved:
        return cat(parts)
    rows, *columns = parts[0].shape

    def load() -> Tensor:
        return torch.stack([part.load().t() for part in parts], dim=-1).flatten(-2)

    return Tiled.lazy((*columns, rows * len(parts)), parts[0].dtype, load)
