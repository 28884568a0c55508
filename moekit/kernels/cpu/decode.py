"""One token, with nothing kept for backward. It needs no sort, no gather and no scatter."""

import torch
from torch import Tensor

from moekit.kernels.activations import Activation, working_dtype
from moekit.kernels.cpu.gemm import elementwise_dtype, gemm_dtype, matmul
from moekit.kernels.operands import ExpertWeights


def forward(x: Tensor, ids: list[int], weights: Tensor, experts: ExpertWeights, activation: Activation) -> Tensor:
    """`x` [1, H], its k `ids`, none of which is -1, and `weights` [1, k] -> [1, H]."""
    weight1, weight2, bias1, bias2 = experts
    dtype = gemm_dtype(x)
    token = x.to(dtype)
    scale = weights.T.to(elementwise_dtype(dtype))
    z = torch.cat([matmul(token, weight1[expert].T) for expert in ids]).to(x.dtype)
    if bias1 is not None:
        z += torch.stack([bias1[expert] for expert in ids])
    scaled = activation(z, scale.dtype).mul_(scale).to(dtype).chunk(len(ids))
    rows = torch.cat([matmul(row, weight2[expert].T) for row, expert in zip(scaled, ids, strict=True)])
    if bias2 is not None:
        rows = rows.to(working_dtype(dtype)).addcmul_(scale, torch.stack([bias2[expert] for expert in ids]))
    return rows.sum(0, keepdim=True).to(x.dtype)  # which torch adds up in at least fp32
