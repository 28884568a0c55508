"""The rows that pad a vocabulary, whose number Megatron works out from the TP size."""

from collections.abc import Mapping
from typing import Any

from moekit.io.messages import RunError


def padded_size(tokens: int, args: Mapping[str, Any], tp: int) -> int:
    multiple = (args.get("make_vocab_size_divisible_by") or 1) * tp
    return -(-tokens // multiple) * multiple


def repadded_size(rows: int, args: Mapping[str, Any], old_tp: int, tp: int) -> int:
    """How many rows Megatron builds at `tp`, if it built `rows` at `old_tp`."""
    tokens = args.get("vocab_size")
    divisor = args.get("make_vocab_size_divisible_by")
    if tp == old_tp:
        return rows
    if tokens and padded_size(tokens, args, old_tp) == rows:
        return padded_size(tokens, args, tp) if divisor or rows % tp else rows
    if not divisor or rows % (divisor * old_tp):  # something else chose the size
        return rows
    fewest = rows - divisor * old_tp + 1
    if padded_size(fewest, args, tp) != padded_size(rows, args, tp):
        raise RunError(
            f"The vocabulary's padding at TP {tp} depends on its true size, which is from {fewest} to {rows}. Give it "
            "as --arg vocab_size=N."
        )
    return padded_size(rows, args, tp)
