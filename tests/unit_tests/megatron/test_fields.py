"""The layer does with each field of the installed `TransformerConfig` what docs/megatron-options.md says.

The names come from that page and the values from Megatron's defaults, so moekit's own tables play no part.
"""

import copy
import dataclasses
import re
from pathlib import Path

import pytest
from megatron.core.transformer import TransformerConfig

from moekit.config.options import is_unknown_field
from moekit.megatron import Router, compat, swap_moe
from tests.environment import needs_megatron
from tests.megatron_setup import build_layer, make_config, start, stock_spec
from tests.ranks import run_on
from tests.tensors import assert_near, randn
from tests.unit_tests.megatron.test_layer import both_layers, run

pytestmark = pytest.mark.contract

PAGE = (Path(__file__).parents[3] / "docs/megatron-options.md").read_text()
FIELDS = {each.name: each for each in dataclasses.fields(TransformerConfig)}
GONE_IN_0_21 = {
    "hybrid_context_parallel",
    "moe_extended_tp",
    "moe_ncclep_static_shape",
    "moe_ncclep_use_symm_mem",
    "moe_use_legacy_grouped_gemm",
}
# Values that Megatron takes, for the fields that hold neither a flag nor a number.
WORDS = {"transformer_impl": "inference_optimized"}


def names_under(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    if heading == "Refused":  # its first table, between the rule and the combinations
        section = section.split("\n\n")[1]
    return set(re.findall(r"`(\w+)`", section))


SUPPORTED = names_under("Supported")
KEPT = names_under("Left to Megatron's parts")
IGNORED = names_under("Safe to ignore")
REFUSED = names_under("Refused")


def switched_on(name):
    default = FIELDS[name].default
    if isinstance(default, bool):
        return not default
    if isinstance(default, int | float):
        return default + 1
    return WORDS.get(name, 4 if re.search("int|float", str(FIELDS[name].type)) else "other")


def layer_with(config, name):
    """The field is set before the layer is built, but after Megatron's checks, which ask for Transformer Engine."""
    changed = copy.copy(config)
    setattr(changed, name, switched_on(name))
    return build_layer(swap_moe(stock_spec(config)), changed)


def test_each_field_about_experts_is_under_one_heading():
    about_experts = [name for name in FIELDS if re.search("moe|expert|rout", name)]
    headings = {name: sum(name in names for names in (SUPPORTED, KEPT, IGNORED, REFUSED)) for name in about_experts}
    assert headings == dict.fromkeys(about_experts, 1)


@needs_megatron("0.21")
def test_the_page_lists_only_fields_that_megatron_has():
    assert (KEPT | IGNORED | REFUSED) - FIELDS.keys() == GONE_IN_0_21


def test_a_field_that_only_another_megatron_has_is_refused_once_it_is_set(monkeypatch):
    assert compat.UNKNOWN_FIELDS == {}
    assert is_unknown_field("moe_n_hash_layers")
    monkeypatch.setitem(compat.UNKNOWN_FIELDS, "moe_n_hash_layers", 0)
    config = make_config()
    config.moe_n_hash_layers = 0
    Router(config)
    config.moe_n_hash_layers = 2
    with pytest.raises(ValueError, match="does not know this Megatron's moe_n_hash_layers=2"):
        Router(config)


def _refusal(name):
    start()
    setting = re.escape(f"{name}={switched_on(name)!r}")
    with pytest.raises(ValueError, match=f"does not support {setting}: .+ Set it to"):
        layer_with(make_config(), name)


@pytest.mark.parametrize("name", sorted(REFUSED & FIELDS.keys()))
def test_a_refused_field_stops_the_layer_from_being_built(name):
    run_on(1, _refusal, name)


def _kept_parts():
    start()
    config = make_config()
    options = swap_moe(stock_spec(config)).submodules.mlp.submodules
    kept = {}
    for name in KEPT & FIELDS.keys():
        changed = copy.copy(config)
        setattr(changed, name, switched_on(name))
        kept[name] = tuple(
            name in (why(changed) or "") for why in (options.why_stock_experts, options.why_stock_dispatcher)
        )
    return kept


def test_a_field_keeps_the_parts_that_the_page_says():
    rows = {"The experts": (True, False), "The dispatcher": (False, True), "Both": (True, True)}
    lines = {kept: PAGE.partition(f"\n| {title} |")[2].partition("\n")[0] for title, kept in rows.items()}
    expected = {name: kept for kept, line in lines.items() for name in re.findall(r"`(\w+)`", line) if name in FIELDS}
    assert run_on(1, _kept_parts) == [expected]


def _with_each_ignored_field():
    ours, stock = both_layers(2, {"moe_aux_loss_coeff": 2.0, "moe_z_loss_coeff": 0.3})
    x = randn(6, 3, 16)
    expected = run(stock, x, x)
    for name in sorted(IGNORED & FIELDS.keys()):
        layer = layer_with(ours.config, name)
        layer.load_state_dict(stock.state_dict())
        assert_near(run(layer, x, x), expected, what=name)


def test_a_field_that_is_safe_to_ignore_changes_nothing():
    run_on(2, _with_each_ignored_field)
