"""The program of each rank that launch.py starts: `python -m moekit.cli.bench.worker FOLDER RANK`."""

import gc
import os
import pickle
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

import torch

from moekit.cli.bench import ranks
from moekit.cli.bench.contest import Contest
from moekit.cli.bench.job import Job, Mailbox
from moekit.io.messages import one_line


def work(job: Job, mailbox: Mailbox, index: int) -> None:
    torch.set_num_threads(job.threads)
    rank = ranks.join(index, job.ep, job.device, mailbox.store)
    for number, workload in enumerate(job.workloads):
        contenders = [each for each in job.contenders if number > 0 or each.name not in job.crashed]
        result = Contest(workload, rank, mailbox.running(index).write_text).run(contenders, job.seconds)
        if index == 0:
            mailbox.post_result(number, result)
        gc.collect()
        rank.gather(None)  # no rank goes on to fail, or leaves, before this result is posted


def explain(error: Exception) -> str:
    text = one_line(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
        return "ran out of memory"
    return f"{type(error).__name__}: {text:.300}"


def _end_with_launcher() -> None:
    """The launcher holds the other end of stdin, which closes however it ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(mailbox: Mailbox, index: int) -> None:
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    with suppress(OSError):  # if memory runs out, the kernel should end this process and not the user's others
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        work(pickle.loads(mailbox.job.read_bytes()), mailbox, index)
    except Exception as error:
        traceback.print_exc()
        mailbox.failure(index).write_text(explain(error), encoding="utf-8")
        os._exit(1)  # a normal exit could wait on a collective
    os._exit(0)


if __name__ == "__main__":
    main(Mailbox(Path(sys.argv[1])), int(sys.argv[2]))
