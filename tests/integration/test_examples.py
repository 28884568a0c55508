import re
import runpy
import sys
from pathlib import Path

from tests.integration.commands import succeed

ROOT = Path(__file__).parents[2]


def test_the_megatron_example_learns():
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *loopback, "--nproc-per-node=2"]
    losses = [float(each) for each in re.findall(r"loss (\S+)", succeed(*torchrun, ROOT / "examples/megatron_gpt.py"))]
    assert losses[-1] < losses[0] / 4


def test_the_first_code_in_the_api_page_runs(tmp_path):
    (tmp_path / "api.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)[1])
    names = runpy.run_path(str(tmp_path / "api.py"))
    assert names["y"].shape == names["x"].shape
    assert names["stats"].tokens_per_expert.sum() == 2 * 16 * 4
