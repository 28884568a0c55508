"""`python -m benchmarks.gpu_report.machine DEVICE` says what the report runs on. It fails if that cannot be used."""

import os
import subprocess
import sys

import torch

from moekit.cli.machine import this_machine


def main(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. To try the report on a CPU, pass ARGS=--tiny.")
    here = this_machine(device)
    print(f"{here.describe()}\n{here.system}, {len(os.sched_getaffinity(0))} cores")
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        print(f"{free / 2**30:.0f} of {total / 2**30:.0f} GiB of the GPU's memory are free")
    commit = subprocess.getoutput("git describe --always --dirty 2>/dev/null")
    print(f"Commit: {commit or 'unknown'}")


if __name__ == "__main__":
    main(*sys.argv[1:])
