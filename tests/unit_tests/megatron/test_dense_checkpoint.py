"""A dense checkpoint of either format seeds a converted model of another layout."""

import argparse
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state

from moekit.megatron import moefy_provider
from tests.megatron_setup import Training, start
from tests.ranks import run_on
from tests.unit_tests.megatron.dense_gpt import GATED, build, dense_config, dense_gpt, whole

BIASED = GATED | {"add_bias_linear": True}
SPLIT, VIRTUAL = {"pp": 2, "tp": 2, "etp": 1, "ep": 2}, {"pp": 2, "vp": 2, "ep": 2}


def _save(root, form, layout, fields, **model):
    """As Megatron's training loop lays its files out. Returns the weights."""
    start(**layout, seed=1)
    stages, folder = build(dense_gpt, dense_config(**BIASED | fields), **model), Path(root, "iter_0000007")
    names = ["model"] if len(stages) == 1 else [f"model{index}" for index in range(len(stages))]
    folder.mkdir(exist_ok=True)
    if form != "torch":
        state = {name: stage.sharded_state_dict(metadata=dict(form)) for name, stage in zip(names, stages, strict=True)}
        if not form:
            optimizer, sharding = Training(stages, True).optimizer, {"distrib_optim_sharding_type": "dp_reshardable"}
            state["optimizer"] = optimizer.sharded_state_dict(state, is_loading=True, metadata=sharding)
        dist_checkpointing.save(state, str(folder))
    elif parallel_state.get_data_parallel_rank() == 0:
        tp, pp = parallel_state.get_tensor_model_parallel_rank(), parallel_state.get_pipeline_model_parallel_rank()
        own = folder / (f"mp_rank_{tp:02d}_{pp:03d}" if "pp" in layout else f"mp_rank_{tp:02d}")
        own.mkdir()
        state = {name: stage.state_dict_for_save_checkpoint() for name, stage in zip(names, stages, strict=True)}
        others = {"args": argparse.Namespace(params_dtype=torch.float32), "rng_state": [np.random.get_state()]}
        torch.save(state | others, own / "model_optim_rng.pt")
    Path(root, "latest_checkpointed_iteration.txt").write_text("7")
    return whole(stages)


def _load(path, layout, fields, **model):
    start(**layout, seed=2)
    provider = moefy_provider(dense_gpt, 4, layers=[1], dense_checkpoint=path)
    return whole(build(provider, dense_config(**BIASED | fields), **model))


def _assert_seeded(weights, dense):
    assert weights["decoder.layers.1.mlp.router.weight"].std() > 0.2  # drawn with 0.3
    for key, expected in dense.items():
        if key.startswith("decoder.layers.1.mlp.") and "layer_norm" not in key:
            key, expected = key.replace("mlp.", "mlp.experts.experts."), torch.stack([expected] * 4)
        assert torch.equal(weights[key][: len(expected)], expected), key
        assert not weights[key][len(expected) :].any()


@pytest.mark.parametrize(
    ("form", "saved_in", "fields", "loaded_in", "tied"),
    [
        ({}, SPLIT, {}, VIRTUAL, True),
        ("torch", VIRTUAL, {}, SPLIT, False),
        ({"singleton_local_shards": True}, SPLIT, {}, SPLIT, False),
        ({"non_homogeneous_layers": True}, SPLIT, {}, SPLIT, False),
        ("torch", SPLIT, {"num_layers_in_first_pipeline_stage": 3}, VIRTUAL, True),
    ],
    ids=["stacked", "files of virtual stages", "singleton", "by layer", "files of uneven stages"],
)
def test_every_weight_arrives_in_another_layout(tmp_path, form, saved_in, fields, loaded_in, tied):
    """The model that loads pads its vocabulary further, and initialises nothing."""
    dense = run_on(4, _save, tmp_path, form, saved_in, fields, tied=tied)[0]
    path = tmp_path if tied else tmp_path / "iter_0000007"
    _assert_seeded(run_on(4, _load, path, loaded_in, {"perform_initialization": False}, tied=tied, vocab=64)[0], dense)


def _refusal(path, fields, **model):
    with pytest.raises(ValueError, match=r"checkpoint|Cannot read") as error:
        _load(path, SPLIT, fields, **model)
    return str(error.value)


@pytest.mark.parametrize("form", ["torch", {"non_homogeneous_layers": True}], ids=["torch", "torch_dist"])
def test_another_models_checkpoint_is_an_error_on_every_rank(tmp_path, form):
    run_on(4, _save, tmp_path, form, SPLIT, {})
    for fields, model, message in [
        ({"num_layers": 6}, {}, "it lacks decoder.layers.4."),
        ({"num_layers": 2}, {}, "no place for decoder.layers.2."),
        ({}, {"tied": True}, "no place for output_layer.weight"),
        ({"ffn_hidden_size": 48}, {}, "linear_fc1.weight is [48, 16] in the checkpoint, but [96, 16] in the model"),
    ]:
        for error in run_on(4, _refusal, tmp_path, fields, **model):
            assert message in error


class MakesFolder:
    """Unpickling this runs code."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_in_a_checkpoint_runs(tmp_path):
    (files := tmp_path / "files" / "mp_rank_00").mkdir(parents=True)
    torch.save({"args": MakesFolder(tmp_path / "ran")}, files / "model_optim_rng.pt")
    assert all("add_safe_globals" in error for error in run_on(4, _refusal, files.parent, {}))

    dense = run_on(4, _save, tmp_path, {"non_homogeneous_layers": True}, SPLIT, {})[0]
    index = tmp_path / "iter_0000007" / ".metadata"
    metadata = pickle.loads(index.read_bytes())
    metadata.planner_data = MakesFolder(tmp_path / "ran")
    index.write_bytes(pickle.dumps(metadata))
    _assert_seeded(run_on(4, _load, tmp_path, SPLIT, {})[0], dense)
    assert not (tmp_path / "ran").exists()
