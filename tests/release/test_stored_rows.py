"""Token rows and reply journals that a release wrote. test_stored_runs.py trains on these rows."""

import json
import shutil
from pathlib import Path

import pytest
from release_probes import read, read_rows, run_command

JOURNAL = Path("replies/replies.journal")


def assert_same_rows(folder, expected_folder):
    """There may be new columns."""
    for row, expected in zip(read_rows(folder), read_rows(expected_folder), strict=True):
        assert {column: row[column] for column in expected} == expected


def complete_lines():
    return [line for line in JOURNAL.read_text().splitlines(keepends=True) if line.endswith("\n")]


@pytest.mark.parametrize("anew", [False, True], ids=["over the stored rows", "anew"])
def test_prepare_gives_the_same_rows(recorded, anew):
    """A run that was given chats resumes only if they become the same rows again."""
    if anew:
        shutil.rmtree("rows")
    run_command(read("rows.json")["command"])
    assert_same_rows("rows", recorded / "rows")


def test_regenerate_writes_only_the_replies_that_the_journal_lacks(recorded):
    before = complete_lines()
    written = run_command(read("replies.json")["command"])["written"]
    after = complete_lines()
    assert after[: len(before)] == before
    assert 0 < len(before) < len(after) == written
    assert_same_rows("replies", "finished-replies")


def test_regenerate_takes_its_replies_from_the_journal(recorded):
    """The target would write each reply the same way again, so one is replaced by a reply that it would not write."""
    first, *others = complete_lines()
    entry = json.loads(first)
    entry["tokens"] = [5, 5, 5, entry["tokens"][-1]]
    JOURNAL.write_text("".join([json.dumps(entry) + "\n", *others]))
    run_command(read("replies.json")["command"])
    assert sum(row["input_ids"][-4:] == entry["tokens"] for row in read_rows("replies")) == 1
