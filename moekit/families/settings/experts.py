"""The experts: how many, how wide, and in which layers."""

from typing import Any

from moekit.families.fields import Fields
from moekit.families.settings import Args, Setting


def experts(number: str, width: str) -> Setting:
    """Takes the fields for their `number` and `width`. transformers also knows the first as num_local_experts."""

    def read(fields: Fields) -> dict[str, Any]:
        count = fields.count("num_local_experts" if number not in fields else number)
        top_k = fields.count("num_experts_per_tok")
        if top_k > count:
            raise fields.refusal("num_experts_per_tok", f"there are only {count} experts")
        return {
            "num_experts": count,
            "moe_ffn_hidden_size": fields.count(width),
            "moe_router_topk": top_k,
            "moe_layer_freq": 1,
        }

    def write(args: Args) -> dict[str, Any]:
        return {
            number: args["num_experts"],
            width: args["moe_ffn_hidden_size"],
            "num_experts_per_tok": args["moe_router_topk"],
        }

    return Setting(read, write)


def _layer_pattern(fields: Fields, name: str, is_sparse: list[bool]) -> dict[str, Any]:
    if not any(is_sparse):
        raise fields.refusal(name, "that leaves no layer with experts")
    return {"moe_layer_freq": 1 if all(is_sparse) else list(map(int, is_sparse))}


def _read_listed(fields: Fields) -> dict[str, Any]:
    step = fields.count("decoder_sparse_step", 1)
    dense = fields.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise fields.wrong_kind("mlp_only_layers", "a list")
    is_sparse = [layer not in dense and (layer + 1) % step == 0 for layer in range(fields.count("num_hidden_layers"))]
    return _layer_pattern(fields, "mlp_only_layers" if dense else "decoder_sparse_step", is_sparse)


def _write_listed(args: Args) -> dict[str, Any]:
    return {"mlp_only_layers": [layer for layer, is_sparse in enumerate(args["moe_layer_freq"]) if not is_sparse]}


LISTED_LAYERS_ARE_DENSE = Setting(_read_listed, _write_listed)


def _read_first(fields: Fields) -> dict[str, Any]:
    dense = fields.count("first_k_dense_replace", least=0)
    is_sparse = [layer >= dense for layer in range(fields.count("num_hidden_layers"))]
    return _layer_pattern(fields, "first_k_dense_replace", is_sparse)


def _write_first(args: Args) -> dict[str, Any]:
    return {"first_k_dense_replace": args["moe_layer_freq"].index(1)}


FIRST_LAYERS_ARE_DENSE = Setting(_read_first, _write_first)


def _read_gated(fields: Fields) -> dict[str, Any]:
    width = fields.count("shared_expert_intermediate_size", least=0)
    return {"moe_shared_expert_intermediate_size": width or None, "moe_shared_expert_gate": width > 0}


def _write_gated(args: Args) -> dict[str, Any]:
    return {"shared_expert_intermediate_size": args["moe_shared_expert_intermediate_size"] or 0}


GATED_SHARED_EXPERT = Setting(_read_gated, _write_gated)


def _read_shared(fields: Fields) -> dict[str, Any]:
    width = fields.count("n_shared_experts", 0, least=0) * fields.count("moe_intermediate_size")
    return {"moe_shared_expert_intermediate_size": width or None}


def _write_shared(args: Args) -> dict[str, Any]:
    return {"n_shared_experts": (args["moe_shared_expert_intermediate_size"] or 0) // args["moe_ffn_hidden_size"]}


SHARED_EXPERTS = Setting(_read_shared, _write_shared)  # each as wide as a routed one, and stored as one MLP
