"""`python -m benchmarks.gpu_report.race DEVICE FOLDER SECONDS PEER:PRESET...` is the report's benchmark.

It is `moekit bench` on the targets' workloads, and writes the results and the verdicts into FOLDER after each.
SonicMoE and Liger take part only in the presets that are named with them.
"""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import gpu_targets
from benchmarks.gpu_report.page import VERDICTS
from benchmarks.gpu_report.parts import workloads
from benchmarks.verdicts import DEFAULT
from moekit.cli.bench import launch, report
from moekit.cli.bench.command import check_outcome
from moekit.cli.bench.contenders import choose_contenders
from moekit.cli.bench.contenders.base import Contender, Entrant, Unavailable
from moekit.cli.bench.problem import Problem, check_fits
from moekit.cli.machine import this_machine
from moekit.io.messages import RunError
from moekit.io.text_files import write_whole


def build_if_entered(contender: Contender, entries: list[str], problem: Problem) -> Entrant:
    if contender.role == "peer" and f"{contender.name}:{problem.workload.name}" not in entries:
        raise Unavailable("there was no time to compile it. Raise --minutes")
    return contender.build(problem)


def main(device: str, folder: Path, seconds: float, entries: list[str]) -> None:
    verdicts = {}
    fitting = []
    for workload in workloads(device):
        try:
            check_fits(workload, device)
            fitting.append(workload)
        except RunError as refusal:
            unmeasured = [gpu_targets.not_measured(goal, str(refusal)) for goal in gpu_targets.goals(workload)]
            verdicts[gpu_targets.name_of(workload)] = unmeasured
    write_whole(folder / VERDICTS, json.dumps(verdicts))
    if not fitting:
        raise RunError("No workload fits in this GPU's memory.")

    everyone = choose_contenders([DEFAULT[device], *gpu_targets.RIVALS])
    contenders = [replace(each, build=partial(build_if_entered, each, entries)) for each in everyone]
    here = this_machine(device)
    results = []
    for result in launch.run(fitting, contenders, device, seconds, steady=True, graphs=device == "cuda"):
        results.append(result)
        verdicts[gpu_targets.name_of(result.workload)] = list(gpu_targets.judge(result))
        write_whole(folder / "bench.json", report.as_json(here, results))
        write_whole(folder / VERDICTS, json.dumps(verdicts))
        print(report.as_text(result), end="\n\n")
    check_outcome(results)
    if any(result.row(DEFAULT[device]).status == "failed" for result in results):
        raise RunError(f"{DEFAULT[device]} failed.")


if __name__ == "__main__":
    from benchmarks.gpu_report import race  # under this name, the ranks can import `build_if_entered`

    try:
        race.main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), sys.argv[4:])
    except RunError as problem:
        sys.exit(f"error: {problem}")
