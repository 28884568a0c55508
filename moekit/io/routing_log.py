"""The file in which a watched job keeps its layers' figures: a header line, and then a JSON object for each log."""

import json
import logging
import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import moekit
from moekit.io.figures import Figures
from moekit.io.messages import RunError, printable
from moekit.io.text_files import parse_json

FILE_NAME = "moekit-routing.jsonl"
FORMAT = "moekit-routing"
FORMAT_VERSION = 1
_MAX_LINE_BYTES = 2**24

logger = logging.getLogger(__name__)


class Record(NamedTuple):
    step: int
    num_steps: int  # that it covers, up to and including `step`
    layers: dict[str, Figures]

    def span(self, unit: str) -> str:
        return f"{unit} {self.step}" if self.num_steps == 1 else f"the {self.num_steps} {unit}s up to {self.step}"


class RoutingLog:
    """Appends to the file in `folder`. A failure is one warning, since the job matters more than its log."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._last_step = 0
        self._size: int | None = None  # of the file, after the last record that was written whole
        self._has_warned = False
        self._is_unusable = False

    def append(self, record: Record) -> None:
        if self._is_unusable:
            return
        try:
            self._write(record)
        except OSError as error:  # which may pass, as a full disk does
            self._warn(f"Cannot write {self.path}: {error.strerror}.")
        except RunError as error:
            self._is_unusable = True
            self._warn(f"{error} It is left as it is.")

    def _write(self, record: Record) -> None:
        is_as_left = self.path.exists() and self.path.stat().st_size == self._size
        if not is_as_left or record.step <= self._last_step:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._rewind(record.step)
        with self.path.open("a", encoding="utf-8") as file:
            if not file.tell():
                file.write(_line({"format": FORMAT, "format_version": FORMAT_VERSION, "moekit": moekit.__version__}))
            file.write(_line(_as_json(record)))
        if self._size is None:
            print(printable(f"moekit: the MoE layers' figures go to {self.path}, for `moekit report`."), flush=True)
        self._last_step = record.step
        self._size = self.path.stat().st_size

    def _rewind(self, step: int) -> None:
        """Drop a cut-off line, and the records from `step` on, which are being made again."""
        if not self.path.exists():
            return
        ends = {record.step: end for record, end in _records(self.path)}
        kept = [end for each, end in ends.items() if each < step]
        if ends and not kept:  # this may be another job, which has the same folder
            suffixes = (".earlier.jsonl" if number == 1 else f".earlier.{number}.jsonl" for number in count(1))
            self.path.rename(next(path for path in map(self.path.with_suffix, suffixes) if not path.exists()))
        elif not kept:
            os.truncate(self.path, 0)
        else:
            with self.path.open("r+b") as file:  # the last record that stays may lack its line ending
                file.seek(kept[-1])
                file.write(b"\n")
                file.truncate()

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            logger.warning(
                "moekit: %s Training goes on, but `moekit report` will lack its figures.", printable(problem)
            )
            self._has_warned = True


def read_records(folder: Path) -> list[Record]:
    """Those so far, of a job that may be finished, killed or still going."""
    path = folder / FILE_NAME
    try:
        records = [record for record, _ in _records(path)]
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}.") from None
    if not records:
        raise RunError(f"{path} has no steps yet.")
    return records


def _line(value: dict[str, Any]) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False) + "\n"


def _as_json(record: Record) -> dict[str, Any]:
    columns = {
        figure: [float(f"{value:.5g}") if isinstance(value, float) else value for value in values]
        for figure, values in zip(Figures._fields, zip(*record.layers.values(), strict=True), strict=True)
    }
    return {"step": record.step, "num_steps": record.num_steps, "layers": list(record.layers), **columns}


def _records(path: Path) -> Iterator[tuple[Record, int]]:
    """Each with the offset at which its text ends."""
    lines = _whole_lines(path)
    if header := next(lines, None):
        _check_header(header[1], path)
    last_step = None
    for number, value, end in lines:
        if not _is_record(value):
            raise RunError(f'{path}, line {number}: expected "step", "num_steps", "layers" and each layer\'s figures.')
        if last_step is not None and value["step"] <= last_step:
            raise RunError(
                f"{path}, line {number}: step {value['step']} follows step {last_step}. Did two jobs write to it?"
            )
        last_step = value["step"]
        figures = map(Figures, *(value[figure] for figure in Figures._fields))
        yield Record(value["step"], value["num_steps"], dict(zip(value["layers"], figures, strict=True))), end


def _whole_lines(path: Path) -> Iterator[tuple[int, Any, int]]:
    """Each line's number, value and end. A last line that is not JSON and has no ending was cut off by a kill."""
    start = 0
    with path.open(encoding="latin-1", newline="") as file:  # a character for each byte, and any line ending
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), ""), 1):
            if len(line) == _MAX_LINE_BYTES:
                raise RunError(f"{path}, line {number}: longer than any line that moekit writes.")
            text = line.encode("latin-1").rstrip()
            try:
                if text:
                    yield number, parse_json(text.decode("utf-8-sig", "replace"), path, number), start + len(text)
            except RunError:
                if line.endswith(("\n", "\r")):
                    raise
            start += len(line)


def _check_header(header: Any, path: Path) -> None:
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise RunError(f'{path} does not start with a header whose "format" is "{FORMAT}".')
    if (version := header.get("format_version")) != FORMAT_VERSION:
        raise RunError(f"{path} has format version {version}, and this moekit reads {FORMAT_VERSION}.")


def _is_record(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    names = value.get("layers")
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        return False
    columns: list[Any] = [value.get(figure) for figure in Figures._fields]
    if not all(isinstance(column, list) and len(column) == len(names) for column in columns):
        return False
    steps = [value.get("step"), value.get("num_steps")]
    numbers = [*steps, *(each for column in columns for each in column if each is not None)]
    return all(isinstance(each, int) for each in steps) and all(map(_is_amount, numbers))


def _is_amount(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value < 2**63
