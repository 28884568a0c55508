import os
import subprocess
import sys

import pytest

from moekit.io.messages import RunError
from moekit.io.staging import StagedFolder, staged_folder


def fill(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / f"{text}.txt").write_text(text)


def contents(root):
    return {folder.name: os.listdir(folder) for folder in root.iterdir()}


@pytest.fixture
def staged(tmp_path):
    return StagedFolder(tmp_path / "place", tmp_path / "draft")


def test_a_killed_writers_draft_is_dropped_and_the_name_comes_last(staged, tmp_path):
    fill(staged.draft, "stale")
    staged.begin()
    fill(staged.draft, "new")
    assert contents(tmp_path) == {"draft": ["new.txt"]}
    staged.commit()
    assert contents(tmp_path) == {"place": ["new.txt"]}
    staged.remove()
    assert contents(tmp_path) == {}


def test_a_folder_is_replaced_only_on_request(staged, tmp_path):
    fill(staged.place, "old")
    fill(staged.draft, "new")
    fill(tmp_path / "replaced", "older")  # from a writer that was killed just after its last rename
    with pytest.raises(OSError, match="not empty"):
        staged.commit()
    assert os.listdir(staged.place) == ["old.txt"]
    staged.commit(replaced=tmp_path / "replaced")
    assert contents(tmp_path) == {"place": ["new.txt"]}


def test_the_replaced_folder_lasts_until_a_new_one_has_its_name(staged, tmp_path):
    fill(staged.place, "old")
    for _ in range(2):  # with no draft, each commit is cut off between its two renames
        with pytest.raises(FileNotFoundError):
            staged.commit(replaced=tmp_path / "replaced")
        assert contents(tmp_path) == {"replaced": ["old.txt"]}
    fill(staged.draft, "new")
    staged.commit(replaced=tmp_path / "replaced")
    assert contents(tmp_path) == {"place": ["new.txt"]}


@pytest.mark.parametrize(("ours", "theirs"), [("a" * 60, "a" * 61), ("a", "a.partial-1")])
def test_a_finished_target_leaves_the_drafts_of_a_similar_name(tmp_path, ours, theirs):
    with staged_folder(tmp_path / theirs, 0) as other:
        fill(other, "theirs")
        with staged_folder(tmp_path / ours, 0) as draft:
            fill(draft, "ours")
    assert contents(tmp_path) == {ours: ["ours.txt"], theirs: ["theirs.txt"]}


def test_the_slower_of_two_runs_is_told_why_its_draft_is_gone(tmp_path):
    def overtaken():
        with staged_folder(tmp_path / "a", 0) as slower:
            with staged_folder(tmp_path / "a", 0) as quicker:
                fill(quicker, "first")
            (slower / "second.txt").touch()

    with pytest.raises(RunError, match="already exists"):
        overtaken()
    assert contents(tmp_path) == {"a": ["first.txt"]}


def test_it_does_not_load_rich():
    subprocess.run(
        [sys.executable, "-c", "import sys, moekit.io.staging; assert 'rich' not in sys.modules"], check=True
    )
