"""`MOEKIT_INSTALL`, through moekit.pth, in programs that do not mention moekit."""

import os
import shutil
import sys
import textwrap

import pytest

from tests.environment import ROOT, needs
from tests.integration.commands import MOEKIT, finish, start


@pytest.fixture
def python(tmp_path):
    """Runs a script, with the checkout's moekit.pth whichever version is installed."""
    shutil.copy(ROOT / "moekit/moekit.pth", tmp_path)
    (tmp_path / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(tmp_path)!r})")
    path = os.pathsep.join(filter(None, [str(tmp_path), str(ROOT), os.environ.get("PYTHONPATH")]))

    def run(value, source, command=(sys.executable,)):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        environment = {"PYTHONPATH": path, "MOEKIT_INSTALL": value, "CUDA_VISIBLE_DEVICES": ""}
        return finish(start(*command, "script.py", environment=environment, cwd=tmp_path))

    return run


@pytest.mark.parametrize(("value", "loaded"), [("", "[]"), ("1", "['moekit']")])
def test_other_programs_import_nothing_of_ours_or_with_the_variable_nothing_heavy(python, value, loaded):
    source = "import sys; print([name for name in ('moekit', 'torch', 'megatron', 'typer') if name in sys.modules])"
    assert python(value, source) == (0, f"{loaded}\n", "")


@needs("typer", "rich")
def test_it_cannot_be_combined_with_stocks_layer(python):
    status, _, err = python("1", "", [*MOEKIT, "run", "--layer=stock"])
    assert status == 1
    assert "MOEKIT_INSTALL chooses the layer" in err


@pytest.mark.slow
@pytest.mark.any_version
@needs("megatron-core", "typer", "rich")
def test_a_bad_value_ends_even_a_program_that_catches_errors(python):
    status, out, err = python("bakend=cpu", "try:\n import megatron.core\nexcept Exception:\n print('went on')")
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith("moekit: MOEKIT_INSTALL: bakend: swap_moe takes only")


@pytest.mark.slow
@needs("megatron-core", "typer", "rich")
def test_a_spawned_rank_builds_our_layer_with_our_options(python):
    source = """
        import multiprocessing

        def rank():
            import megatron.core
            import torch
            from moekit.megatron import cpu_host  # for want of a GPU
            from tests.megatron_setup import build_layer, make_config, start, stock_spec

            with cpu_host():
                torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
                start()
                config = make_config()
                layer = build_layer(stock_spec(config), config)
                layer(torch.ones(3, 1, 16))
            print(layer.router.bias, flush=True)

        if __name__ == "__main__":
            process = multiprocessing.get_context("spawn").Process(target=rank)
            process.start()
            process.join()
    """
    _, out, err = python("router_bias=false, backend=grouped_mm", source)
    assert out.splitlines()[-2:] == [
        "moekit | router: moekit's | dispatcher: moekit's, local | experts: moekit's, fused | back end: grouped_mm",
        "None",
    ], err
