"""The named activations, inside a kernel."""

import triton
import triton.language as tl

from moekit.kernels.activations import Activation


def constants(activation: Activation) -> dict[str, object]:
    """What a kernel needs to know of `activation`."""
    key, gated, clamp, offset = activation
    return {"ACTIVATION": key, "HALVES": 2 if gated else 1, "CLAMP": clamp, "OFFSET": offset}


@triton.jit
def activate(z: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`f(z)` and `f'(z)`, in fp32. A NaN stays a NaN, as in torch."""
    if NAME == "silu":
        gate = 1 / (1 + tl.exp(-z))
        return z * gate, gate * (1 + z * (1 - gate))
    elif NAME == "quick_gelu":
        gate = 1 / (1 + tl.exp(-1.702 * z))
        return z * gate, gate * (1 + 1.702 * z * (1 - gate))
    elif NAME == "gelu":
        below = 0.5 * (1 + tl.erf(z * 0.7071067811865476))  # 1 / √2
        return z * below, below + z * tl.exp(-0.5 * z * z) * 0.3989422804014327  # 1 / √(2π)
    elif NAME == "relu":
        return tl.where(z < 0, 0.0, z), tl.where(z <= 0, 0.0, 1.0)
    else:
        tl.static_assert(NAME == "squared_relu")
        positive = tl.where(z < 0, 0.0, z)
        return positive * positive, 2 * positive


@triton.jit
def activate_gated(
    gate: tl.tensor, up: tl.tensor, NAME: tl.constexpr, CLAMP: tl.constexpr, OFFSET: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A gated unit, and its derivatives by `gate` and by `up`."""
    if CLAMP is not None:
        gate_cut = gate > CLAMP
        up_cut = tl.abs(up) > CLAMP
        gate = tl.where(gate_cut, CLAMP, gate)
        up = tl.where(up_cut, tl.where(up < 0, -CLAMP, CLAMP), up)
    if OFFSET != 0:
        up += OFFSET
    opened, slope = activate(gate, NAME)
    by_gate = slope * up
    by_up = opened
    if CLAMP is not None:
        by_gate = tl.where(gate_cut, 0.0, by_gate)
        by_up = tl.where(up_cut, 0.0, by_up)
    return opened * up, by_gate, by_up
