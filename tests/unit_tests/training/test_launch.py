from signal import SIGKILL, SIGTERM

import pytest

from moekit.cli.train.launch import name_cause

COMPLAINT = "Rank 0 failed: RuntimeError: Connection closed by peer"


@pytest.mark.parametrize(
    ("exit_codes", "first_report", "cause"),
    [
        ({0: 1, 1: -SIGTERM}, "Training diverged.", "Training diverged."),
        ({0: 1, 1: -SIGTERM}, COMPLAINT, "Rank 1 was killed by SIGTERM."),
        ({0: 1, 1: -SIGKILL}, COMPLAINT, "Rank 1 was killed by SIGKILL."),
        ({0: -SIGTERM, 1: -SIGKILL}, None, "Rank 1 was killed by SIGKILL."),
        ({0: -SIGTERM, 1: 3}, None, "Rank 1 exited with status 3."),
        ({1: -SIGTERM}, None, "Rank 1 was killed by SIGTERM."),
    ],
)
def test_the_cause_is_named_and_not_its_effects(tmp_path, exit_codes, first_report, cause):
    if first_report:
        (tmp_path / "failure").write_text(first_report)
    assert name_cause(exit_codes, tmp_path / "failure", tmp_path).startswith(cause)
