"""Fine-grained activation offloading with Megatron's own manager, and building on the meta device."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from megatron.core.extensions import transformer_engine
from megatron.core.pipeline_parallel import fine_grained_activation_offload as offload

from benchmarks.host_work.grouped_linear import GroupedLinear
from moekit.megatron import swap_moe
from tests.environment import needs_megatron, since
from tests.megatron_setup import Training, build_gpt, make_config, start
from tests.ranks import device, run_on
from tests.tensors import assert_near
from tests.unit_tests.megatron.test_gpt import BF16, DEEPSEEK, FIELDS
from tests.unit_tests.megatron.test_models import HASH, LATENT, MICRO, NO_LOSS
from tests.unit_tests.megatron.test_specs import te_grouped_spec
from tests.unit_tests.moe.test_models import offloading


def manager_on_any_device(widths):
    """It notes the width of each tensor that is moved. On a CPU the manager moves them too, to unpinned memory."""
    patches, handler = ExitStack(), offload.ChunkOffloadHandler
    real_offload = handler.offload

    def noted(self, tensor, **options):
        widths.append(tensor.shape[-1])
        return real_offload(self, tensor, **options | {"pin_memory": tensor.is_cuda})

    patches.enter_context(patch.object(handler, "offload", noted))
    if getattr(transformer_engine, "cpu_offload", None) is None:  # in which it sets a flag
        patches.enter_context(patch.object(transformer_engine, "cpu_offload", SimpleNamespace(), create=True))
    if since("0.19") and device().type == "cpu":
        is_activation = staticmethod(lambda tensor: not isinstance(tensor, torch.nn.Parameter))
        patches.enter_context(patch.object(handler, "_can_manage_tensor_for_offload", is_activation))
    patches.callback(offload.FineGrainedActivationOffloadingInterface.reset_instance)
    return patches


def _with_offloading(ep, modules, swap):
    start(ep)
    stock, ours = (build_gpt(make_config(ep, **FIELDS, num_layers=3), ours, **swap) for ours in (False, True))
    ours.load_state_dict(stock.state_dict())
    vars(ours.config).update(offloading(*modules))
    trainings, widths = [Training(gpt) for gpt in (ours, stock)], []
    with manager_on_any_device(widths):
        for step in range(3):
            widths.clear()
            assert_near(trainings[0].step(step), trainings[1].step(step), what=f"step {step}")
    return set(widths)


@pytest.mark.parametrize(
    ("ep", "modules", "swap", "widths"),
    [
        (1, ["expert_fc1"], {}, {16}),
        (2, ["moe_act"], {}, {24}),
        (2, ["expert_fc1", "moe_act"], {"max_rank_load": 1.0, "max_rows_per_pass": 20}, {16, 24}),
    ],
)
def test_offloading_moves_the_input_or_z_and_changes_no_result(ep, modules, swap, widths):
    assert run_on(2, _with_offloading, ep, modules, swap) == [widths] * 2


def _under_the_overlap_schedule():
    results, widths = [], []
    for overlaps in (False, True):
        start(2)
        fields = LATENT | FIELDS | DEEPSEEK | BF16 | {"overlap_moe_expert_parallel_comm": overlaps}
        gpt = build_gpt(make_config(2, **fields), True)
        if overlaps:  # only now, since the checks want Transformer Engine
            vars(gpt.config).update(offloading("expert_fc1", "moe_act"), delay_wgrad_compute=True)
        training = Training(gpt)
        with manager_on_any_device(widths):
            for _ in range(2):  # the manager plans in the first
                training.backward(0)
        results.append({name: each.main_grad for name, each in gpt.named_parameters()})
    assert_near(*results, torch.bfloat16)
    return set(widths)


@needs_megatron("0.20")
@pytest.mark.exhaustive
def test_latent_experts_offload_under_the_overlap_schedule_with_delayed_gradients():
    assert run_on(2, _under_the_overlap_schedule) == [{6, 24}] * 2


class LateLinear(GroupedLinear):
    """As Transformer Engine's, it keeps the initialiser that the config gave it, for `reset_parameters`."""

    def __init__(self, *args, config, init_method, **options):
        self.initialise = init_method if config.perform_initialization else lambda weight: None
        super().__init__(*args, config=config, init_method=init_method, **options)

    def reset_parameters(self):
        for weight in self.parameters():
            self.initialise(weight)

    __module__ = GroupedLinear.__module__


def _from_the_meta_device():
    def build(spec, fields):
        start(2)
        config = make_config(2, add_bias_linear=False, init_model_with_meta_device=True, **fields)
        with torch.device("meta"):
            layer = spec.submodules.mlp(config=config)
            layer.set_layer_number(1)
        assert all(parameter.is_meta for parameter in layer.parameters())
        for module in layer.modules():  # as Megatron-FSDP does
            if list(module.parameters(recurse=False)):
                module._apply(as_nan, recurse=False)
                module.reset_parameters()
        return layer

    def as_nan(tensor):
        return torch.full_like(tensor, torch.nan, device=device()) if tensor.is_meta else tensor

    start(2)
    spec = te_grouped_spec()
    linears = spec.submodules.mlp.submodules.experts.submodules
    linears.linear_fc1 = linears.linear_fc2 = LateLinear
    stock, ours = build(spec, {}), build(swap_moe(spec), {})
    assert_near(dict(ours.named_parameters()), dict(stock.named_parameters()))
    assert ours.router.weight.sequence_parallel is False

    newer = LATENT | (HASH | MICRO | NO_LOSS if since("0.20") else {})
    ours = build(swap_moe(spec), newer)
    arguments = {"input_ids": torch.arange(6, device=device()).view(2, 3)} if since("0.20") else {}
    y, _ = ours(torch.ones(3, 2, 16, device=device()), **arguments)
    return bool(y.isfinite().all() and y.any())


def test_a_layer_on_the_meta_device_is_filled_as_stocks_is():
    assert run_on(2, _from_the_meta_device) == [True] * 2
