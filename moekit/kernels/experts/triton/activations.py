"""The named activations, inside a kernel."""

import triton
import triton.language as tl

from moekit.kernels.experts.activations import Activation


def constants(activation: Activation) -> dict[str, object]:
    """What a kernel needs to know of `activation`."""
    return {
        "ACTIVATION": activation.key,
        "HALVES": 2 if activation.gated else 1,
        "CLAMP": activation.clamp,
        "OFFSET": activation.offset,
        "TANH_CLAMP": activation.tanh_clamp,
        "TANH_CLAMP_UP": activation.tanh_clamp_up,
        "INTERLEAVE": activation.interleave,
    }


@triton.jit
def activate(z: tl.tensor, NAME: tl.constexpr, TANH_CLAMP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A unit with no gate, and its derivative."""
    if TANH_CLAMP is None:
        return _function(z, NAME)
    else:
        clamped, clamp_slope = _soft_clamp(z, TANH_CLAMP)
        a, slope = _function(clamped, NAME)
        return a, slope * clamp_slope


@triton.jit
def _soft_clamp(z: tl.tensor, SCALE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`SCALE * tanh(z / SCALE)` and its derivative. Near zero the exponential would cancel, so a series serves."""
    u = z * (1 / SCALE)
    square = u * u
    series = u * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315))))
    tanh = tl.where(square < 0.04, series, 1 - 2 / (1 + tl.exp(2 * u)))
    return SCALE * tanh, 1 - tanh * tanh


@triton.jit
def _function(z: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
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
    elif NAME == "tanh_gelu":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        gate = 1 / (1 + tl.exp(-1.5957691216057308 * z * (1 + 0.044715 * z * z)))  # 2·√(2/π)
        return z * gate, gate * (1 + z * (1 - gate) * 1.5957691216057308 * (1 + 3 * 0.044715 * z * z))
    elif NAME == "relu":
        return tl.where(z < 0, 0.0, z), tl.where(z <= 0, 0.0, 1.0)
    else:
        tl.static_assert(NAME == "squared_relu")
        positive = tl.where(z < 0, 0.0, z)
        return positive * positive, 2 * positive


@triton.jit
def activate_gated(
    gate: tl.tensor,
    up: tl.tensor,
    NAME: tl.constexpr,
    CLAMP: tl.constexpr,
    OFFSET: tl.constexpr,
    TANH_CLAMP: tl.constexpr,
    TANH_CLAMP_UP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A gated unit, and its derivatives by `gate` and by `up`."""
    if CLAMP is not None:
        gate_cut = gate > CLAMP
        up_cut = tl.abs(up) > CLAMP
        gate = tl.where(gate_cut, CLAMP, gate)
        up = tl.where(up_cut, tl.where(up < 0, -CLAMP, CLAMP), up)
    if TANH_CLAMP_UP is not None:
        up, up_slope = _soft_clamp(up, TANH_CLAMP_UP)
    if OFFSET != 0:
        up += OFFSET
    if TANH_CLAMP is None:
        opened, slope = _function(gate, NAME)
    else:
        clamped, clamp_slope = _soft_clamp(gate, TANH_CLAMP)
        sigmoid = 1 / (1 + tl.exp(-gate))
        opened = clamped * sigmoid
        slope = sigmoid * (clamp_slope + clamped * (1 - sigmoid))
    by_gate = slope * up
    by_up = opened
    if TANH_CLAMP_UP is not None:
        by_up *= up_slope
    if CLAMP is not None:
        by_gate = tl.where(gate_cut, 0.0, by_gate)
        by_up = tl.where(up_cut, 0.0, by_up)
    return opened * up, by_gate, by_up
