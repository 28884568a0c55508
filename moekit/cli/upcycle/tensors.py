"""The MoE's tensors, each as a way to make it from the dense ones. Nothing here reads a weight until it is asked to."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig

from moekit.checkpoint.model.names import some
from moekit.checkpoint.model.tiled import Tiled
from moekit.conversion.recipe import MLPWeights, Recipe, expert_from, router_rows
from moekit.families import UPCYCLED
from moekit.families.family import PROJECTIONS
from moekit.io.messages import RunError

Named = Iterator[tuple[str, Tiled]]

_TIED = {"model.embed_tokens.weight", "lm_head.weight"}


def is_recomputed(name: str) -> bool:
    """Old checkpoints hold the rotary frequencies, which transformers ignores and works out from the config."""
    return name.endswith("rotary_emb.inv_freq")


def match_config(stored: dict[str, Tiled], dense: PreTrainedConfig) -> dict[str, Tiled]:
    """The stored tensors in the model's order, once they are shown to be just those that the config describes."""
    if dense.num_hidden_layers > len(stored):  # building that many would take long, even with no weights
        raise RunError(f"config.json has {dense.num_hidden_layers:,} layers, but there are only {len(stored)} tensors.")
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(dense, trust_remote_code=False)
    except Exception as error:  # such as a KeyError, for an unknown activation
        raise RunError(f"transformers cannot build a model from config.json: {error!r}") from None
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    optional = _TIED if dense.tie_word_embeddings and _TIED & stored.keys() else set()
    if unknown := [name for name in stored if name not in shapes and not is_recomputed(name)]:
        raise RunError(f"The checkpoint holds {some(unknown)}, for which its config.json has no place.")
    if missing := shapes.keys() - stored.keys() - optional:
        raise RunError(f"The checkpoint lacks {some(missing)}, which its config.json calls for.")
    tensors = {name: stored[name] for name in shapes if name in stored}
    for name, tensor in tensors.items():
        if not tensor.dtype.is_floating_point:
            raise RunError(f"{name} is {tensor.dtype}. Quantised weights cannot be cut into experts.")
        if tensor.shape != shapes[name]:
            raise RunError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shapes[name])}.")
    return tensors


@dataclass(frozen=True)
class Upcycler:
    dense: PreTrainedConfig
    recipe: Recipe
    seed: int

    def tensors(self, source: dict[str, Tiled], layers: list[int]) -> dict[str, Tiled]:
        """`source`, with an MoE in the place of each MLP of `layers`."""
        mlps = {f"model.layers.{layer}.mlp": layer for layer in layers}
        result = {}
        for name, tensor in source.items():
            mlp, _, projection = name.removesuffix(".weight").rpartition(".")
            if mlp not in mlps:
                result[name] = tensor
            elif projection == PROJECTIONS[0]:
                result.update(self._block(mlps[mlp], *(source[f"{mlp}.{each}.weight"] for each in PROJECTIONS)))
        return result

    def _block(self, layer: int, gate: Tiled, up: Tiled, down: Tiled) -> Named:
        names = UPCYCLED[self.dense.model_type].experts
        assert names is not None
        recipe = self.recipe
        hidden = self.dense.hidden_size
        block = f"model.layers.{layer}.{names.block}"
        width = recipe.width(self.dense.intermediate_size)

        def cut(first: Tiled, expert: int, part: str) -> Tensor:
            return getattr(expert_from(MLPWeights(first.load(), down.load()), expert, recipe.granularity), part)

        name, drawn = self._drawn(f"{block}.{names.router}.weight", (recipe.num_experts, hidden), gate.dtype)
        yield name, Tiled.lazy(drawn.shape, drawn.dtype, lambda: router_rows(drawn.load(), recipe))
        for expert in range(recipe.num_experts):
            gate_name, up_name, down_name = (f"{block}.experts.{expert}.{each}.weight" for each in names.projections)
            yield gate_name, Tiled.lazy((width, hidden), gate.dtype, partial(cut, gate, expert, "weight1"))
            yield up_name, Tiled.lazy((width, hidden), up.dtype, partial(cut, up, expert, "weight1"))
            yield down_name, Tiled.lazy((hidden, width), down.dtype, partial(cut, gate, expert, "weight2"))
        if names.shared:
            shared = f"{block}.{names.shared}"
            size = recipe.shared_expert_size or 0
            if names.shared_gate:
                yield self._drawn(f"{block}.{names.shared_gate}.weight", (1, hidden), gate.dtype)
            yield self._drawn(f"{shared}.gate_proj.weight", (size, hidden), gate.dtype)
            yield self._drawn(f"{shared}.up_proj.weight", (size, hidden), gate.dtype)
            yield f"{shared}.down_proj.weight", Tiled((hidden, size), gate.dtype)  # zero, so it adds nothing at first

    def _drawn(self, name: str, shape: tuple[int, int], dtype: torch.dtype) -> tuple[str, Tiled]:
        """Seeded by its name, so that it does not depend on what else is drawn, or when."""

        def draw() -> Tensor:
            generator = torch.Generator().manual_seed(zlib.crc32(f"{self.seed} {name}".encode()))
            return (torch.randn(shape, generator=generator) * (self.dense.initializer_range or 0.02)).to(dtype)

        return name, Tiled.lazy(shape, dtype, draw)
