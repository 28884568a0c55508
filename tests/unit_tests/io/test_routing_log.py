"""The file of a watched job, and `moekit report` on it."""

import itertools
import json

import pytest
from matplotlib.image import imread

from moekit.cli.report import report
from moekit.io.figures import Figures
from moekit.io.messages import RunError
from moekit.io.routing_log import FILE_NAME, Record, RoutingLog, read_records

pytestmark = pytest.mark.any_version

LAYERS = {"0": Figures(1.5, 1.25, 0, 0.0, None), "mtp0": Figures(3.0, 1.125, 2, 0.25, None)}
HEADER = '{"format": "moekit-routing", "format_version": 1}\n'
LINE = {"step": 1, "num_steps": 1, "layers": ["0"], **{figure: [1] for figure in Figures._fields}}


def write(folder, *steps):
    log = RoutingLog(folder)
    for step in steps:
        log.append(Record(step, 1, LAYERS))
    return log


def steps_in(folder):
    return [record.step for record in read_records(folder)]


def test_records_come_back_and_the_place_is_said_once(tmp_path, capsys):
    write(tmp_path / "new", 1, 10)
    assert read_records(tmp_path / "new") == [Record(1, 1, LAYERS), Record(10, 1, LAYERS)]
    assert capsys.readouterr().out.count(str(tmp_path / "new" / FILE_NAME)) == 1


def test_a_resumed_job_replaces_the_steps_that_it_makes_again(tmp_path):
    write(tmp_path, 1, 10, 20, 30)
    write(tmp_path, 20, 25)
    assert steps_in(tmp_path) == [1, 10, 20, 25]


def test_two_writers_in_turn_double_no_step(tmp_path):
    logs = [RoutingLog(tmp_path) for _ in range(2)]
    for step, log in itertools.product((1, 2, 3), logs):
        log.append(Record(step, 1, LAYERS))
    assert steps_in(tmp_path) == [1, 2, 3]


def test_a_job_that_starts_over_sets_the_old_file_aside(tmp_path):
    old = write(tmp_path, 1, 10).path.read_text()
    second = write(tmp_path, 1, 5).path.read_text()
    write(tmp_path, 1)
    assert steps_in(tmp_path) == [1]
    assert (tmp_path / "moekit-routing.earlier.jsonl").read_text() == old
    assert (tmp_path / "moekit-routing.earlier.2.jsonl").read_text() == second


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_a_whole_last_record_is_kept_though_it_lacks_its_line_ending(tmp_path, ending):
    path = write(tmp_path, 1, 10).path
    path.write_bytes(b"\xef\xbb\xbf" + ending.join(path.read_bytes().splitlines()))
    assert steps_in(tmp_path) == [1, 10]
    write(tmp_path, 11, 12)
    assert steps_in(tmp_path) == [1, 10, 11, 12]


@pytest.mark.parametrize(("length", "kept"), [(-9, [1]), (-2, [1]), (9, [])])
def test_a_cut_off_line_is_skipped_and_then_replaced(tmp_path, length, kept):
    path = write(tmp_path, 1, 10).path
    path.write_bytes(path.read_bytes()[:length])
    if kept:
        assert steps_in(tmp_path) == kept
    write(tmp_path, 11)
    assert steps_in(tmp_path) == [*kept, 11]


def test_an_unwritable_folder_is_one_warning_and_is_tried_again(tmp_path, caplog):
    (tmp_path / "in the way").touch()
    folder = tmp_path / "in the way" / "logs"
    log = write(folder, 1, 2, 3)
    (warning,) = caplog.messages
    assert "Cannot write" in warning
    (tmp_path / "in the way").unlink()
    log.append(Record(4, 1, LAYERS))
    assert steps_in(folder) == [4]


def _with(**changes):
    return HEADER + json.dumps(LINE | changes) + "\n"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (HEADER.replace("1", "2"), "format version 2, and this moekit reads 1"),
        (HEADER.replace("1", "2").strip(), "format version 2"),
        ("[]\n", "does not start with a header"),
        (HEADER + "{oops\n", "line 2, column 2: not valid JSON"),
        (_with(step="1"), "line 2: expected"),
        (_with(bytes_sent=[1, 2]), "line 2: expected"),
        (_with(max_rank_load=[float("nan")]), "line 2: expected"),
        (_with() + json.dumps(LINE) + "\n", "line 3: step 1 follows step 1"),
    ],
)
def test_a_newer_or_damaged_file_is_an_error_and_a_job_leaves_it_alone(tmp_path, caplog, text, complaint):
    (tmp_path / FILE_NAME).write_text(text)
    with pytest.raises(RunError, match=complaint):
        read_records(tmp_path)
    assert write(tmp_path, 5, 6).path.read_text() == text
    (warning,) = caplog.messages
    assert complaint in warning


def test_the_report_draws_and_names_the_worst_layers(tmp_path, capsys):
    write(tmp_path, 1, 10)
    report(tmp_path)
    printed = " ".join(capsys.readouterr().out.split())
    assert "In step 10: Busiest expert" in printed
    assert "3.00. Highest in layers mtp0 (3.00), 0 (1.50)." in printed
    assert "25.0%. Highest in layers mtp0 (25.0%)." in printed
    assert "Bytes sent" not in printed
    assert imread(tmp_path / "report.png").std() > 0.1


def test_the_report_of_a_folder_with_no_steps(tmp_path):
    with pytest.raises(RunError, match=f"no metrics.jsonl and no {FILE_NAME}"):
        report(tmp_path)
    (tmp_path / FILE_NAME).write_text(HEADER)
    with pytest.raises(RunError, match="no steps yet"):
        report(tmp_path)
