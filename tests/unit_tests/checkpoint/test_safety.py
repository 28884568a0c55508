"""Bad input gets one line, no code in a file runs, and a failure leaves nothing behind."""

import enum
import os
import pickle
import resource
import signal
import zipfile

import numpy as np
import pytest
import torch

from moekit import checkpoint
from tests.traps import MakesFolder, edit_index
from tests.unit_tests.checkpoint import released
from tests.unit_tests.checkpoint.files import TRACKER, assert_same, load, random_model, save, states

SHARD = "iter_0000007/mp_rank_01_001/model_optim_rng.pt"


class Schedule(enum.Enum):
    BLOCK = 2


@pytest.fixture
def ranks():
    return states(random_model(2, experts=0), [1, 1], tp=2)


@pytest.fixture
def source(tmp_path, ranks):
    return save(tmp_path / "source", ranks)


@pytest.fixture
def distributed(tmp_path, source):
    checkpoint.convert(source, tmp_path / "distributed", "torch_dist")
    return tmp_path / "distributed/iter_0000007"


def _cut(path, keep=0.9):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * keep)])


def _edit(path, change):
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / SHARD).unlink(), f"{SHARD} is missing"),
        (lambda root: (root / SHARD).parent.rename(root / "away"), "lacks mp_rank_01_001, of TP 2, PP 2"),
        (lambda root: (root / "iter_0000007/mp_rank_02_000").mkdir(), "has mp_rank_02_000, which TP 2"),
        (lambda root: _cut(root / SHARD), f"{SHARD} is truncated"),
        (lambda root: _cut(root / SHARD, 0), f"{SHARD} is truncated"),
        (lambda root: torch.save({}, root / SHARD, _use_new_zipfile_serialization=False), "torch.save 1.6 or newer"),
        (lambda root: torch.save([1], root / SHARD), "has no model in it"),
        (lambda root: _edit(root / SHARD, lambda state: state.update(iteration=8)), "differ in iteration"),
        (lambda root: _edit(root / SHARD, lambda state: state["model"].popitem()), "lacks output_layer.weight"),
        (
            lambda root: _edit(root / SHARD, lambda state: state["model"]["output_layer.weight"].add_(1)),
            "copies of embedding.word",
        ),
        (
            lambda root: _edit(root / SHARD, lambda state: state["model"]["output_layer.weight"].resize_(2)),
            "do not fit together",
        ),
        (lambda root: (root / TRACKER).write_text("../7"), "should hold an iteration's number"),
        (lambda root: (root / TRACKER).write_text(""), "should hold an iteration's number"),
        (lambda root: (root / TRACKER).write_text("8"), "iter_0000008 is missing"),
        (lambda root: (root / TRACKER).unlink(), "If iter_0000007 in it is whole"),
        (
            lambda root: (root / "iter_0000007/run_config.yaml").write_text("a: !!python/name:os.system"),
            "not plain YAML",
        ),
    ],
)
def test_a_damaged_source(tmp_path, source, refusal, spoil, message):
    spoil(source)
    assert message in refusal("reshard", source, tmp_path / "out", "--pp", 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 3", "does not divide the model's 8 attention heads"),
        ("--tp 8", "cannot be cut into 16 equal pieces"),
        ("--tp 0", "whole number from 1"),
        ("--pp 3", "2 layers do not divide into 3"),
        ("--ep 2", "the model has none"),
        ("--pp 1 --virtual-stages 2", "more than one pipeline stage"),
        ("--pp 1 --stage-layers 1,1", "a number for each of --pp"),
        ("--stage-layers 1;1", "such as 3,2,2"),
        ("--arg num_layers=3", "should have layers 0 to 2"),
        ("--arg num_layers=many", "should be a whole number"),
        ("--arg mtp_num_layers=1000000000000", "should be a whole number up to 65,536"),
        ("--arg swiglu", "an equals sign"),
        ("--split weight=up", "should end in an axis"),
        ("--split weight=5", "gives axis 5"),
    ],
)
def test_a_bad_flag(tmp_path, source, refusal, flags, message):
    assert message in refusal("reshard", source, tmp_path / "out", *flags.split())


def test_a_layer_that_lacks_what_the_others_have(tmp_path, refusal):
    model = random_model(2, experts=0)
    del model.layers[1]["input_layernorm.weight"]
    assert "lacks decoder.layers.1.input_layernorm.weight" in refusal("inspect", save(tmp_path / "a", states(model)))


def _point_outside(index):
    next(iter(index.storage_data.values())).relative_path = "../../source/__0_0.distcp"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "__0_0.distcp").unlink(), "__0_0.distcp is missing"),
        (lambda folder: _cut(folder / "__0_0.distcp"), "__0_0.distcp is truncated"),
        (lambda folder: (folder / ".metadata").unlink(), "the save did not finish"),
        (lambda folder: _cut(folder / ".metadata"), ".metadata is damaged"),
        (lambda folder: (folder / "common.pt").unlink(), "common.pt is missing"),
        (lambda folder: edit_index(folder, _point_outside), "points outside its folder"),
        (
            lambda folder: edit_index(
                folder, lambda index: index.state_dict_metadata["decoder.layers.mlp.linear_fc2.weight"].chunks.pop()
            ),
            "lacks parts of",
        ),
    ],
)
def test_a_damaged_distributed_source(distributed, refusal, spoil, message):
    spoil(distributed)
    assert message in refusal("inspect", distributed)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"pipeline_model_parallel_layout": "(t*9999t*9999)*9999"}, "limit of 262,144 layers and stages"),
        ({"pipeline_model_parallel_size": 65536, "virtual_pipeline_model_parallel_size": 65536}, "65,536 stages"),
    ],
)
def test_a_layout_that_would_fill_the_memory(distributed, args, message):
    with pytest.raises(checkpoint.RunError, match=message):
        checkpoint.read(distributed, checkpoint.Hints(args=args))


