"""`inspect` and `verify`."""

import copy

import pytest
import torch

from moekit import checkpoint
from tests.unit_tests.checkpoint.files import random_model, save, states

pytestmark = pytest.mark.any_version


def test_inspect(tmp_path, command):
    source = save(tmp_path / "[red]a\x1b", states(random_model(2, moe_router_topk=2), [1, 1], tp=2, ep=2, etp=1))
    assert command("inspect", source)[1].splitlines() == [
        f"Folder         {tmp_path}/[red]a\\x1b/iter_0000007",
        "Format         torch",
        "Iteration      7",
        "Layout         TP 2, PP 2 (layers 1,1), EP 2, expert TP 1",
        "Weights        36 tensors, 728 values: 2.9 kB in float32",
        "Vocabulary     8 rows, tied",
        "Experts        4 in each of 2 layers, top-2: 1.8 kB in float32",
        "Optimizer      plain, after 7 steps, with exp_avg, exp_avg_sq: 5.8 kB in float32",
        "Scheduler      saved",
        "RNG state      none",
    ]


def test_verify_names_the_first_differences(tmp_path, command):
    model = random_model(2)
    model.layers[0]["input_layernorm.weight"][0, :2] = torch.tensor([torch.nan, 0.0])
    a = save(tmp_path / "a", states(model, tp=2))
    assert command("verify", a, save(tmp_path / "b", states(model, [1, 1], ep=2))) == (
        0,
        "All 108 tensors are the same.\n",
        "",
    )

    other = copy.deepcopy(model)
    other.layers[0]["input_layernorm.weight"][0, 1] = -0.0
    other.layers[1]["experts"][3]["linear_fc1.weight"][2, 5:, 2] += 1
    other.last.pop("final_layernorm.bias")
    ranks = {name: state | {"opt_param_scheduler": {"num_steps": 8}} for name, state in states(other, ep=2).items()}
    status, out, _ = command("verify", a, save(tmp_path / "c", ranks))
    assert status == 1
    assert [line.partition(" it is")[0] for line in out.splitlines()] == [
        "The scheduler's num_steps is 7 and 8.",
        "decoder.layers.0.input_layernorm.weight differs in 1 of 4 values. At [1]",
        "decoder.final_layernorm.bias is only in the first.",
        "exp_avg of decoder.final_layernorm.bias is only in the first.",
        "exp_avg_sq of decoder.layers.1.mlp.experts.3.linear_fc1.weight differs in 3 of 32 values. At [5, 2]",
        "exp_avg_sq of decoder.final_layernorm.bias is only in the first.",
    ]
    assert len(checkpoint.verify(a, tmp_path / "c", limit=2).differences) == 2


def test_a_lost_optimizer_is_a_difference(tmp_path):
    model = random_model(1)
    a, b = (save(tmp_path / str(has), states(model, optimizer=has)) for has in (True, False))
    assert "Only the first has optimizer state" in checkpoint.verify(a, b).differences[0]
    assert checkpoint.verify(a, b, weights_only=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn, torch.int64, torch.bool])
def test_any_dtype_and_any_strides_pass_through(tmp_path, dtype):
    base = torch.randn(6, 8).mul(4).to(dtype)
    odd = {"view": base[1:, 2::3].t(), "scalar": base[2, 2], "empty": base[:0], "repeated": base[0].expand(2, 8)}
    ranks = states(random_model(1, experts=0), optimizer=False)
    ranks["mp_rank_00"]["model"] |= {f"decoder.layers.0.{key}": value for key, value in odd.items()}
    checkpoint.convert(save(tmp_path / "a", ranks), tmp_path / "b", "torch_dist")
    checkpoint.convert(tmp_path / "b", tmp_path / "c", "torch")
    found = torch.load(tmp_path / "c/iter_0000007/mp_rank_00/model_optim_rng.pt", weights_only=False)["model"]
    for key, expected in odd.items():
        assert found[f"decoder.layers.0.{key}"].dtype == dtype
        assert torch.equal(found[f"decoder.layers.0.{key}"].float(), expected.float())
