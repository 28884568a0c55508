"""The parts that a router is composed of, in the order in which a call meets them."""

from dataclasses import dataclass, field

from moekit.router.balancer import Balancer
from moekit.router.capacity import Capacity
from moekit.router.expert_bias import BiasRule
from moekit.router.gating import Gate, NoNoise
from moekit.router.losses import GateLosses
from moekit.router.observer import Observer
from moekit.router.padding import SkipPadding
from moekit.router.quantile import NoQuantiles
from moekit.router.selector import Selector
from moekit.router.statistics import RunningStats


@dataclass(frozen=True, kw_only=True)
class RouterParts:
    """Megatron's router, the papers' gates, `moefy` and `shard` each put in their own, with `Router.compose`."""

    padding: SkipPadding = field(default_factory=SkipPadding)
    gate: Gate = field(default_factory=Gate)
    noise: NoNoise = field(default_factory=NoNoise)
    quantiles: NoQuantiles = field(default_factory=NoQuantiles)
    selector: Selector = field(default_factory=Selector)
    capacity: Capacity = field(default_factory=Capacity)
    gate_losses: GateLosses = field(default_factory=GateLosses)
    balancer: Balancer
    statistics: RunningStats
    observer: Observer = field(default_factory=Observer)
    bias_rule: BiasRule = field(default_factory=BiasRule)
