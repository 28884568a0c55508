"""`moekit run` and the checkpoints of Megatron's training loop: none is lost, and none opens as another model."""

import re
import shutil
from typing import NamedTuple

import pytest
import torch

from tests.environment import ROOT, needs
from tests.integration.serving import EXAMPLE, serving
from tests.integration.test_pretrain import documented_flags

pytestmark = [pytest.mark.slow, needs("megatron-core", "transformers", "typer", "rich")]

OWN_ATTENTION = f"""
import runpy, sys
sys.path.append({str(ROOT)!r})
from moekit.megatron.patching import applied
from tests.stand_ins import local_latent_attention

with applied(local_latent_attention()):
    runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""
JOB = """
--mock-data --tokenizer-type NullTokenizer --seq-length 8 --micro-batch-size 2 --train-iters 4 --lr 0.01 --num-workers 0
--log-interval 1 --eval-iters 0 --eval-interval 9 --save-interval 2 --use-distributed-optimizer --no-one-logger
"""
MODEL = """
--num-layers 1 --hidden-size 16 --num-attention-heads 2 --num-experts 2 --vocab-size 32 --max-position-embeddings 8
--moe-grouped-gemm --disable-bias-linear --init-method-std 0.3 --hidden-dropout 0 --attention-dropout 0
"""
MARK = "moekit-rehearsal.json"


class Result(NamedTuple):
    succeeded: bool
    log: str

    @property
    def losses(self):
        assert self.succeeded, self.log
        return {int(step): float(loss) for step, loss in re.findall(r"iteration +(\d+)/.*lm loss: (\S+)", self.log)}

    @property
    def error(self):
        assert not self.succeeded
        assert "lm loss" not in self.log
        return self.log.strip().splitlines()[-1]


def _serve(folder, device, *options):
    with serving(folder, device, *options) as run:
        yield lambda *flags, **job: Result(*run(" ".join(map(str, (JOB, *flags))).split(), **job))


@pytest.fixture(scope="module")
def rehearse(tmp_path_factory):
    yield from _serve(tmp_path_factory.mktemp("cpu"), "cpu", "--may-differ=rotary_base")


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    """With stock's layer, so that nothing here comes from `install`."""
    yield from _serve(tmp_path_factory.mktemp("gpu"), "gpu", "--layer=stock", "--may-differ=qk_layernorm")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_one_rank_learns_in_bf16_with_no_launcher(rehearse):
    losses = rehearse(*documented_flags(), "--expert-model-parallel-size 1 --train-iters 8 --num-workers 2").losses
    assert losses[8] < losses[1] - 0.3


def test_a_gpu_job_resumes_where_it_was_and_a_rehearsal_only_reads_its_folder(tmp_path, rehearse, on_gpu):
    real, scratch = tmp_path / "real", tmp_path / "scratch"
    expected = on_gpu(MODEL, "--save", real).losses
    assert on_gpu(MODEL, "--load", real, "--ckpt-step 2").losses == {step: expected[step] for step in (3, 4)}
    before = contents(real)
    assert not [path for path in before if path.name == MARK]

    assert "another job has saved iter_0000002" in rehearse(MODEL, "--load", real, "--save", real).error
    losses = rehearse(MODEL, "--load", real, "--ckpt-step 2 --save", scratch).losses
    assert losses == pytest.approx({step: expected[step] for step in (3, 4)}, rel=1e-5)
    assert contents(real) == before

    assert "A rehearsal on the CPU saved" in on_gpu(MODEL, "--load", scratch).error
    assert "A rehearsal on the CPU saved" in on_gpu(MODEL, "--save", scratch).error


def test_a_rehearsal_marks_and_resumes_every_kind_of_checkpoint(tmp_path, rehearse, on_gpu):
    kinds = "--non-persistent-ckpt-type global --non-persistent-save-interval 1"
    flags = (MODEL, "--ckpt-format torch --save-retain-interval 4 --load", tmp_path, "--save", tmp_path)
    assert list(rehearse(*flags, "--exit-interval 2").losses) == [1, 2]
    assert list(rehearse(*flags).losses) == [3, 4]
    assert (
        "A rehearsal on the CPU saved" in on_gpu(MODEL, "--ckpt-format torch --pretrained-checkpoint", tmp_path).error
    )

    folder = tmp_path / "other"
    assert list(rehearse(MODEL, kinds, "--save", folder).losses) == [1, 2, 3, 4]
    checkpoints = list(folder.rglob("iter_*"))
    assert {path.parent.name for path in checkpoints} == {"other", "non_persistent"}
    assert all((path / MARK).is_file() for path in checkpoints)


