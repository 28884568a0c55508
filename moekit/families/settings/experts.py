"""The experts: how many, how wide and in which layers, how tokens choose them, and what keeps the load even."""

from typing import Any

from moekit.families.fields import Args, Fields, Setting, number, opposite, rate

_TYPE = "moe_router_load_balancing_type"
_COEFFICIENT = "moe_aux_loss_coeff"

# A softmax over the chosen logits is the whole softmax, normalised over the chosen.
SOFTMAX_OF_CHOSEN = {"moe_router_score_function": "softmax", "moe_router_pre_softmax": False}
SOFTMAX_OF_CHOSEN_OR_ALL = opposite("norm_topk_prob", "moe_router_pre_softmax")
JITTER = rate("router_jitter_noise", "moe_input_jitter_eps", off=None)

SIGMOID_WITH_BIAS = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_dtype": "fp32",
}


def experts(count_field: str, width_field: str) -> Setting:
    """Whatever a family calls the count, transformers also knows it as num_local_experts."""

    def read(fields: Fields) -> dict[str, Any]:
        count = fields.count("num_local_experts" if count_field not in fields else count_field)
        top_k = fields.count("num_experts_per_tok")
        if top_k > count:
            raise fields.refusal("num_experts_per_tok", f"there are only {count} experts")
        return {
            "num_experts": count,
            "moe_ffn_hidden_size": fields.count(width_field),
            "moe_router_topk": top_k,
            "moe_layer_freq": 1,
        }

    def write(args: Args) -> dict[str, Any]:
        return {
            count_field: args["num_experts"],
            width_field: args["moe_ffn_hidden_size"],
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


def _read_groups(fields: Fields) -> dict[str, Any]:
    top_k = fields.count("num_experts_per_tok")
    if fields.flag("norm_topk_prob") != (top_k > 1):
        raise fields.refusal("norm_topk_prob", "Megatron normalises sigmoid scores whenever it chooses more than one")
    groups = fields.count("n_group", 1)
    chosen = fields.count("topk_group", 1)
    if chosen >= groups:
        return {}
    if top_k // chosen != 2:
        raise fields.refusal(
            "topk_group",
            f"transformers scores a group by its best 2 experts, and Megatron by its best {top_k} // {chosen} "
            "(moe_router_topk // moe_router_group_topk)",
        )
    return {"moe_router_num_groups": groups, "moe_router_group_topk": chosen}


def _write_groups(args: Args) -> dict[str, Any]:
    return {
        "norm_topk_prob": args["moe_router_topk"] > 1,
        "n_group": args["moe_router_num_groups"] or 1,
        "topk_group": args["moe_router_group_topk"] or 1,
    }


SCALED_CHOICE_AMONG_GROUPS = (
    Setting(_read_groups, _write_groups),
    number("routed_scaling_factor", "moe_router_topk_scaling_factor"),
)


def _read_balance(fields: Fields) -> dict[str, Any]:
    coefficient = fields.rate("router_aux_loss_coef") if "router_aux_loss_coef" in fields else 0.001  # in all families
    return {_TYPE: "aux_loss", _COEFFICIENT: coefficient}


def _write_balance(args: Args) -> dict[str, Any]:
    return {"router_aux_loss_coef": _coefficient(args)} if _COEFFICIENT in args else {}


BALANCE_LOSS = Setting(_read_balance, _write_balance)


def _read_alpha(fields: Fields) -> dict[str, Any]:
    if not (coefficient := fields.rate("aux_loss_alpha")):
        return {_TYPE: "none"}
    return {_TYPE: "seq_aux_loss" if fields.get("seq_aux", True) else "aux_loss", _COEFFICIENT: coefficient}


def _write_alpha(args: Args) -> dict[str, Any]:
    coefficient = _coefficient(args)
    return {"aux_loss_alpha": coefficient, "seq_aux": "seq_aux_loss" in args.get(_TYPE, "")} if coefficient else {}


SEQUENCE_BALANCE_LOSS = Setting(_read_alpha, _write_alpha)


def _coefficient(args: Args) -> float:
    """Of the first balance loss. Megatron can have several."""
    coefficient = args.get(_COEFFICIENT) or 0.0
    if args.get(_TYPE) in ("none", ["none"]):
        return 0.0
    return coefficient[0] if isinstance(coefficient, list) else coefficient
