"""Where releases of megatron-core differ, moekit follows the installed one. `make test-versions` runs this on each."""

import logging
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron.core import transformer

from moekit.io.messages import RunError
from moekit.megatron import MoELayer, compat, install
from tests.environment import _supported_versions, needs_megatron, since
from tests.megatron_setup import Training, build_gpt, make_config, start
from tests.ranks import device, run_on
from tests.tensors import assert_near, randn
from tests.unit_tests.megatron.test_gpt import DEEPSEEK, FIELDS, SMALL_BUCKETS, _overlapped, _three_steps
from tests.unit_tests.megatron.test_layer import both_layers, run
from tests.unit_tests.megatron.test_models import MICRO, NO_LOSS

pytestmark = pytest.mark.contract


@pytest.mark.parametrize(
    "fields",
    [
        DEEPSEEK,
        pytest.param({"mtp_num_layers": 2, "mtp_use_repeated_layer": True}, marks=needs_megatron("0.17")),
        pytest.param(MICRO | NO_LOSS, marks=needs_megatron("0.19")),
    ],
    ids=["DeepSeek", "repeated MTP layer", "quantile balancing"],
)
def test_three_steps_match_stock(fields):
    run_on(2, _three_steps, 2, 1, fields, SMALL_BUCKETS)


def _three_steps_installed():
    start(2)
    stock = Training(build_gpt(make_config(2, **FIELDS | DEEPSEEK), ours=False))
    start(2)
    with install():
        ours = Training(build_gpt(make_config(2, **FIELDS | DEEPSEEK), ours=False))
    assert all(isinstance(layer.mlp, MoELayer) for layer in ours.gpt.decoder.layers)
    for step in range(3):
        assert_near(ours.step(step), stock.step(step))


def test_an_installed_layer_starts_and_trains_as_stocks():
    run_on(2, _three_steps_installed)


def test_the_overlap_schedule_frees_nothing_that_backward_needs():
    assert run_on(2, _overlapped, False, {}) == [{"router": 1, "shared_experts": 1}] * 2


def _per_token_losses(is_padded):
    """With padding the ranks have 6 and 15 tokens in 3 sequences, so that no two ways to count them agree."""
    padding = torch.arange(5, device=device()).expand(3, 5) >= [2, 5][dist.get_rank()] if is_padded else None  # [b, s]
    losses = [{"moe_z_loss_coeff": 0.1}]
    for name in ("aux_loss", "seq_aux_loss", "global_aux_loss"):
        losses.append({"moe_router_load_balancing_type": name, "moe_aux_loss_coeff": 1.0})
    for fields in losses:
        layers = both_layers(1, fields | {"calculate_per_token_loss": True, "add_bias_linear": False}, layout={"tp": 2})
        x = randn(5, 3, 16)
        ours, stock = (run(layer, x, torch.zeros_like(x), padding_mask=padding)["router.weight"] for layer in layers)
        assert stock.any()
        assert_near(ours, stock, what=str(fields))


@pytest.mark.parametrize("is_padded", [False, True])
def test_per_token_losses_have_the_installed_versions_scale(is_padded):
    run_on(2, _per_token_losses, is_padded)


def test_an_unknown_scale_is_refused(monkeypatch):
    monkeypatch.setattr(compat, "_Z_TOKENS", None)
    with pytest.raises(ValueError, match="scales z_loss in a way that moekit does not know"):
        compat.per_token_factor("z_loss", 4, 8, 2, 1, False)


def test_what_only_a_gpu_would_show_is_found_in_the_releases_that_have_it():
    assert (not since("0.19"), since("0.19")) == (compat.GRAPHS_REUSE_INPUTS, compat.Z_LOSS_IS_AVERAGED)
    assert compat.graph_warmup_ends() == since("0.17")
    assert compat.graphs_wrap_lone_output() == compat.graphs_take_no_grad_for_eval() == (not since("0.18"))
    assert compat.graphs_limit_offloading() == bool(compat.layer_arguments(name=None)) == since("0.18")
    assert (compat.OFFLOAD_GROUP_OF_BOTH == "fused_group_mlp") == since("0.19")
    assert (since("0.20"), not since("0.20")) == (compat.FUSED_SWIGLU_CLAMPS, compat.SCHEDULE_FREES_INPUTS)


@pytest.mark.parametrize("minor", range(15, 23))
def test_a_version_that_pyproject_does_not_admit_gets_one_line(tmp_path, caplog, minor):
    version = f"0.{minor}.1"
    (tmp_path / "package_info.py").write_text(f"MAJOR = 0\nMINOR = {minor}\nPATCH = 1\n")
    (tmp_path / "transformer").symlink_to(Path(transformer.__file__).parent)
    with caplog.at_level(logging.WARNING):
        try:
            compat.check_version(tmp_path)
            lines = caplog.messages
        except RunError as error:
            lines = [str(error)]
    (admitted,) = _supported_versions("megatron-core")
    assert (version in admitted) == (16 <= minor <= 21)
    assert [f"megatron-core {version}" in line for line in lines] == ([] if version in admitted else [True])
