"""Checkpoints across layouts, and transformers' folders in both directions."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moekit
from tests.crossings import crossed, exhaustive
from tests.tensors import assert_near
from tests.traps import TRAP_NAME, MakesFolder, trap_entry, trap_index
from tests.unit_tests.sharding.models import batch_for, build, mesh_of, on_mesh, one_process

BIASED = {"moefy": {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}}
MODELS = {"BloomForCausalLM": BIASED, "MixtralForCausalLM": {}, "Qwen3MoeForCausalLM": {"tie_word_embeddings": True}}


def adam(model):
    """Two groups with their own rates. With a tiny eps, Adam would turn the rounding in a zero gradient into a step."""
    parameters = list(model.parameters())
    groups = [{"params": [each for each in parameters if (each.ndim == 1) == flat]} for flat in (True, False)]
    return torch.optim.AdamW([groups[0] | {"lr": 0.02}, groups[1]], lr=0.01, eps=1e-4)


def train(model, optimizer, steps, step_loss):
    losses = []
    for step in steps:
        losses.append(step_loss(model, batch_for("ForCausalLM", seed=step), 2))
        optimizer.step()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] *= 0.7
    return losses


def _leg(mesh, name, fields, path, steps, **options):
    """Resumes on the meta device, unless it is the first."""
    with torch.device("meta" if steps[0] else "cpu"):
        sharded = moekit.sharding.shard(build(name, **fields), mesh, **options)
    optimizer = adam(sharded)
    if steps[0]:
        assert sharded.load(path, optimizer) == {"next": steps[0]}
    losses = train(sharded, optimizer, steps, type(sharded).forward_backward)
    sharded.save(path, optimizer, {"next": steps[-1] + 1})
    return losses


@pytest.mark.parametrize("name", ["BloomForCausalLM", *map(exhaustive, ["MixtralForCausalLM", "Qwen3MoeForCausalLM"])])
@pytest.mark.slow
def test_a_run_goes_through_four_layouts_with_the_losses_of_one_process(name, tmp_path):
    reference = build(name, **MODELS[name])
    optimizer = adam(reference)
    if hasattr(reference.config, "moekit"):
        optimizer.register_step_post_hook(lambda *_: moekit.update_expert_bias(reference))
    expected, losses = train(reference, optimizer, range(8), one_process), []
    for leg, sizes in enumerate([{"pp": 2, "tp": 2}, {"dp": 2, "ep": 2}, {"dp": 2, "tp": 2}, {"pp": 2, "ep": 2}]):
        losses += on_mesh(sizes, _leg, name, MODELS[name], tmp_path / "run", [2 * leg, 2 * leg + 1])[0]
        (tmp_path / "run" / f"notes{leg}.txt").write_text("the user's")
    assert_near(torch.stack(losses), torch.stack(expected))
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert len(list(tmp_path.glob("run/notes*"))) == 4


def test_dropout_resumes_too(tmp_path):
    arguments = {"pp": 2, "tp": 2}, _leg, "BloomForCausalLM", {"hidden_dropout": 0.3, "attention_dropout": 0.3}
    unbroken = on_mesh(*arguments, tmp_path / "unbroken", [0, 1, 2])[0]
    assert [
        *on_mesh(*arguments, tmp_path / "run", [0])[0],
        *on_mesh(*arguments, tmp_path / "run", [1, 2])[0],
    ] == unbroken


def _through(mesh, name, fields, source, target):
    with torch.device("meta"):
        sharded = moekit.sharding.shard(build(name, **fields), mesh)
    with pytest.raises(RuntimeError, match=r"was on the meta device\. Call load_pretrained or load first"):
        sharded.forward(batch_for(name))
    sharded.load_pretrained(source)
    sharded.save_pretrained(target)
    return sharded.forward(batch_for(name)).logits


@pytest.mark.parametrize(
    ("name", "sizes"), crossed(MODELS, [{"pp": 2, "tp": 2}, {"dp": 2, "ep": 2}, {"dp": 2, "tp": 2}]), ids=str
)
def test_a_model_on_the_meta_device_loads_its_share_and_exports_to_the_bit(name, sizes, tmp_path):
    fields = MODELS[name] | ({"num_local_experts": 6} if "Mixtral" in name else {})  # which FSDP cuts by rows
    reference = build(name, **fields).eval()
    reference.save_pretrained(tmp_path / "in", max_shard_size="20kB")
    for logits in on_mesh(sizes, _through, name, fields, tmp_path / "in", tmp_path / "out"):
        assert_near(logits, reference(**batch_for(name)).logits)
    load = moekit.load_moefied if "moefy" in fields else transformers.AutoModelForCausalLM.from_pretrained
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), reference.cpu().state_dict(), rtol=0, atol=0)


def _other_head(mesh, source):
    with torch.device("meta"):
        headless, classifier = (
            moekit.sharding.shard(build(f"Llama{each}"), mesh) for each in ("Model", "ForTokenClassification")
        )
    headless.load_pretrained(source)
    with pytest.warns(UserWarning, match=r"has no score\.(weight|bias), which starts at random"):
        classifier.load_pretrained(source)
    batch = batch_for("Model")
    return headless.forward(batch).last_hidden_state, classifier.forward(batch).logits


def test_the_files_may_be_those_of_another_head(tmp_path):
    reference = build("LlamaForCausalLM", tie_word_embeddings=False)
    reference.save_pretrained(tmp_path)
    hidden, logits = on_mesh({"pp": 2, "tp": 2}, _other_head, tmp_path)[0]
    assert_near(hidden, reference.model(**batch_for("Model")).last_hidden_state)
    assert 0.01 < logits.std() < 1


def _bad_folders(mesh, folder):
    sharded = moekit.sharding.shard(build("MixtralForCausalLM", seed=5), mesh)
    before = sharded.forward(batch_for("Model")).logits
    for name, message in {
        "lacking": "lacks model.norm.weight",
        "one expert less": "lacks layers.2.block_sparse_moe.experts.3.w2.weight",
        "more": "no place for layers.3.mlp.gate.weight",
        "wider": r"saved norm.weight is \[17\], but the model's is \[16\]",
        "nowhere": "is not a folder",
    }.items():
        with pytest.raises(ValueError, match=message):
            sharded.load_pretrained(folder / name)
    assert torch.equal(sharded.forward(batch_for("Model")).logits, before)


def test_files_that_do_not_fit_change_nothing(tmp_path):
    build("MixtralForCausalLM").save_pretrained(tmp_path)
    for name, changes in {
        "lacking": {"model.norm.weight": None},
        "one expert less": {"model.layers.2.block_sparse_moe.experts.3.w2.weight": None},
        "more": {"model.layers.3.mlp.gate.weight": torch.ones(1)},
        "wider": {"model.norm.weight": torch.ones(17)},
    }.items():
        tensors = load_file(tmp_path / "model.safetensors") | changes
        (tmp_path / name).mkdir()
        save_file(
            {key: each for key, each in tensors.items() if each is not None}, tmp_path / name / "model.safetensors"
        )
    on_mesh({"pp": 2, "ep": 2}, _bad_folders, tmp_path)


def _other_routing(mesh, folder):
    sharded = moekit.sharding.shard(build("BloomForCausalLM", {"moe_aux_loss_coeff": 0.0}), mesh)
    sharded.load_pretrained(folder / "same")
    for name, message in {"top-3": "moe_router_topk=3 in .*, and 2 in this model", "dense": "is dense, and"}.items():
        with pytest.raises(ValueError, match=message):
            sharded.load_pretrained(folder / name)
    sharded.save_pretrained(folder / "out")


def test_a_converted_model_must_route_as_the_saved_one_and_takes_its_generation_settings(tmp_path):
    for name, moefy in {"same": {}, "top-3": {"top_k": 3}, "dense": None}.items():
        model = build("BloomForCausalLM", moefy)
        model.generation_config.max_new_tokens = 17
        model.save_pretrained(tmp_path / name)
    on_mesh({"dp": 2, "ep": 2}, _other_routing, tmp_path)
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").max_new_tokens == 17


def _save(mesh, path):
    sharded = moekit.sharding.shard(build("BloomForCausalLM"), mesh)
    sharded.save(path / "bare")
    with pytest.raises(ValueError, match="only tensors and plain Python values"):
        sharded.save(path / "bare", extra={"mesh": mesh_of})
    with pytest.raises(ValueError, match="already exists, and is not an empty folder"):
        sharded.save(path)
    sharded.save(path / "run", adam(sharded))


def _refused(mesh, path, message, fields=None, optimizer=adam):
    sharded = moekit.sharding.shard(build("BloomForCausalLM", **fields or {}), mesh)
    with pytest.raises(ValueError, match=re.escape(message)):
        sharded.load(path, optimizer(sharded))


def _sgd(model):
    return torch.optim.SGD(model.parameters())


def _one_group(model):
    return torch.optim.AdamW(model.parameters())


def _foreign(model):
    return adam(torch.nn.Linear(2, 2))


def test_no_pickle_in_a_checkpoint_is_run(tmp_path):
    sizes = {"pp": 2, "dp": 2}
    marker = tmp_path / "ran"
    on_mesh(sizes, _save, tmp_path)
    spoilers = {
        ".metadata": lambda folder: trap_index(folder, marker),
        "trap.distcp": lambda folder: trap_entry(folder, marker, "h.0.input_layernorm.weight"),
        "values.pt": lambda folder: torch.save(MakesFolder(marker), folder / "values.pt"),
    }
    for number, (file, spoil) in enumerate(spoilers.items()):
        folder = shutil.copytree(tmp_path / "run", tmp_path / str(number))
        spoil(folder)
        on_mesh(sizes, _refused, folder, f"{file} holds {TRAP_NAME}")
        assert not marker.exists()


def test_checkpoints_that_do_not_fit(tmp_path):
    sizes, run = {"pp": 2, "dp": 2}, tmp_path / "run"
    on_mesh(sizes, _save, tmp_path)
    on_mesh(sizes, _refused, tmp_path, "has no moekit.json")
    on_mesh(sizes, _refused, tmp_path / "bare", "was saved without an optimizer")
    on_mesh(sizes, _refused, run, "h.2.input_layernorm.weight is [16] there, and absent here", {"n_layer": 2})
    on_mesh(sizes, _refused, run, "holds the state of AdamW, not of SGD", optimizer=_sgd)
    on_mesh(sizes, _refused, run, "Build it from sharded.parameters()", optimizer=_foreign)
    on_mesh(sizes, _refused, run, "saved with different settings, but are in one group here", optimizer=_one_group)
    on_mesh(sizes, _refused, run, "Layer 0 has gate=None in", {"moefy": {}})
    (tmp_path / "bare").rename(tmp_path / ".bare.replaced")
    on_mesh(sizes, _refused, tmp_path / "bare", "The checkpoint before it is")
    (run / "__1_0.distcp").write_bytes((run / "__1_0.distcp").read_bytes()[:-1])
    on_mesh(sizes, _refused, run, "__1_0.distcp is truncated")
    (run / "moekit.json").write_text(json.dumps({"format_version": 2}), encoding="utf-8-sig")
    on_mesh(sizes, _refused, run, "has format version 2, and this moekit reads 1")
