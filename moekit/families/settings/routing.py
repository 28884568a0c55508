"""How tokens choose their experts, and what keeps the load even."""

from typing import Any

from moekit.families.fields import Fields
from moekit.families.settings import Args, Setting, number, opposite

_TYPE = "moe_router_load_balancing_type"
_COEFFICIENT = "moe_aux_loss_coeff"

# A softmax over the chosen logits is the whole softmax, normalised over the chosen.
SOFTMAX_OF_CHOSEN = {"moe_router_score_function": "softmax", "moe_router_pre_softmax": False}
SOFTMAX_OF_CHOSEN_OR_ALL = opposite("norm_topk_prob", "moe_router_pre_softmax")

SIGMOID_WITH_BIAS = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_dtype": "fp32",
}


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
    return {_TYPE: "aux_loss", _COEFFICIENT: fields.rate("router_aux_loss_coef")}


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
