"""A converted model on disk: safetensors with all the experts, and config.json with the MoE settings."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moekit.checkpoint.files.safetensors import SINGLE_FILE, read_tensors, write_file
from moekit.checkpoint.formats.hub import download
from moekit.checkpoint.model.tiled import Tiled
from moekit.config import MoEConfig
from moekit.conversion.converted import ConvertedMLP
from moekit.conversion.mlps import Site
from moekit.conversion.moefy import config_for, dense_sites, install
from moekit.conversion.settings import FUSIONS_KEY, KEY, NOTICE, parse_settings, record_settings, settings_of
from moekit.distributed.agreement import on_device, on_first_rank
from moekit.distributed.initialization import reseeded
from moekit.families.fields import check_config_counts
from moekit.io.messages import as_value_error
from moekit.io.text_files import read_json_object, write_whole
from moekit.router.router import Router
from moekit.transformers_internals import FROM_CONFIG, HAS_ADAPTER, IGNORED_ON_LOAD, KEPT_IN_FP32

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


def save_moefied(model: nn.Module, folder: str | os.PathLike, **options: Any) -> None:
    """Write a model that `moefy` converted. `options` go to a transformers model's `save_pretrained`.

    Under torch.distributed, call it on every rank: rank 0 gathers its group's experts, and writes.
    """
    layers = [module for module in model.modules() if isinstance(module, ConvertedMLP)]
    if not layers:
        raise ValueError(f"This {type(model).__name__} has no layer that moefy made.")

    spread = {layer: group for layer in layers if (group := layer.token_dispatcher.group) is not None}
    whole: dict[Tensor, Tensor] = {}
    for layer, group in spread.items():
        if 0 in dist.get_process_group_ranks(group):
            whole |= {parameter: _gathered(parameter, group) for parameter in layer.experts.parameters()}
    record_settings(model)
    names = {tensor: name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    state = {name: whole.get(tensor, tensor).detach() for tensor, name in reversed(names.items())}
    if spread:
        with on_device(next(layers[0].parameters()).device):
            on_first_rank(lambda: write_model(model, Path(folder), state, options))
    elif not dist.is_initialized() or dist.get_rank() == 0:
        write_model(model, Path(folder), state, options)


def _gathered(experts: Tensor, group: ProcessGroup) -> Tensor:
    parts = [torch.empty_like(experts) for _ in range(group.size())] if dist.get_rank() == 0 else None
    dist.gather(experts.detach(), parts, dst=0, group=group)
    return torch.cat([part.cpu() for part in parts]) if parts else experts


def write_model(model: nn.Module, folder: Path, state: dict[str, Tensor], options: dict[str, Any]) -> None:
    """`state` has every tensor whole, and a tied one only under its first name."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file, and not a folder.")
    if save_pretrained := getattr(type(model), "save_pretrained", None):
        save_pretrained(model, folder, state_dict=state, **options)
        return
    if options:
        raise ValueError(f"{min(options)} is an option only for transformers' models.")
    path = folder / "config.json"
    config = (read_json_object(path) if path.exists() else {}) | {KEY: settings_of(model)}
    folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / SINGLE_FILE, {name: tensor.contiguous() for name, tensor in state.items()})
    write_whole(path, json.dumps(config, indent=2) + "\n")


