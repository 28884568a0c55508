"""What has to be known of a family of models: its config's fields in Megatron's terms, and its tensors' names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from moekit.families.fields import Args, Fields, Setting

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")  # of every dense MLP
_REQUIRED_OF_ALL: dict[str, tuple[Any, ...]] = {"is_causal": (True,)}  # transformers reads it for any model


@dataclass(frozen=True, kw_only=True)
class ExpertNames:
    """What the files on disk call the tensors of a layer's MoE block."""

    block: str = "mlp"
    module: str = "mlp"  # the block's name in transformers' own model
    router: str = "gate"
    router_bias: str = "e_score_correction_bias"  # the one that balances the load, and is no parameter
    projections: tuple[str, str, str] = PROJECTIONS  # a routed expert's gate, up and down
    shared: str | None = None  # a family that has a shared expert always has it, if need be with no width
    shared_gate: str | None = None
    is_stacked: bool = False  # the files never have a tensor for each expert, but one for all
    is_interleaved: bool = False  # a stack is [E, in, out], in which gate and up columns alternate
    renamed: Mapping[str, str] = field(default_factory=dict)  # within the block, by transformers' own parameter

    def of_expert(self, expert: object) -> list[str]:
        """The modules of its gate, up and down, within a layer."""
        return [f"{self.block}.experts.{expert}.{projection}" for projection in self.projections]

    def stored_as(self) -> dict[str, tuple[str, ...]]:
        """For each of transformers' own parameters, the tensors on disk whose rows make it. `{}` is an expert's id."""
        gate, up, down = (f"{module}.weight" for module in self.of_expert("{}"))
        return {
            f"mlp.{self.router}.weight": (f"{self.block}.{self.router}.weight",),
            "mlp.experts.gate_up_proj": (gate, up),
            "mlp.experts.down_proj": (down,),
        }


@dataclass(frozen=True, kw_only=True)
class Upcycling:
    """How `moekit upcycle` makes the family's config of a dense model's."""

    dense_types: tuple[str, ...]  # the dense model types that the family can hold
    settings: tuple[Setting, ...]  # which write the window and the experts
    fields: Mapping[str, Any] = field(default_factory=dict)  # that are the same for every such model
    has_window_by_layer: bool = False


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str  # as transformers' classes begin
    model_type: str
    aliases: tuple[str, ...] = ()  # other model types of the same model
    is_released_with_code: bool = False  # whose `auto_map` computes what transformers' own class does

    defaults: Mapping[str, Any]  # what transformers takes for a field that config.json leaves out
    requires: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # the values of a field that Megatron has
    constants: Mapping[str, Any]  # Megatron's arguments that are the same for the whole family
    settings: tuple[Setting, ...]  # all the others
    experts: ExpertNames | None = None
    upcycling: Upcycling | None = None

    @property
    def architecture(self) -> str:
        return f"{self.name}ForCausalLM"

    def to_args(self, config: Mapping[str, Any], label: object) -> dict[str, Any]:
        """Megatron's arguments for the model of a config.json. What Megatron cannot express is refused."""
        fields = Fields({**self.defaults, **config}, label)
        for name, allowed in (_REQUIRED_OF_ALL | dict(self.requires)).items():
            fields.require(name, allowed)
        args = dict(self.constants)
        for setting in self.settings:
            args |= setting.read(fields)
        return args

    def to_config(self, args: Args) -> dict[str, Any]:
        """The nearest config.json. Only `to_args` of the result shows whether it is the same model."""
        config: dict[str, Any] = {"architectures": [self.architecture], "model_type": self.model_type}
        config |= {name: allowed[0] for name, allowed in self.requires.items() if allowed[0] is not None}
        for setting in self.settings:
            config |= setting.write(args)
        return config
