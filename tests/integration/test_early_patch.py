import subprocess
import sys

import pytest

SCRIPT = """
import functools, sys
import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter

@functools.wraps(TopKRouter.routing)
def routing(self, logits, **_):
    return torch.full((1, 2), 7.0), torch.ones(1, 2, dtype=torch.bool)

TopKRouter.routing = routing
assert "moekit" not in sys.modules
from moekit.megatron import Router, cpu_host

with cpu_host():
    router = Router(TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1, num_moe_experts=2))
    print(router(torch.ones(1, 1, 4))[0].tolist())
"""


@pytest.mark.slow
def test_a_patch_from_before_moekits_import_takes_effect():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.endswith("[[7.0, 7.0]]\n"), done.stderr
    assert "because TopKRouter.routing is patched" in done.stderr
