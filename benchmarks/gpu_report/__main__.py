"""Check and measure moekit on one GPU, and write one page that can be pasted into a bug."""

import argparse
import math
import sys
import time
from pathlib import Path

from benchmarks.gpu_report.parts import Parts, workloads
from benchmarks.gpu_report.processes import NOT_RUN, OK, OUT_OF_TIME
from benchmarks.gpu_report.report import Report
from moekit.cli.signals import unwinding_on_signals
from moekit.io.messages import RunError
from tests.environment import leave_torchrun

MINUTES = 8
# What fits into those minutes. With more, each of these grows in proportion. The benchmark gets all that is left.
CHECKING_SECONDS = 165
TUNING_SECONDS = 115
DOCTOR_SECONDS = 30
TIMING_SECONDS = 2  # for each workload
TUNED_PRESETS = 3
LIGER_PRESETS = 2  # it compiles and times about 240 kernels for each H and F


def run_all(report: Report, parts: Parts, scale: float) -> None:
    machine = parts.machine()
    report.run([machine], CHECKING_SECONDS * scale)
    if machine.status != OK:
        last_words = machine.log(report.folder).read_text(errors="replace").strip().rpartition("\n")[2]
        raise RunError(last_words or f"Looking for the GPU {machine.status}.")

    # First all that compiles or checks, at once. Nothing is timed here.
    shapes = {workload.name: workload for workload in workloads(parts.device)}
    presets = list(shapes)
    presets_by_peer = {"sonicmoe": presets, "liger": presets[: math.ceil(LIGER_PRESETS * scale)]}
    warm_ups = {peer: parts.warm_ups(peer, names) for peer, names in presets_by_peer.items()}
    checks = [*([] if parts.is_tiny else [parts.doctor("doctor")]), *parts.tests(), parts.megatron_loop()]
    report.run([*checks, *warm_ups["sonicmoe"], *warm_ups["liger"]], CHECKING_SECONDS * scale)

    # Then one part at a time.
    tuned = presets[: math.ceil(TUNED_PRESETS * scale)]
    seconds = TUNING_SECONDS * scale / len(tuned)
    for name, workload in shapes.items():
        tuner = parts.tuner(workload, seconds)
        tuner.note = "" if name in tuned else "raise --minutes. Its figures are those of the default kernels"
        report.run([tuner], seconds)
    report.run([parts.doctor("doctor-after-tuning", "--only", "tuned shapes")], DOCTOR_SECONDS * scale)

    # A peer that had yet to compile would do so on one core, and leave no time for any figure.
    for peer, shares in warm_ups.items():
        if any(share.status == OUT_OF_TIME for share in shares):
            presets_by_peer[peer] = []
    report.run([parts.race(0 if parts.is_tiny else TIMING_SECONDS * scale, presets_by_peer)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-report", description=__doc__)
    parser.add_argument("--minutes", type=float, default=MINUTES, help="the most time to take. 24 covers everything")
    parser.add_argument("--out", type=Path, help="a new folder for the page and the logs; default: one in runs/")
    parser.add_argument("--tiny", action="store_true", help="try the report itself on the CPU, at toy sizes")
    options = parser.parse_args()
    if not 1 <= options.minutes < math.inf:
        raise RunError(f"--minutes is {options.minutes}, and must be a finite number, 1 or more.")

    leave_torchrun()
    folder = (options.out or Path("runs", time.strftime("gpu-report-%Y%m%d-%H%M%S"))).resolve()
    parts = Parts(folder, "cpu" if options.tiny else "cuda")
    report = Report(folder, 60 * options.minutes, parts.variables(), workloads(parts.device))
    if options.tiny:
        report.remarks.append("**This is the tiny form, on a CPU. Its results say nothing about a GPU.**")
    print(f"This takes at most {options.minutes:g} minutes. The page grows as results come: {report.page}", flush=True)
    try:
        with unwinding_on_signals():
            run_all(report, parts, options.minutes / MINUTES)
    finally:
        if any(part.status == OUT_OF_TIME for part in report.parts):
            report.remarks.append(
                "Compiled kernels are kept, so a part that was only slow gets further in a second run."
            )
        report.write()
        print(f"The page to paste is {report.page}")
    if troubled := [part.name for part in report.parts if part.status not in (OK, NOT_RUN)]:
        raise RunError(f"These parts did not pass: {', '.join(troubled)}.")


if __name__ == "__main__":
    try:
        main()
    except (RunError, OSError) as problem:
        sys.exit(f"error: {problem}")
