"""The released models' quantised weights, against their definitions and transformers' own unpacking."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from moekit import checkpoint
from moekit.checkpoint.formats.quantised import dequantised
from moekit.checkpoint.model.tiled import Tiled
from tests.unit_tests.checkpoint import released
from tests.unit_tests.checkpoint.files import assert_same

pytestmark = pytest.mark.any_version

FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [5, 6]}


def _as_fp8(folder, **changes):
    """Returns the tensors that the folder then stands for. No block divides a matrix."""
    tensors = released.weights(released.save(folder, "DeepSeek-V3", torch.bfloat16))
    meant = dict(tensors)
    for key in [key for key in tensors if "_proj" in key and "eh_proj" not in key]:
        rows, columns = tensors[key].shape
        tensors[key] = (tensors[key] * 100).to(torch.float8_e4m3fn)
        scales = tensors[f"{key}_scale_inv"] = torch.rand(-(-rows // 5), -(-columns // 6)) / 100
        meant[key] = (tensors[key].float() * torch.kron(scales, torch.ones(5, 6))[:rows, :columns]).bfloat16()
    released.rewrite(folder, tensors, released.config(folder) | {"quantization_config": FP8} | changes)
    return meant


def _as_mxfp4(folder):
    tensors = released.weights(released.save(folder, "gpt-oss", torch.bfloat16, intermediate_size=64))
    meant = dict(tensors)
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = tensors.pop(key).shape
        blocks = tensors[f"{key}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{key}_scales"] = torch.randint(115, 130, blocks.shape[:-1], dtype=torch.uint8)
        meant[key] = convert_moe_packed_tensors(blocks, scales).cpu()
    released.rewrite(folder, tensors, released.config(folder) | {"quantization_config": {"quant_method": "mxfp4"}})
    return meant


@pytest.mark.parametrize("quantise", [_as_fp8, _as_mxfp4])
def test_weights_are_dequantised_with_a_note(tmp_path, quantise):
    meant = quantise(tmp_path / "hf")
    plan = checkpoint.convert(tmp_path / "hf", tmp_path / "megatron", "torch", tp=2, ep=2)
    assert "tensors are dequantised to bfloat16" in plan.notes[0]
    checkpoint.convert(tmp_path / "megatron", tmp_path / "back", "hf")
    assert_same(released.weights(tmp_path / "back"), meant)
    fields = released.config(tmp_path / "hf")
    del fields["quantization_config"]
    assert released.config(tmp_path / "back") == fields
    released.load(tmp_path / "back")


def test_a_stack_of_fp8_experts_has_each_ones_own_scales():
    values = torch.randn(3, 7, 8).to(torch.float8_e4m3fn)
    scales = torch.rand(3, 2, 2)
    tensors, _ = dequantised({"w": Tiled.of(values), "w_scale_inv": Tiled.of(scales)}, FP8, torch.float32, "")
    assert torch.equal(tensors["w"].load(), values.float() * torch.kron(scales, torch.ones(1, 5, 6))[:, :7, :8])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "is quantised, but lacks its scales, or its quantization_config"),
        (FP8 | {"weight_block_size": [128, 128]}, "scales do not fit [128, 128] blocks"),
        ({"quant_method": "awq"}, "only fp8 with a weight_block_size and mxfp4"),
    ],
)
def test_values_are_never_taken_without_their_scales(tmp_path, refusal, settings, message):
    _as_fp8(tmp_path / "hf", quantization_config=settings)
    assert message in refusal("inspect", tmp_path / "hf")


def test_damaged_scales_are_refused(tmp_path, refusal):
    _as_mxfp4(folder := tmp_path / "hf")
    whole = released.weights(folder)
    key = "model.layers.1.mlp.experts.down_proj_scales"
    scales = whole.pop(key)
    for tensors, message in [
        (whole, "down_proj_blocks is quantised, but lacks its scales"),
        (whole | {key: scales.mT.contiguous()}, "MXFP4 has 16 bytes for each byte of scale"),
        (whole | {key: scales.float()}, "scales of torch.float32"),
    ]:
        released.rewrite(folder, tensors, released.config(folder))
        assert message in refusal("convert", folder, tmp_path / "out", "--to", "torch")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1])
    assert "is truncated" in refusal("convert", folder, tmp_path / "out", "--to", "torch")
