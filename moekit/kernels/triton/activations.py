"""The named activations, inside a kernel."""

import triton
import triton.language as tl


@triton.jit
def activate(z: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`f(z)` and `f'(z)`, in fp32. A NaN stays a NaN, as in torch."""
    if NAME == "silu":
        gate = 1 / (1 + tl.exp(-z))
        return z * gate, gate * (1 + z * (1 - gate))
    elif NAME == "gelu":
        below = 0.5 * (1 + tl.erf(z * 0.7071067811865476))  # 1 / √2
        return z * below, below + z * tl.exp(-0.5 * z * z) * 0.3989422804014327  # 1 / √(2π)
    elif NAME == "relu":
        return tl.where(z < 0, 0.0, z), tl.where(z <= 0, 0.0, 1.0)
    else:
        tl.static_assert(NAME == "squared_relu")
        positive = tl.where(z < 0, 0.0, z)
        return positive * positive, 2 * positive
