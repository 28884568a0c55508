"""`moekit run` shows a script what Python would, and prepares Megatron when the script imports it."""

import sys
import textwrap
from functools import partial

import pytest

from tests.environment import needs
from tests.integration.commands import MOEKIT, finish, start, succeed

pytestmark = needs("typer", "rich")

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def run(*words, **options):
    return finish(start(*MOEKIT, "run", *words, environment=NO_GPU, **options))


def as_under_python(tmp_path, source, *flags):
    write(tmp_path / "job/script.py", source)
    expected = finish(start(sys.executable, "job/script.py", *flags, cwd=tmp_path))
    assert run("--layer=stock", "job/script.py", *flags, cwd=tmp_path) == expected
    return expected


def test_the_script_sees_what_python_shows_it(tmp_path):
    source = """
        import atexit, sys
        print(__name__, __file__, __spec__, __package__, sys.argv, sys.path, type(__builtins__))
        print("torch" in sys.modules, "megatron" in sys.modules)
        atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
    """
    flags = ["--help", "--set", "a=1", "--", "--layer", "", "-x"]
    status, out, _ = as_under_python(tmp_path, source, *flags)
    assert status == 0
    assert str(flags)[1:] in out


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('why')", 1),
        ("def read(): open('missing')\nread()", 1),
        ("raise EOFError", 1),  # which the command's own library would turn into "Aborted"
        ("def (", 1),
    ],
)
def test_the_exit_status_and_the_traceback_are_the_scripts(tmp_path, source, status):
    assert as_under_python(tmp_path, source)[0] == status


def test_a_spawned_worker_finds_the_scripts_classes(tmp_path):
    source = """
        import multiprocessing

        class Sample:
            def size(self):
                return 3

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(Sample().size))
    """
    assert as_under_python(tmp_path, source)[1] == "3\n"


def test_a_script_that_never_imports_megatron_gets_a_warning(tmp_path):
    status, _, err = run(write(tmp_path / "script.py", "raise SystemExit"))
    assert status == 0
    assert "warning: the script did not import Megatron" in err


def refusal(tmp_path, *flags, run=run):
    status, out, err = run(*flags, write(tmp_path / "script.py", "print('started')"))
    assert (status, out, err.count("\n")) == (1, "", 1), err
    return err


def test_bad_flags_are_one_line(tmp_path):
    assert "--layer stock does not use" in refusal(tmp_path, "--layer=stock", "--set=backend=cpu")
    assert "missing.py is not a file" in refusal(tmp_path, "missing.py")


@pytest.mark.slow
@pytest.mark.any_version
@needs("megatron-core")
def test_a_bad_keyword_is_one_line_before_the_script_starts(tmp_path):
    from tests.integration.forked import run_moekit

    assert "Did you mean backend?" in refusal(tmp_path, "--set", "bakend=cpu")
    for assignment, message in (("per_document_loss=maybe", "expected true or false"), ("backend=quick", "'quick'")):
        assert message in refusal(tmp_path, "--set", assignment, run=partial(run_moekit, "run"))


def test_the_scripts_own_megatron_is_used_after_its_own_environment(tmp_path):
    write(tmp_path / "megatron/__init__.py", "import os; raise SystemExit('mine, ' + os.environ['SET_BY_SCRIPT'])")
    script = write(tmp_path / "script.py", "import os; os.environ['SET_BY_SCRIPT'] = 'in time'; import megatron.core")
    status, _, err = run(script)
    assert (status, err.splitlines()[-1]) == (1, "mine, in time")


@pytest.mark.slow
@needs("megatron-core")
def test_one_rank_builds_a_layer_for_gpus_with_our_keywords(tmp_path):
    write(tmp_path / "transformer_engine/__init__.py", "raise OSError('libcuda.so.1')")
    source = """
        import sys
        assert "torch" not in sys.modules
        import transformer_engine.pytorch as te
        print(te.Linear.__module__.partition(".")[0])

        import torch
        import moekit.megatron
        from megatron.core import parallel_state, tensor_parallel
        from megatron.core.models.gpt import GPTModel, gpt_layer_specs
        from megatron.core.transformer import TransformerConfig

        assert moekit.megatron.__spec__.loader is moekit.megatron.__loader__
        torch.cuda.set_device(0)
        torch.distributed.init_process_group("nccl")
        parallel_state.initialize_model_parallel()
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        config = TransformerConfig(
            num_layers=1, hidden_size=8, num_attention_heads=1, num_moe_experts=2, moe_permute_fusion=True
        )
        layer = GPTModel(config, gpt_layer_specs.get_gpt_layer_local_spec(2), 8, 8).cuda().decoder.layers[0].mlp
        layer(torch.ones(3, 1, 8, device="cuda"))
        print(isinstance(layer, moekit.megatron.MoELayer), layer.router.bias)
    """
    status, out, err = run("--set", "router_bias=false", write(tmp_path / "script.py", source))
    assert status == 0, err
    assert {"moekit", "True None"} <= set(out.splitlines())
    (line,) = [line for line in err.splitlines() if "rehearsal on the CPU" in line]
    assert "Transformer Engine's modules in plain torch" in line
    assert "moe_permute_fusion=False" in line


WITH_PEFT = """
import torch
from peft import LoraConfig, get_peft_model

import megatron.core

get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), LoraConfig(r=2, target_modules=["0"]))
print("adapted")
"""


@pytest.mark.slow
@pytest.mark.any_version
@needs("peft")
def test_a_script_that_uses_peft_runs_with_the_variable_set_too(tmp_path):
    (tmp_path / "script.py").write_text(WITH_PEFT)
    assert "adapted" in succeed(*MOEKIT, "run", tmp_path / "script.py", environment={"MOEKIT_INSTALL": "1"})
