"""The process that launch.py starts: `python -m moekit.cli.doctor.worker DEVICE FIRST FILE`.

It makes the checks from number FIRST on, and adds a line of JSON to FILE for each. It stops after a failure,
which may have broken its CUDA context.
"""

import json
import sys
import time
from pathlib import Path

import torch

from moekit.cli.doctor.checks import NotRun, all_checks
from moekit.io.messages import one_line


def main(device: torch.device, first: int, path: Path) -> None:
    for check in list(all_checks(device).values())[first:]:
        start, status, reason = time.monotonic(), "ok", ""
        try:
            check()
            if device.type == "cuda":
                torch.cuda.synchronize()  # so that a fault is put down to this check
        except NotRun as error:
            status, reason = "not run", str(error)
        except Exception as error:  # a compiler's message ends with its cause
            status, reason = "FAILED", f"{type(error).__name__}: {one_line(error)[-600:]}"
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps([status, reason, time.monotonic() - start]) + "\n")
        if status == "FAILED":
            return


if __name__ == "__main__":
    main(torch.device(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
