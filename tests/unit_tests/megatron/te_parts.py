"""What stock needs of Transformer Engine for the newer models, in plain torch and with no code of moekit's."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from megatron.core.transformer.moe import experts, moe_layer
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import nn

from benchmarks.host_work.grouped_linear import GroupedLinear
from tests.unit_tests.megatron.test_specs import spec_with, te_grouped_spec


class WithExtraState:
    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        pass


class Linear(WithExtraState, nn.Linear):
    def __init__(self, inputs, outputs, *, config, bias, **_):
        super().__init__(inputs, outputs, bias)
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel

    def forward(self, x):
        return super().forward(x), None

    def backward_dw(self):
        pass


class Norm(WithExtraState, nn.LayerNorm):
    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel


@contextmanager
def latent_parts():
    """For building stock's layer. With the real package, that has what it needs."""
    parts = {} if moe_layer.HAVE_TE else {"HAVE_TE": True, "TELinear": Linear, "TENorm": Norm}
    with ExitStack() as stack:
        for name, part in parts.items():
            stack.enter_context(patch.object(moe_layer, name, part, create=True))
        yield


class GroupedTensor(torch.Tensor):
    """As Transformer Engine's, it has no memory of its own. It allows still fewer operations."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shape, rowwise_data):
        tensor = cls._make_wrapper_subclass(cls, shape, dtype=rowwise_data.dtype, device=rowwise_data.device)
        tensor.rowwise_data = rowwise_data
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        assert op is torch.ops.aten.detach.default, f"a grouped tensor has no {op}"
        return cls(args[0].shape, args[0].rowwise_data)


class SingleGroupedLinear(GroupedLinear):
    __module__ = GroupedLinear.__module__

    def __init__(self, count, *args, config, **options):
        super().__init__(count, *args, config=config, **options)
        assert config.moe_use_grouped_tensor
        for kind in self.kinds:
            if getattr(config, f"moe_single_grouped_{kind}"):
                stack = torch.stack([self._parameters.pop(f"{kind}{index}").data for index in range(count)])
                values = stack.flatten().to(torch.cuda.current_device())
                self.register_parameter(kind, nn.Parameter(GroupedTensor(stack.shape, values)))


@contextmanager
def single_grouped_spec():
    """Layers must be built within the context."""
    te_grouped_spec()  # which tells moekit that the stand-in is no patch
    linears = experts.GroupedMLPSubmodules(linear_fc1=SingleGroupedLinear, linear_fc2=SingleGroupedLinear)
    padding = dict.fromkeys(("Fp8Padding", "Fp8Unpadding"), nn.Identity)
    with patch.multiple(experts, create=True, HAVE_TE=True, **padding):
        yield spec_with(experts=ModuleSpec(module=experts.TEGroupedMLP, submodules=linears))
