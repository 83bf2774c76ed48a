"""Rows that 323cf19 cached serve the runs that it began, and no others, because its readers have since been mended."""

import shutil
from importlib import metadata
from pathlib import Path

import pytest
from blockdraft.data.rows import Counts, Row
from blockdraft.data.storage import store
from blockdraft.data.storage.run_rows import RunRows
from blockdraft.data.training import training_rows
from blockdraft.settings import Compute, DataSettings, ReplySettings

pytestmark = pytest.mark.parametrize("release", ["323cf19"])

DATA = DataSettings(data=("chats.jsonl",), max_rows=20, role=("bot=assistant",), thinking=False)
KEY = "18f8fc19b6fd194eb4e40572c3042423"  # the release's for DATA, under transformers 5.17.0


@pytest.fixture(autouse=True)
def one_cached_row(recorded, monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "5.17.0" if name == "transformers" else version(name))
    with store.claim(Path("cache/rows", KEY), "train") as folder:
        (folder.draft / store.SKIPPED).touch()
        folder.write([Row([1, 2, 3], [0, 1, 1], 7)])
        folder.commit(KEY, [Counts("chats.jsonl", rows=1)])


def count_rows(*, resumes):
    run, compute = RunRows(Path("run"), resumes=resumes), Compute(device="cpu", cache_dir=Path("cache"))
    rows = training_rows(Path("target"), DATA, ReplySettings(), compute, lambda *_: None, run)
    run.save()
    return rows.sources[0].rows


def test_a_run_of_the_release_resumes_on_its_cached_rows():
    assert count_rows(resumes=True) == 1
    next(Path("run/rows").rglob("*.arrow")).unlink()
    assert count_rows(resumes=True) == 1
    shutil.rmtree("cache")
    assert count_rows(resumes=True) == 1


def test_a_new_run_never_takes_them():
    assert count_rows(resumes=False) == 20
    next(Path("run/rows").rglob("*.arrow")).unlink()
    assert count_rows(resumes=True) == 20