@pytest.mark.parametrize(("shape", "message"), [((10**9, 4), "too few"), ((10**9, 0), "limit of 65,536 layers")])
def test_an_index_that_claims_a_huge_tensor(distributed, refusal, shape, message):
    def enlarge(index):
        entry = index.state_dict_metadata["decoder.layers.mlp.linear_fc2.weight"]
        del entry.chunks[1:]
        entry.size = entry.chunks[0].sizes = torch.Size((*shape, 1))

    edit_index(distributed, enlarge)
    assert message in refusal("inspect", distributed)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"num_nextn_predict_layers": 10**9},
            "num_nextn_predict_layers 1,000,000,000, which is over the limit of 4,096",
        ),
        (
            {"num_nextn_predict_layers": 4096, "n_routed_experts": 4096},
            "experts in all layers, which is over the limit",
        ),
    ],
)
def test_mtp_layers_count_towards_the_limits(tmp_path, refusal, fields, message):
    folder = released.save(tmp_path / "hf", "GLM-4.5")
    released.rewrite(folder, released.weights(folder), released.config(folder) | fields)
    assert message in refusal("inspect", folder)


@pytest.mark.parametrize(
    ("key", "shape"), [("router.weight", (10**9, 0)), ("experts.local_experts.999999999.linear_fc1.weight", (8, 4))]
)
def test_a_tensor_that_claims_a_billion_experts(tmp_path, refusal, key, shape):
    ranks = states(random_model(1), optimizer=False)
    ranks["mp_rank_00"]["model"][f"decoder.layers.0.mlp.{key}"] = torch.zeros(shape)
    assert "1,000,000,000 experts in a layer, which is over the limit" in refusal(
        "inspect", save(tmp_path / "a", ranks)
    )


def test_no_code_in_a_file_runs(tmp_path, source, distributed, command, refusal):
    trap, name = MakesFolder(tmp_path / "ran"), f"{os.mkdir.__module__}.mkdir"
    _edit(source / SHARD, lambda state: state.update(extra=trap))
    assert f"holds {name}, which is not on the allowlist" in refusal("inspect", source)
    assert command("reshard", source, tmp_path / "out", "--allow-class", name)[0] == 0

    edit_index(distributed, lambda index: setattr(index, "planner_data", trap))
    assert f"holds {name}, which was not run" in command("inspect", distributed)[1]
    (distributed / ".metadata").write_bytes(pickle.dumps(trap))
    assert name in refusal("inspect", distributed)
    assert not (tmp_path / "ran").exists()


def test_objects_that_are_never_built_arrive_as_they_were(tmp_path, ranks):
    np.random.seed(0)
    objects = {
        "schedule": Schedule.BLOCK,
        "numpy": np.random.get_state(),
        "signal": signal.SIGTERM,
        "bytes": [b"", b"\xff"],
    }
    source = save(tmp_path / "a", {name: state | objects for name, state in ranks.items()})
    hints = checkpoint.Hints(allow_classes=[f"{__name__}.Schedule"])
    checkpoint.reshard(source, tmp_path / "b", tp=1, pp=1, hints=hints)
    path = tmp_path / "b/iter_0000007/mp_rank_00/model_optim_rng.pt"
    found = torch.load(path, weights_only=False)
    np.testing.assert_equal({key: found[key] for key in objects}, objects)
    assert found["schedule"] is Schedule.BLOCK
    assert zipfile.ZipFile(path).testzip() is None
    steps = [state["step"] for state in found["optimizer"]["state"].values()]
    assert len({step.data_ptr() for step in steps}) == len(steps) > 1


@pytest.mark.parametrize("tracker", [b"\xef\xbb\xbf7\r\n", " 0000007\n\n".encode("utf-16"), None])
def test_trackers_as_people_save_them_and_an_iterations_own_folder(tmp_path, source, ranks, tracker):
    (source / TRACKER).write_bytes(tracker or b"999")
    checkpoint.reshard(source if tracker else source / "iter_0000007", tmp_path / "out")
    assert_same(load(tmp_path / "out"), ranks)


def test_the_source_is_never_written_and_no_target_is_replaced(tmp_path, source, refusal):
    def contents():
        return {path: path.read_bytes() for path in source.rglob("*.*")}

    before = contents()
    for tensor in checkpoint.read(source).weights.values():
        tensor.load().zero_()
    (tmp_path / "link").symlink_to(source)
    assert "inside the source" in refusal("reshard", source, tmp_path / "link/new")
    assert "already exists" in refusal("reshard", source, source)
    assert contents() == before


@pytest.mark.parametrize("to", ["torch", "torch_dist"])
def test_a_write_that_fails_leaves_nothing(tmp_path, source, refusal, to):
    """A limit on a file's size stands for the full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        error = refusal("convert", source, tmp_path / "out", "--to", to)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot make" in error
    assert "File too large" in error
