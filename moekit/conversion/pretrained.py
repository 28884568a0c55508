"""transformers' own `from_pretrained`, for everything in a converted model but its MoE layers."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from moekit.checkpoint.formats.hub import download
from moekit.conversion.moefy import dense_sites
from moekit.conversion.settings import FUSIONS_KEY, NOTICE
from moekit.conversion.sites import Site
from moekit.transformers_internals import FROM_CONFIG, HAS_ADAPTER, IGNORED_ON_LOAD, KEPT_IN_FP32

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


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


def load_without_mlps(
    folder: Path, config: dict[str, Any], model_class: Any, layers: list[int], options: dict[str, Any]
) -> tuple[nn.Module, list[Site], dict[str, Any]]:
    """The model with nothing at these layers' sites, and transformers' report. The dense MLPs never get any memory."""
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


def stored_prefixes(site: Site) -> Iterator[str]:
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
