"""Which MoE family holds each dense one, and what it calls its tensors."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    name: str  # as transformers' classes begin
    model_type: str
    block: str  # a layer's MoE, as the tensors on disk name it
    projections: tuple[str, str, str]  # an expert's gate, up and down


PROJECTIONS = ("gate_proj", "up_proj", "down_proj")  # of every dense family

MIXTRAL = Family("Mixtral", "mixtral", "block_sparse_moe", ("w1", "w3", "w2"))
QWEN2_MOE = Family("Qwen2Moe", "qwen2_moe", "mlp", PROJECTIONS)
QWEN3_MOE = Family("Qwen3Moe", "qwen3_moe", "mlp", PROJECTIONS)

FAMILIES = {"llama": MIXTRAL, "mistral": MIXTRAL, "qwen2": QWEN2_MOE, "qwen3": QWEN3_MOE}