def load_moefied(
    source: str | os.PathLike,
    model: nn.Module | type[nn.Module] | None = None,
    *,
    gate: type[Router] | None = None,
    ep_group: ProcessGroup | None = None,
    **options: Any,
) -> Any:
    """Read what `save_moefied`, `save_pretrained` or `Trainer` wrote. Each rank reads only its own experts.

    Args:
        source: a folder, or a transformers model's name on the hub.
        model: a dense model to convert and fill. A transformers model needs none, or takes a class for another head.
        gate: your own `Router` subclass, if the model has one.
        options: for transformers' `from_pretrained`, such as `dtype`.
    """
    if isinstance(model, nn.Module) and options:
        raise ValueError(f"{min(options)} is an option of from_pretrained, and this model is built already.")
    wants_report = options.pop("output_loading_info", False)
    with as_value_error():
        folder = local_folder(source, options)
        config = read_json_object(folder / "config.json")
        check_config_counts(config, folder / "config.json")
        settings = parse_settings(config.get(KEY), source, gate)
        stored = read_tensors(folder)

    saved_values = sum(tensor.numel for tensor in stored.values())

    def load_layer(site: Site) -> ConvertedMLP:
        own = settings[site.index]
        layer_config = config_for(site, own.config)
        _check_size(layer_config, saved_values)
        with reseeded(0, site.device), site.device:
            layer = ConvertedMLP(layer_config, own.gate, site.dense.dropout, ep_group)
        _fill_layer(layer, site, stored)
        return layer

    if isinstance(model, nn.Module):
        layers = {site: load_layer(site) for site in dense_sites(model, settings)}
        _load_the_rest(model, list(layers), stored)
        install(model, layers)
        return model
    model, sites, report = _load_without_mlps(folder, config, model, list(settings), options)
    install(model, {site: load_layer(site) for site in sites})
    return (model.eval(), report) if wants_report else model.eval()


def _check_size(config: MoEConfig, saved_values: int) -> None:
    """A layer is given its memory before its shapes can be compared with the saved ones."""
    names = ("num_moe_experts", "moe_ffn_hidden_size", "moe_shared_expert_intermediate_size")
    sizes = {name: size for name in names if isinstance(size := getattr(config, name), int)}
    experts, width, shared_width = (sizes.get(name, 1) for name in names)
    if config.hidden_size * max(experts * width, shared_width) > saved_values:
        asked = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise ValueError(f"config.json has {asked}, which is more than all the {saved_values:,} saved values.")


@torch.no_grad()
def _fill_layer(layer: ConvertedMLP, site: Site, stored: dict[str, Tiled]) -> None:
    """Takes the layer's tensors out of `stored`."""
    prefix = next((each for each in _stored_prefixes(site) if f"{each}router.weight" in stored), f"{site.name}.")
    count = layer.spec.num_experts
    own = layer.experts.placement.local_experts
    for name, tensor in layer.state_dict(keep_vars=True).items():
        is_expert = name.startswith("experts.")
        value = take_tensor(stored, prefix + name, (count, *tensor.shape[1:]) if is_expert else tensor.shape).load()
        tensor.copy_(value[own.start : own.stop] if is_expert else value)
    _check_none_left([name for name in stored if name.startswith(prefix)])


@torch.no_grad()
def _load_the_rest(model: nn.Module, sites: list[Site], stored: dict[str, Tiled]) -> None:
    """Checks every name and shape before it changes anything."""
    gone = tuple(f"{path}." for site in sites for path in (*site.paths, *site.down_paths))
    names: dict[Tensor, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not name.startswith(gone):
            names.setdefault(tensor, []).append(name)
    values = {}
    for tensor, aliases in names.items():
        if tensor.is_meta:
            raise ValueError(f"{aliases[0]} is on the meta device, so nothing can be loaded into it.")
        for name in [name for name in aliases if name in stored] or aliases[:1]:
            values[tensor] = take_tensor(stored, name, tensor.shape)
    _check_none_left(list(stored))
    for tensor, value in values.items():
        tensor.copy_(value.load())


def take_tensor(stored: dict[str, Tiled], name: str, shape: tuple[int, ...]) -> Tiled:
    if name not in stored:
        raise ValueError(f"The saved model lacks {name}.")
    if stored[name].shape != tuple(shape):
        raise ValueError(f"The saved {name} is {list(stored[name].shape)}, but the model's is {list(shape)}.")
    return stored.pop(name)


def _check_none_left(names: list[str]) -> None:
    if names:
        raise ValueError(f"The model has no place for the saved {min(names)}.")


def local_folder(source: str | os.PathLike, options: dict[str, Any]) -> Path:
    """Downloads a hub model. Takes the options that say where to look out of `options`."""
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    subfolder = options.pop("subfolder", "")
    if Path(source).is_dir():
        return Path(source, subfolder)
    if not (isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)):
        raise ValueError(f"{source} is not a folder.")
    patterns = [os.path.join(subfolder, each) for each in ("*.json", "*.safetensors")]
    return download(source, patterns, **hub) / subfolder


