"""`export_lora`: real PEFT and transformers must give the logits of Megatron's adapted model."""

import json
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file

from moekit import checkpoint
from moekit.megatron import add_lora, export_lora
from tests.environment import needs, needs_megatron
from tests.megatron_setup import build_gpt, make_config, start
from tests.ranks import run_on
from tests.tensors import assert_near
from tests.unit_tests.checkpoint import released
from tests.unit_tests.checkpoint.megatron_runs import logits
from tests.unit_tests.checkpoint.released import TOKENS, VOCAB
from tests.unit_tests.megatron.test_lora import GATED, add_trained_lora

pytestmark = needs("peft", "transformers>=5.27")
slow = partial(pytest.param, marks=pytest.mark.slow)


def _adapt_and_export(folder, gpt):
    gpt.requires_grad_(False)
    gpt.config.moe_router_bias_update_rate = 0
    for layer in gpt.decoder.layers:  # and not GLM's MTP layer
        if layer.is_moe_layer:
            add_trained_lora(layer.mlp)
    export_lora(gpt, folder / "default", folder / "hf")
    export_lora([gpt], folder / "stacked", folder / "hf", stack_experts=True)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("Mixtral", {"ep": 2}),
        slow("GLM-4.5", {"tp": 2}),
        slow("gpt-oss", {"ep": 2}),
        pytest.param("Granite", {"ep": 2}, marks=[pytest.mark.slow, needs_megatron("0.17")]),
    ],
)
@torch.no_grad()
def test_peft_and_transformers_give_megatrons_logits(tmp_path, name, layout):
    from peft import PeftModel

    source = released.save(tmp_path / "hf", name)
    args = checkpoint.convert(source, tmp_path / "megatron", "torch_dist", **layout).target.args
    adapt = partial(_adapt_and_export, tmp_path)
    expected = run_on(2, logits, tmp_path / "megatron", args, TOKENS, True, adapt)[0][..., :VOCAB]
    assert (released.logits(source) - expected).abs().max() > 0.01
    for folder in (tmp_path / "default", tmp_path / "stacked"):
        assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
        assert_near(PeftModel.from_pretrained(released.load(source), folder)(TOKENS).logits, expected)
        model = released.load(source)
        model.load_adapter(str(folder))
        assert_near(model(TOKENS).logits, expected)
    if name == "Mixtral":  # under the names of the released weights, which inference servers go by
        stored = {key.replace(".lora_A", "") for key in load_file(tmp_path / "default/adapter_model.safetensors")}
        assert {f"base_model.model.{key}" for key in released.weights(source) if ".experts." in key} < stored


def _stages_and_refusals(folder):
    def adapted(pp, **fields):
        start(pp=pp)
        sizes = {"hidden_size": 16, "moe_ffn_hidden_size": 24, "num_moe_experts": 4, "num_layers": 2}
        gpt = build_gpt(make_config(**GATED | {"activation_func": F.silu} | sizes | fields), True).requires_grad_(False)
        add_lora(gpt, 2, 4)
        for layer in gpt.decoder.layers:
            layer.mlp.experts.lora.fc2_b.data.fill_(layer.layer_number)
        return gpt

    def refuses(message, gpt, base="hf", target="refused"):
        with pytest.raises(ValueError, match=message):
            export_lora(gpt, folder / target, folder / base)

    gpt = adapted(2)
    export_lora(gpt, folder / "stages", folder / "hf")
    refuses("already exists", gpt, target="stages")
    refuses(r"has no config\.json", gpt, base="stages")
    gpt.decoder.layers[0].mlp.router.weight.requires_grad_(dist.get_rank() == 1)
    refuses(r"router\.weight changes in training too", gpt)
    export_lora(gpt, folder / "ignored", folder / "hf", ignore_other_changes=True)
    refuses("expert_bias", adapted(1, moe_router_score_function="sigmoid", moe_router_enable_expert_bias=True))
    if hasattr(gpt.config, "moe_router_quantile_balancing_estimation_scope"):
        refuses("quantile", adapted(1, moe_router_load_balancing_type="quantile_balancing", moe_aux_loss_coeff=0))
    refuses(r"fc1_b of layer 0 is \[4, 2, 8, 2\], but .* needs \[4, 2, 24, 2\]", adapted(1, moe_ffn_hidden_size=8))
    refuses(r"are of layers \[0\], but", adapted(1, num_layers=1))
    refuses("has no adapters from add_lora", build_gpt(make_config(), True))


def test_stages_are_joined_and_what_an_adapter_cannot_hold_is_refused(tmp_path):
    released.save(tmp_path / "hf", "Mixtral")
    run_on(2, _stages_and_refusals, tmp_path)
    stored = load_file(tmp_path / "stages/adapter_model.safetensors")
    for layer in (0, 1):
        key = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.3.w2.lora_B.weight"
        assert (stored[key] == layer + 1).all()
    assert json.loads((tmp_path / "stages/adapter_config.json").read_text())["lora_alpha"] == 4
    assert not (tmp_path / "refused").exists()
