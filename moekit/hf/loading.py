"""What `register` adds to the building and loading of transformers' models, for which there is no registry.

`from_pretrained` opens a converted model. And a model that was asked for moekit's experts and cannot have them raises,
where transformers would run other experts without a word. Experts that do run on moekit get their load counted.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from moekit.conversion.converted import ConvertedMLP
from moekit.conversion.settings import KEY, NOTICE
from moekit.conversion.storage import load_moefied
from moekit.hf.experts import (
    NAME,
    SHARED_EXPERTS,
    expert_weights,
    invariance_of,
    make_batch_invariant,
    run_batch_invariant,
)
from moekit.hf.routers import counter_of, is_transformers_experts
from moekit.io.callers import callers
from moekit.transformers_internals import EXPERTS_IMPLEMENTATION, OWN_EXPERTS_IMPLEMENTATION


@cache
def extend_transformers() -> None:
    PreTrainedModel.from_pretrained = classmethod(_opening_converted(PreTrainedModel.from_pretrained.__func__))
    PreTrainedModel.post_init = _checking_built(PreTrainedModel.post_init)
    PreTrainedModel.set_experts_implementation = _checking_set(PreTrainedModel.set_experts_implementation)
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: nn.Module, name: str, child: Any) -> None:
    """Sets up new experts. In their first call they would not know the block around them, and may get local ids."""
    if name == "experts" and child is not None and _runs_on_moekit(child):
        counter_of(child)
        registered = getattr(ExpertsInterface()[NAME], "keywords", {})
        if "dispatch" in registered and registered["dispatch"].batch_invariant_mode:
            make_batch_invariant(parent, child, registered["dispatch"], registered["backend"])
    elif name in SHARED_EXPERTS and child is not None and any(map(invariance_of, parent.children())):
        run_batch_invariant(child, getattr(ExpertsInterface()[NAME], "keywords", {}).get("backend", "auto"))


def _opening_converted(stock: Callable) -> Callable:
    @wraps(stock)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        try:
            loaded = stock(cls, pretrained_model_name_or_path, *args, **options)
        except ValueError as error:
            if NOTICE not in str(error):
                raise
        else:
            model = loaded[0] if isinstance(loaded, tuple) else loaded
            # An older folder has the settings and no notice.
            if hasattr(cls, "leaves_out_mlps") or not hasattr(model.config, KEY):
                _check_each_experts(model)  # again, since quantisation replaces experts
                return loaded
            del loaded, model
        return load_moefied(pretrained_model_name_or_path, cls, *args, **options)

    return from_pretrained


def _checking_built(stock: Callable) -> Callable:
    @wraps(stock)
    def post_init(self: Any) -> None:
        is_asked = any(_is_asked(each) for each in self.modules() if isinstance(each, PreTrainedModel))
        # A part of another model that is being built, such as its vision tower, may be dense.
        if is_asked and all(each is self for each in callers("__init__", PreTrainedModel)):
            _check_each_experts(self)
            _check_has_experts(self)
        stock(self)

    return post_init


def _checking_set(stock: Callable) -> Callable:
    @wraps(stock)
    def set_experts_implementation(self: Any, experts_implementation: str | dict) -> None:
        configs = [each.config for each in self.modules() if isinstance(each, PreTrainedModel)]
        before = [getattr(config, EXPERTS_IMPLEMENTATION) for config in configs]
        stock(self, experts_implementation)
        everywhere = experts_implementation == NAME
        try:
            _check_still_invariant(self)
            if everywhere or (isinstance(experts_implementation, dict) and NAME in experts_implementation.values()):
                _check_each_experts(self, everywhere)
                _check_has_experts(self)
        except ValueError:
            for config, implementation in zip(configs, before, strict=True):
                setattr(config, OWN_EXPERTS_IMPLEMENTATION, implementation)
            raise
        for experts in filter(_runs_on_moekit, self.modules()):
            counter_of(experts)

    return set_experts_implementation


def _check_still_invariant(model: Any) -> None:
    for block in filter(invariance_of, model.modules()):
        if not all(map(_is_asked, filter(is_transformers_experts, block.modules()))):
            raise ValueError(
                f'This model was loaded with batch_invariant_mode, which needs experts_implementation="{NAME}". '
                "To use other experts, load it again."
            )


def _check_has_experts(model: Any) -> None:
    """A converted model's are moekit's in any case."""
    if not hasattr(model.config, KEY) and not any(map(_runs_on_moekit, model.modules())):
        raise ValueError(
            f'experts_implementation="{NAME}" would do nothing: this {type(model).__name__} has no experts that take '
            "an experts_implementation. Leave it out."
        )


def _check_each_experts(model: Any, everywhere: bool = False) -> None:
    """Raise if moekit would not run some experts, of the parts of the model that ask for it or else `everywhere`."""
    asks: dict[str, bool] = {}
    for name, module in model.named_modules():
        parent, _, last = name.rpartition(".")
        asks[name] = (everywhere or _is_asked(module)) if isinstance(module, PreTrainedModel) else asks[parent]
        if _runs_on_moekit(module):
            expert_weights(module)  # which refuses quantised ones
        elif last == "experts" and asks[name] and not isinstance(model.get_submodule(parent), ConvertedMLP):
            inside = list(filter(is_transformers_experts, module.modules()))  # PEFT wraps them
            if not (inside and all(map(_is_asked, inside))):
                advice = "Pass it to from_pretrained." if inside else "Leave it out, or dequantise a quantised model."
                raise ValueError(
                    f'experts_implementation="{NAME}" does not reach {name}, a {type(module).__name__}. {advice}'
                )


def _runs_on_moekit(module: nn.Module) -> bool:
    return is_transformers_experts(module) and _is_asked(module)


def _is_asked(module: Any) -> bool:
    return getattr(module.config, EXPERTS_IMPLEMENTATION) == NAME
