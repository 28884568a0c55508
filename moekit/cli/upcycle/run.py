"""Upcycling from end to end: check everything, plan every tensor, and only then write."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.utils import disable_progress_bars
from rich.filesize import decimal

from moekit.checkpoint.files.folders import CONFIG_FILE
from moekit.checkpoint.files.safetensors import INDEX_FILE, SINGLE_FILE, read_index, read_tensors, write_tensors
from moekit.checkpoint.formats.hf_companions import COMPANIONS
from moekit.checkpoint.formats.hub import download, download_weights
from moekit.checkpoint.model.tiled import Tiled
from moekit.cli.upcycle.configs import dense_config, moe_config
from moekit.cli.upcycle.tensors import Upcycler, is_recomputed, match_config
from moekit.cli.upcycle.tokenizer import check_no_tokenizer_code, settle_tokenizer
from moekit.conversion.recipe import Recipe, choose_layers
from moekit.families.fields import check_expert_count
from moekit.io.console import print_notes, progress_bar
from moekit.io.messages import RunError
from moekit.io.staging import check_target, leftover_note, leftovers, staged_folder
from moekit.io.text_files import read_json_object

_ADAPTER_FILE = "adapter_config.json"
_FLAGS = {
    "num_experts": "--experts",
    "top_k": "--top-k",
    "granularity": "--granularity",
    "shared_expert_size": "--shared-expert-size",
}


def make_recipe(experts: int, top_k: int, granularity: int, shared_expert_size: int | None) -> Recipe:
    with _naming_flags():
        recipe = Recipe(
            num_experts=experts, top_k=top_k, granularity=granularity, shared_expert_size=shared_expert_size
        )
    if top_k % granularity:
        raise RunError(
            f"--top-k {top_k} must be a multiple of --granularity {granularity}, or the logits would change."
        )
    return recipe


def upcycle_checkpoint(
    model: str, out: Path, recipe: Recipe, layers: Iterable[int] | None, seed: int, max_shard_bytes: int
) -> str:
    """Returns a line that says what was written."""
    check_target(out)
    with disable_progress_bars():
        source = _fetch_config(model)
    if out.resolve().is_relative_to(source.resolve()):
        raise RunError(f"{out} is inside the model's folder, which is never written. Name a place outside it.")

    fields = read_json_object(source / CONFIG_FILE)
    dense = dense_config(fields, source / CONFIG_FILE)
    with _naming_flags():
        chosen = choose_layers(layers, dense.num_hidden_layers)
        config = moe_config(fields, dense, recipe, chosen)
    check_expert_count(recipe.num_experts, len(chosen), "The new model")
    if not Path(model).is_dir():  # only what is read: a repository often has its weights in several formats
        download(model, COMPANIONS, source.name)
        download_weights(model, source)
    check_no_tokenizer_code(source)
    companions = [path for pattern in COMPANIONS for path in source.glob(pattern) if not path.is_dir()]
    stored = read_tensors(source)
    before = match_config(stored, dense)
    after = Upcycler(dense, recipe, seed).tensors(before, chosen)
    nbytes = sum(tensor.nbytes for tensor in after.values())

    print_notes(_cautions(recipe, out))
    print_notes(_left_behind(source, companions, stored))
    with staged_folder(out, nbytes) as folder:
        (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        for path in companions:
            target = folder / path.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
        print_notes(settle_tokenizer(folder, dense, model))
        with progress_bar("Writing", nbytes) as advance:
            write_tensors(folder, after, max_shard_bytes, advance)
    return (
        f"Wrote {out}: a {config['architectures'][0]} of {decimal(nbytes)}, "
        f"with top-{recipe.k} of {recipe.num_experts} experts in {len(chosen)} of {dense.num_hidden_layers} layers. "
        f"{_parameters(before):,} parameters became {_parameters(after):,}."
    )


@contextmanager
def _naming_flags() -> Iterator[None]:
    """The checks that `moefy` shares name its keyword arguments."""
    try:
        yield
    except ValueError as error:
        raise RunError(re.sub(rf"\b({'|'.join(_FLAGS)})=", lambda name: f"{_FLAGS[name[1]]} ", str(error))) from None


def _fetch_config(model: str) -> Path:
    """The folder, with no weights downloaded yet, so that a refusal comes before gigabytes do."""
    if Path(model).is_file():
        raise RunError(f"{model} is a file. Name the model's folder, which holds its {CONFIG_FILE}.")
    folder = Path(model) if Path(model).is_dir() else download(model, [CONFIG_FILE, _ADAPTER_FILE])
    if (folder / _ADAPTER_FILE).exists():
        raise RunError(f"{model} holds a PEFT adapter ({_ADAPTER_FILE}). Merge that into the weights first.")
    if not (folder / CONFIG_FILE).exists():
        raise RunError(f"{model} has no {CONFIG_FILE}, so it is not a transformers checkpoint.")
    return folder


def _cautions(recipe: Recipe, out: Path) -> Iterator[str]:
    if recipe.k == 1:
        yield "With --top-k 1 every routing weight is 1, so only the balance loss will train the routers."
    if recipe.granularity > 1:
        yield "With --granularity, load the result in fp32 to keep the logits: in 16 bits, router scores often tie."
    if recipe.granularity.bit_count() > 1:
        yield f"Down projections are multiplied by {recipe.granularity} and rounded. A power of two would be exact."
    yield from map(leftover_note, leftovers(out))


def _left_behind(source: Path, companions: list[Path], stored: dict[str, Tiled]) -> Iterator[str]:
    if count := sum(map(is_recomputed, stored)):
        yield f"Left out {count} rotary_emb.inv_freq tensors, which transformers works out from the config."
    weights = [SINGLE_FILE] if (source / SINGLE_FILE).exists() else [INDEX_FILE, *read_index(source)]
    used = {CONFIG_FILE, *weights, *(path.relative_to(source).parts[0] for path in companions)}
    if names := sorted(path.name for path in source.iterdir() if path.name not in used and path.name[0] != "."):
        yield f"Not copied: {', '.join(names)}."


def _parameters(tensors: dict[str, Tiled]) -> int:
    return sum(tensor.numel for tensor in tensors.values())
