"""`moekit train` through Hopper's kernels: on an sm90 GPU if there is one, and otherwise on their stand-in.

Run as a module, this is the `moekit` command, which then prints the GEMMs that it launched through Gluon.
"""

import sys
from collections import Counter
from unittest.mock import patch

import pytest
import torch

import moekit.cli
from moekit.kernels.experts.triton import tuned
from moekit.kernels.experts.triton.hopper import gl
from moekit.kernels.experts.triton.tiles import Tiling
from tests.environment import needs
from tests.integration.commands import metrics, succeed
from tests.integration.forked import output_of
from tests.unit_tests.kernels.triton.test_hopper import PINGPONG, on_hopper, store
from tests.unit_tests.kernels.triton.test_tuned import file  # noqa: F401

STEPS = 6
TRAIN = "train --dtype=bf16 --ep=1 --layers=1 --hidden-size=32 --expert-size=32 --experts=2 --top-k=2 --seq-length=32"
TRAIN += f" --batch-size=4 --lr=0.02 --steps={STEPS} --sample-tokens=0 --save-every=0"


@pytest.mark.slow
@pytest.mark.any_version
@on_hopper
@needs("megatron-core", "matplotlib")
def test_it_trains_to_the_losses_of_the_cpu_back_end(tmp_path):
    (tmp_path / "a.txt").write_text("The quick brown fox jumps over the lazy dog. " * 40)
    train = [*TRAIN.split(), "--data", tmp_path / "a.txt", "--out"]
    output_of(*train, tmp_path / "cpu", "--backend=cpu")

    store(PINGPONG, torch.bfloat16, hidden=32, width=32, load=128)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = {"MOEKIT_TILES": str(tuned.path()), "TRITON_INTERPRET": str(int(not torch.cuda.is_available()))}
    out = succeed(
        *torchrun,
        "--local-addr=127.0.0.1",
        "-m",
        __name__,
        *train,
        tmp_path / "hopper",
        "--backend=triton",
        environment=environment,
    )

    launched = Counter(out.splitlines()[-1].split())
    assert all(launched[gemm] >= STEPS for gemm in Tiling._fields), launched
    ours, theirs = ([step["loss"] for step in metrics(tmp_path / name)] for name in ("hopper", "cpu"))
    assert ours == pytest.approx(theirs, rel=2e-3)
    assert ours[-1] < ours[0] - 0.5


if __name__ == "__main__":
    with patch.object(gl, "launch", wraps=gl.launch) as launch:
        try:
            moekit.cli.main()
        finally:
            gemms = (call.args[-1].gemm for call in launch.call_args_list)
            print(*(getattr(gemm, "value", gemm) for gemm in gemms))  # compiled, it is a constexpr
