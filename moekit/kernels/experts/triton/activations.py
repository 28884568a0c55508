"""The named activations, inside a kernel."""

import triton
import triton.language as tl


@triton.jit
def activate(first: tl.tensor, second: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A in fp32, and its derivatives by the gate and the up units. Without a gate, `second` is not read."""
    if C.halves == 2:
        return _gated(first.to(tl.float32), second.to(tl.float32), C)
    elif C.tanh_clamp is None:
        a, slope = _function(first.to(tl.float32), C.key)
        return a, slope, slope
    else:
        clamped, clamp_slope = _soft_clamp(first.to(tl.float32), C.tanh_clamp)
        a, slope = _function(clamped, C.key)
        slope *= clamp_slope
        return a, slope, slope


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    if C.clamp is not None:
        gate_cut = gate > C.clamp
        up_cut = tl.abs(up) > C.clamp
        gate = tl.where(gate_cut, C.clamp, gate)
        up = tl.where(up_cut, tl.where(up < 0, -C.clamp, C.clamp), up)
    if C.tanh_clamp_up is not None:
        up, up_slope = _soft_clamp(up, C.tanh_clamp_up)
    if C.offset != 0:
        up += C.offset
    if C.tanh_clamp is None:
        opened, slope = _function(gate, C.key)
    else:
        clamped, clamp_slope = _soft_clamp(gate, C.tanh_clamp)
        sigmoid = 1 / (1 + tl.exp(-gate))
        opened = clamped * sigmoid
        slope = sigmoid * (clamp_slope + clamped * (1 - sigmoid))
    by_gate = slope * up
    by_up = opened
    if C.tanh_clamp_up is not None:
        by_up *= up_slope
    if C.clamp is not None:
        by_gate = tl.where(gate_cut, 0.0, by_gate)
        by_up = tl.where(up_cut, 0.0, by_up)
    return opened * up, by_gate, by_up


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
