"""Checkpoints with the newer options of Megatron's MoE layer, against files that plain torch lays out."""

import pytest
import torch

from moekit import checkpoint
from tests.unit_tests.checkpoint.files import assert_same, load, random_model, save, states

pytestmark = pytest.mark.any_version

GROUPED = {"moe_grouped_gemm": True}
INTERLEAVED = GROUPED | {"moe_mlp_glu_interleave_size": 1}
SINGLE = GROUPED | {"moe_single_grouped_weight": True, "moe_single_grouped_bias": True}


@pytest.mark.parametrize("args", [INTERLEAVED, SINGLE, SINGLE | {"moe_mlp_glu_interleave_size": 2}])
def test_grouped_experts_and_their_moments_take_any_layout(tmp_path, args):
    model = random_model(2, **args)
    source = save(tmp_path / "a", states(model, ep=2, grouped=True))
    checkpoint.reshard(source, tmp_path / "b", tp=2, pp=2, ep=4)
    assert_same(load(tmp_path / "b"), states(model, [1, 1], tp=2, ep=4, grouped=True))
    moment = checkpoint.read(tmp_path / "b").optimizer.tensors["exp_avg"][
        "decoder.layers.1.mlp.experts.3.linear_fc1.weight"
    ]
    assert torch.equal(moment.load(), model.layers[1]["experts"][3]["linear_fc1.weight"][1])
    if "moe_single_grouped_weight" in args:  # without which the local spec's experts are not grouped
        checkpoint.convert(tmp_path / "b", tmp_path / "c", "torch_dist")
        checkpoint.convert(tmp_path / "c", tmp_path / "d", "torch", tp=1, pp=1, ep=1)
        assert_same(load(tmp_path / "d"), states(model, grouped=True))


def test_a_shard_must_hold_whole_blocks(tmp_path, refusal):
    source = save(tmp_path / "a", states(random_model(1, **GROUPED, moe_mlp_glu_interleave_size=4), grouped=True))
    assert "2 shards cannot interleave it in blocks of 4" in refusal("reshard", source, tmp_path / "b", "--tp", 2)


def test_latent_experts_and_hash_layers_go_through_both_formats(tmp_path):
    model = random_model(2)
    for layer in model.layers:
        latent = {"fc1_latent_proj.weight": (4, 4), "fc2_norm.weight": (4,), "fc2_latent_proj.weight": (4, 4)}
        layer |= {f"mlp.{key}": torch.randn(3, *shape) for key, shape in latent.items()}
    buffers = [("tid2eid", torch.randint(4, (8, 2), dtype=torch.int32)), ("expert_bias", torch.randn(4))]

    def with_buffers(**layout):
        """The first layer hashes, and so has a table in place of the bias."""
        ranks = states(model, **layout)
        for state in ranks.values():
            own = {}
            for key, weight in state["model"].items():
                own[key] = weight
                if key.endswith("router.weight"):
                    name, buffer = buffers[int(key.split(".")[2])]
                    own[key.replace("weight", name)] = buffer
            state["model"] = own
        return ranks

    checkpoint.convert(save(tmp_path / "a", with_buffers(tp=2)), tmp_path / "b", "torch_dist", pp=2)
    checkpoint.convert(tmp_path / "b", tmp_path / "c", "torch", tp=4, pp=1, ep=2, etp=2)
    assert_same(load(tmp_path / "c"), with_buffers(tp=4, ep=2, etp=2))