def _load_without_mlps(
    folder: Path, config: dict[str, Any], model_class: Any, layers: list[int], options: dict[str, Any]
) -> tuple[nn.Module, list[Site], dict[str, Any]]:
    """`from_pretrained`'s model and report, with nothing at these layers' sites. Their MLPs never get any memory."""
    saved_as = (config.get("architectures") or [None])[0]
    sites = list[Site]()
    model_class = model_class or _saved_class(saved_as, folder)
    if not hasattr(model_class, FROM_CONFIG):
        raise ValueError(f"model={model_class!r} must be a dense model, or a class such as LlamaForCausalLM.")

    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        model_class.__init__(self, *args, **kwargs)
        sites[:] = dense_sites(self, layers)
        for site in sites:
            site.install(nn.Identity())
        inside = (site.name.removeprefix(f"{self.base_model_prefix}.") for site in sites)
        ignored = {rf"(^|\.){re.escape(name)}\." for name in inside}
        before = getattr(self, IGNORED_ON_LOAD)
        kind = set if isinstance(before, set) else list  # in transformers 5.7 it is a list, or None
        setattr(self, IGNORED_ON_LOAD, kind([*(before or ()), *ignored]))

    # transformers finds a class's features by its name and module, so the stand-in has the same.
    members = {"__init__": build, "__module__": model_class.__module__, "leaves_out_mlps": True}
    stand_in: Any = type(model_class.__name__, (model_class,), members)
    fusions = options.get(FUSIONS_KEY) or config.get(FUSIONS_KEY) or {}
    options = options | {FUSIONS_KEY: {name: each for name, each in fusions.items() if name != NOTICE}}
    with tempfile.TemporaryDirectory() as clean:  # transformers reads only plain UTF-8
        Path(clean, "config.json").write_text(json.dumps(config))
        model, report = stand_in.from_pretrained(folder, output_loading_info=True, **{"config": clean} | options)
    model.__class__ = model_class
    if getattr(model, HAS_ADAPTER):  # before there was a router for it to change
        raise ValueError(f"Load {folder} without its adapter, and then add that with PeftModel.from_pretrained.")
    if model_class.__name__ == saved_as and (lost := {*report["missing_keys"], *report["unexpected_keys"]}):
        raise ValueError(f"{folder} does not fit its own config.json: {min(lost)} is missing or has no place.")
    for site in sites:
        _place(site)
    return model, sites, report


def _stored_prefixes(site: Site) -> Iterator[str]:
    """What the names of a layer's tensors may begin with in a file."""
    yield f"{site.name}."
    if base := getattr(site.model, "base_model_prefix", None):
        from transformers.core_model_loading import revert_weight_conversion

        yield f"{site.name.removeprefix(f'{base}.')}."  # a model has that prefix only under a head
        yield f"{base}.{site.name}."
        # Some, such as LLaVA, are saved under the names of an older version.
        for name in revert_weight_conversion(site.model, {f"{site.name}.router.weight": torch.empty(0)}):
            yield name.removesuffix("router.weight")


def _saved_class(name: str | None, folder: Path) -> Any:
    if name is None:
        raise ValueError(f"{folder} does not hold a transformers model. Build the dense model, and pass it as model=.")
    try:
        import transformers
    except ImportError as error:
        raise ImportError(f"Loading a {name} needs transformers. In moekit's folder: pip install '.[hf]'") from error
    if not hasattr(transformers, name):
        raise ValueError(f"{folder} holds a {name}, which transformers does not have. Pass that class as model=.")
    return getattr(transformers, name)


def _place(site: Site) -> None:
    """Give the site the device and dtype that its dense MLP would have been loaded with."""
    around = site.model.get_submodule(site.name.rpartition(".")[0])
    site.device = next(around.parameters(), next(site.model.parameters())).device
    if site.device.type == "meta":
        raise ValueError(f"device_map offloads {site.name}, and an MoE layer has to be in memory.")
    wide = getattr(site.model, KEPT_IN_FP32, None) or ()
    if site.dense.down.weight.dtype == torch.float16 and site.down_paths[0].rpartition(".")[2] in wide:
        site.dense.down.float()