def test_a_rehearsal_takes_a_gpus_generators_and_leaves_optimizer_state_of_another_order(tmp_path, rehearse, on_gpu):
    from megatron.training import checkpointing  # noqa: F401  # which lets torch load its classes

    expected = on_gpu(MODEL, "--transformer-impl local --ckpt-format torch --save", tmp_path).losses
    (file,) = tmp_path.glob("iter_0000002/*/model_optim_rng.pt")
    state = torch.load(file, weights_only=False)
    philox = torch.arange(16, dtype=torch.uint8)
    for own in state["rng_state"]:
        own |= {"cuda_rng_state": philox, "rng_tracker_states": dict.fromkeys(own["rng_tracker_states"], philox)}
    torch.save(state, file)
    file.with_name("distrib_optim.pt").unlink()

    result = rehearse(MODEL, "--ckpt-format torch --ckpt-step 2 --load", tmp_path)
    assert result.losses[3] == pytest.approx(expected[3], rel=1e-5)
    assert "the optimizer starts afresh" in result.log


def converted(folder, to, model="Qwen3 with YaRN", **spec):
    """A model's folder, and the flags that the conversion prints."""
    from moekit import checkpoint
    from tests.unit_tests.checkpoint import released

    shutil.rmtree(folder / "hf", ignore_errors=True)
    source = released.save(folder / "hf", model, rope_scaling=None, rope_theta=1000000)
    plan = checkpoint.convert(source, folder / to, to, hints=checkpoint.Hints(args=spec))
    return folder / to, plan.notes[-1].partition("Run Megatron with ")[2]


def test_a_converted_model_starts_only_as_the_model_that_it_is(tmp_path, rehearse):
    folder, flags = converted(tmp_path, "torch_dist", transformer_impl="local")
    expected = rehearse(flags, "--train-iters 1").losses

    restored = "--use-checkpoint-args --vocab-size 32 --no-use-tokenizer-model-from-checkpoint-args --train-iters 1"
    error = rehearse(restored, "--transformer-impl local --pretrained-checkpoint", folder).error
    assert "qk_layernorm=True, where the job has False" in error
    assert "layernorm_epsilon=1e-06, where the job has 1e-05" in error
    # A setting that is named, by a flag or by --may-differ, is meant.
    changed = re.sub(r"--rotary-base \d+", "", flags)
    assert rehearse(changed, "--norm-epsilon 1e-5 --train-iters 1").losses != expected  # Megatron's default

    _, fused = converted(tmp_path, "torch", transformer_impl="transformer_engine", moe_grouped_gemm=True)
    assert rehearse(fused, "--train-iters 1").losses == pytest.approx(expected, rel=1e-5)


def test_a_deepseek_loads_for_gpus_and_fails_with_the_local_spec_as_on_a_gpu(tmp_path, rehearse, on_gpu):
    _, fused = converted(tmp_path / "fused", "torch_dist", "DeepSeek-V3")
    _, local = converted(tmp_path / "local", "torch_dist", "DeepSeek-V3", transformer_impl="local")
    fused, local = (flags.replace("'", "") + " --train-iters 2" for flags in (fused, local))
    assert ("--moe-grouped-gemm" in fused, "--moe-grouped-gemm" in local) == (True, False)
    (script := tmp_path / "own_attention.py").write_text(OWN_ATTENTION)
    assert rehearse(fused).losses == pytest.approx(rehearse(local, script=script).losses, rel=1e-5)
    for job in (on_gpu, rehearse):
        assert "unexpected keyword argument 'k_channels'" in job(local).error


def test_a_tensor_with_no_place_or_no_value_stops_a_job(tmp_path, on_gpu):
    _, flags = converted(tmp_path, "torch_dist", transformer_impl="transformer_engine")
    error = on_gpu(flags.replace("--qk-layernorm", "")).error  # whose setting may differ here, but not its tensors
    assert re.search("it has .*k_layernorm.weight.* the model has no place", error)
    _, flags = converted(tmp_path, "torch", transformer_impl="transformer_engine")
    assert re.search("it lacks .*input_layernorm.weight", on_gpu(flags, "--transformer-impl local").error)
