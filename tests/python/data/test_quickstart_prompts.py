import json
import re
import runpy
from pathlib import Path

FOLDER = Path(__file__).parents[3] / "examples" / "quickstart"
SCRIPT = runpy.run_path(str(FOLDER / "make_prompts.py"))


def words_of(name):
    lines = (FOLDER / name).read_text().splitlines()
    return [tuple(re.findall(r"[\w'-]+", json.loads(line)["prompt"].lower())) for line in lines]


def test_the_files_are_what_the_script_writes():
    assert {name: (FOLDER / name).read_text() for name in SCRIPT["files"]()} == SCRIPT["files"]()
    assert len(set(words_of("train.jsonl"))) == 1200
    assert len(set(words_of("held_out.jsonl"))) == 48


def test_no_held_out_prompt_is_a_near_copy():
    def runs(words):
        return {words[start : start + 4] for start in range(len(words) - 3)}

    train = words_of("train.jsonl")
    train_runs, train_sets = set().union(*map(runs, train)), list(map(set, train))
    for words in words_of("held_out.jsonl"):
        assert not runs(words) & train_runs
        assert max(len(each & set(words)) / len(each | set(words)) for each in train_sets) < 0.4, words


def test_no_held_out_subject_or_recipient_occurs_in_training():
    train = (FOLDER / "train.jsonl").read_text()
    lists = [SCRIPT["HELD_OUT_RECIPIENTS"], *(kind.subjects for kind in SCRIPT["HELD_OUT"])]
    assert not [entry for each in lists for entry in SCRIPT["entries"](each) if entry.split(" ", 1)[-1] in train]
