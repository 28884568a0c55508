"""A tensor's name, and the ways in which Megatron's models spell it.

A name is the same in every layout and format, and has global ids:
`decoder.layers.3.mlp.experts.5.linear_fc1.weight`. A spelling is what the model itself calls the tensor, such as
`decoder.layers.3.mlp.experts.linear_fc1.weight5`. In the older, nested layout, slashes join the levels:
`language_model/encoder/layers.3.mlp.dense_h_to_4h.weight`.
"""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
VOCABULARY = (EMBEDDING, OUTPUT, "output_layer.bias")  # these have a row for each token
NESTED = "language_model/"
NESTED_HEAD = "word_embeddings_for_head/weight"
EXTRA_STATE = "._extra_state"

_LAYER = re.compile(r"^((?:(?:de|en)coder\.|language_model/(?:encoder|transformer)/)layers\.)(\d+)(?=\.)")
_EXPERT = re.compile(r"(\.(?:local_)?experts\.|\.experts\.linear_fc\d\.(?:weight|bias))(\d+)(?=\.|$)")
_FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.",
    "pre_mlp_layernorm.": "mlp.linear_fc1.",
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj.",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj.",
}
_FUSED_NORM = re.compile(rf"(.*\.)({'|'.join(map(re.escape, _FUSED_NORMS))})(weight|bias)")
_FROM_NESTED = (
    (r"^word_embeddings_for_head/", "output_layer."),
    (r"^language_model/(encoder|transformer)/", "decoder."),
    (r"^language_model/", ""),
    (r"/", "."),
    (r"^decoder\.final_norm\.", "decoder.final_layernorm."),
    (r"(?<=\d)\.input_norm\.", ".input_layernorm."),
    (r"(?<=\d)\.post_attention_(layer)?norm\.", ".pre_mlp_layernorm."),
    (r"(?<=\d)\.(self_)?attention\.query_key_value\.", ".self_attention.linear_qkv."),
    (r"(?<=\d)\.(self_)?attention\.dense\.", ".self_attention.linear_proj."),
    (r"\.dense_h_to_4h\.", ".linear_fc1."),
    (r"\.dense_4h_to_h\.", ".linear_fc2."),
)
_FROM_ANY = (
    (r"(\.experts)?\.local_experts\.", ".experts."),
    (r"\.experts\.(linear_fc\d\.(?:weight|bias))(\d+)$", r".experts.\2.\1"),
    (r"\.mtp_model_layer\.", ".transformer_layer."),
    *((re.escape(f".{linear}layer_norm_"), f".{norm}") for norm, linear in _FUSED_NORMS.items()),
)
# The order in which a GPTModel makes its modules, and each of those its tensors.
_MODULES = (
    *("embedding", "decoder", "mtp", "output_layer", "word_embeddings", "position_embeddings", "enorm", "hnorm"),
    *("eh_proj", "layers", "transformer_layer", "mtp_model_layer", "final_layernorm", "final_norm"),
    *("input_layernorm", "self_attention", "pre_mlp_layernorm", "mlp", "core_attention", "linear_proj", "linear_qkv"),
    *("linear_q_proj", "linear_q_down_proj", "linear_q_up_proj", "linear_kv_down_proj", "linear_kv_up_proj"),
    "q_layernorm",
    *("k_layernorm", "kv_layernorm", "router", "fc1_latent_proj", "fc2_norm", "fc2_latent_proj", "experts"),
    *("local_experts", "shared_experts", "gate_weight", "linear_fc1", "linear_fc2", "softmax_offset"),
    *("layer_norm_weight", "layer_norm_bias", "weight", "bias", "tid2eid", "expert_bias", "qb_bin_bounds", "qb_beta"),
)


@lru_cache(2**18)
def name_of(spelling: str) -> str:
    for pattern, replacement in (_FROM_NESTED if "/" in spelling else ()) + _FROM_ANY:
        spelling = re.sub(pattern, replacement, spelling)
    return spelling


@lru_cache(2**18)
def layer_of(name: str) -> int | None:
    return int(match[2]) if (match := _LAYER.match(name)) else None


@lru_cache(2**18)
def expert_of(name: str) -> int | None:
    return int(match[2]) if (match := _EXPERT.search(name)) else None


def of_experts(name: str) -> bool:
    """Whether expert parallelism shares the tensor out. One with no expert id holds all of a rank's experts."""
    return ".experts." in name


def has_latent_attention(names: Iterable[str]) -> bool:
    return any(name.endswith(".linear_kv_up_proj.weight") for name in names)


def renumber(name: str, layers: int, experts: int) -> str:
    """Adds to the ids in a name or a spelling."""
    for pattern, shift in ((_LAYER, layers), (_EXPERT, experts)):
        if shift and (match := pattern.search(name)):
            name = f"{name[: match.start(2)]}{int(match[2]) + shift}{name[match.end(2) :]}"
    return name


def fuse_norm(name: str, names: Collection[str], before_experts: bool) -> str:
    """A norm's name as a part of the linear layer that follows it, if that is among `names`."""
    if "layernorm." in name and (match := _FUSED_NORM.fullmatch(name)):
        layer, norm, kind = match.groups()
        has_experts = norm == "pre_mlp_layernorm." and f"{layer}self_attention.linear_qkv.weight" in names
        if f"{layer}{_FUSED_NORMS[norm]}weight" in names or (before_experts and has_experts):
            return f"{layer}{_FUSED_NORMS[norm]}layer_norm_{kind}"
    return name


def spell(name: str, names: Collection[str], transformer_engine: bool, grouped: bool) -> str:
    """As a Megatron-Core model with these `names` does."""
    if grouped:
        name = re.sub(r"\.experts\.(\d+)\.(linear_fc\d\.(?:weight|bias))$", r".experts.\2\1", name)
        name = re.sub(r"\.experts\.\d+\.(linear_fc\d\._extra_state)$", r".experts.\1", name)
    name = re.sub(r"\.experts\.(?=\d)", ".experts.local_experts.", name)
    return fuse_norm(name, names, before_experts=False) if transformer_engine else name


def place_in_gpt(spelling: str) -> tuple[int, ...] | None:
    """Sorts spellings as a GPTModel's parameters are. None if stock's has no such tensor."""
    spelling = re.sub(r"\.(weight|bias)(\d+)$", r".\2.\1", spelling)
    parts = spelling.split(".")
    if all(part.isdecimal() or part in _MODULES for part in parts):
        return tuple(int(part) if part.isdecimal() else _MODULES.index(part) for part in parts)
    return None


def experts_in_order(spellings: Iterable[str]) -> list[str]:
    """Moves the experts of later ranks up, to follow those of the first rank in the same module."""
    modules: dict[str, list[str]] = {}
    for spelling in spellings:
        match = _EXPERT.search(spelling)
        modules.setdefault(spelling[: match.start(2)].rpartition(".")[0] if match else spelling, []).append(spelling)
    return [each for module in modules.values() for each in sorted(module, key=lambda each: expert_of(each) or 0)]


def some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
