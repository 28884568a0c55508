"""What is measured: a layer's shape, its routing and its ranks. This module does not import torch."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from moekit.io.messages import RunError

ITEM_SIZES = {"fp32": 4, "bf16": 2, "fp16": 2}
# "plain" has stacked weights, and gradients in `.grad`. "megatron" is a micro-batch as Megatron runs it: it has a
# weight for each expert and the balance loss, and its gradients are added to fp32 `main_grad`.
DUTIES = ("plain", "megatron")


@dataclass(frozen=True)
class Workload:
    """A SwiGLU layer without biases, and the tokens that each of its `ep` ranks passes it."""

    name: str
    tokens: int
    hidden_size: int
    expert_size: int
    experts: int
    top_k: int
    dtype: str = "fp32"
    routing: str = "balanced"  # or "skewed"
    ep: int = 1
    groups: int = 1  # equal runs of consecutive experts
    kept_groups: int = 1  # the most groups that a token may use
    dispatch: dict[str, Any] = field(default_factory=dict, hash=False)  # options of moekit's dispatcher
    duty: str = "plain"

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int) and value < 1:
                raise RunError(f"--{name.replace('_', '-')} is {value}, and must be 1 or more.")
        if problem := self._conflict():
            raise RunError(f"{self.name}: {problem}")

    def _conflict(self) -> str | None:
        if self.top_k > self.experts:
            return f"--top-k {self.top_k} is more than its {self.experts} experts."
        if self.experts % self.ep:
            return f"--ep {self.ep} does not divide its {self.experts} experts."
        if self.experts % self.groups:
            return f"--experts {self.experts} is not divisible by its {self.groups} groups."
        most = self.kept_groups * self.experts // self.groups
        if self.limited and not self.kept_groups <= self.top_k <= most:
            return (
                f"with a limit of {self.kept_groups} of {self.groups} groups or devices, "
                f"--top-k must be from {self.kept_groups} to {most}, and is {self.top_k}."
            )
        return None

    @property
    def limited(self) -> bool:
        return self.kept_groups < self.groups

    @property
    def as_megatron(self) -> bool:
        return self.duty == "megatron"

    @property
    def pre_softmax(self) -> bool:
        """A softmax over one chosen logit is always 1, so top-1 takes the softmax over all experts."""
        return self.top_k == 1

    @property
    def local_experts(self) -> int:
        return self.experts // self.ep

    @property
    def rows(self) -> int:
        """The (token, expert) pairs that a rank computes, on average."""
        return self.tokens * self.top_k

    @property
    def num_parameters(self) -> int:
        """On a rank, with the router's."""
        return self.hidden_size * (3 * self.expert_size * self.local_experts + self.experts)

    def least_bytes(self) -> int:
        """What a rank needs with even the leanest contender."""
        item = ITEM_SIZES[self.dtype]
        hidden = self.hidden_size
        width = self.expert_size
        weights_and_gradients = (item + (4 if self.as_megatron else item)) * self.num_parameters
        activations = item * (4 * self.tokens * hidden + 2 * self.rows * width)
        reference = 4 * (4 * self.tokens * (hidden + self.experts) + 6 * hidden * width)
        return weights_and_gradients + activations + reference

    def describe(self) -> str:
        shape = f"T={self.tokens} H={self.hidden_size} F={self.expert_size} E={self.experts} k={self.top_k}"
        limit = f", {self.kept_groups} of {self.groups} groups" if self.limited else ""
        ranks = f", EP={self.ep}" if self.ep > 1 else ""
        options = "".join(f", {name}={value}" for name, value in self.dispatch.items())
        duty = ", as Megatron runs it" if self.as_megatron else ""
        return f"{self.name}: {shape}{limit}{ranks}, {self.dtype}, {self.routing}{options}{duty}"


@dataclass(frozen=True)
class Preset:
    """A model's routed experts. On a CPU, T, H and F shrink, while E, k and the ratio of F to H stay."""

    on_gpu: tuple[int, int, int]  # T, H, F
    on_cpu: tuple[int, int, int]
    experts: int
    top_k: int
    groups: int = 1
    kept_groups: int = 1
    duty: str = "plain"


PRESETS = {
    "mixtral": Preset((8192, 4096, 14336), (1024, 512, 1792), 8, 2),
    "qwen3-30b-a3b": Preset((8192, 2048, 768), (2048, 512, 192), 128, 8),
    "deepseek-v3": Preset((8192, 7168, 2048), (2048, 448, 128), 256, 8, groups=8, kept_groups=4),
    "olmoe": Preset((8192, 2048, 1024), (1024, 512, 256), 64, 8),
    # One rank's GEMMs at EP=8: 16 experts, which get 4,096 rows each.
    "qwen3-30b-a3b-ep8": Preset((8192, 2048, 768), (2048, 512, 192), 16, 8, duty="megatron"),
    "sonicmoe": Preset((24576, 1536, 256), (2048, 384, 64), 128, 8),  # the shape of SonicMoE's own benchmark
}


def make_workload(preset: str | None, device: str, **flags: Any) -> Workload:
    """The preset at the size and dtype that suit `device`, "cpu" or "cuda". Without one, a shape of the user's own.

    `flags` are fields of `Workload`. One that is None was not given.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    given.setdefault("dtype", "fp32" if device == "cpu" else "bf16")  # many processors only emulate 16-bit GEMMs
    if preset is None:
        if not given.keys() >= {"tokens", "hidden_size", "expert_size", "experts", "top_k"}:
            raise RunError(f"Name a preset ({', '.join(PRESETS)}), or give all of -T, -H, -F, -E and -k.")
        return Workload("custom", **given)
    if preset not in PRESETS:
        raise RunError(f"There is no preset {preset!r}. Choose from {', '.join(PRESETS)}.")
    fields = asdict(PRESETS[preset])
    sizes = {"cuda": fields.pop("on_gpu"), "cpu": fields.pop("on_cpu")}
    return replace(Workload(preset, *sizes[device], **fields), **given)
