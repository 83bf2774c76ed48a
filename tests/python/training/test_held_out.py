"""No prompt that was trained on is held out later."""

import json
import shutil

import blockdraft
import pyarrow as pa
import pytest
from blockdraft.errors import UserError
from runs import assert_same_state, write_lines
from test_resume import interrupt


def numbered_rows(path, numbers):
    """The first token tells a row's prompt from every other."""
    return write_lines(path, [{"input_ids": [n, 4, 5, n, 6, 7], "loss_mask": [0, 0, 1, 1, 1, 1]} for n in numbers])


def held_out(out):
    return {prompt[0] for prompt in json.loads((out / "run.json").read_text())["split"]["prompts"]}


def forget_prompts(out):
    """Leaves the run as the first release would have."""
    record = json.loads((out / "run.json").read_text())
    del record["split"]
    (out / "run.json").write_text(json.dumps(record))
    (out / "trained-prompts").unlink()


def warnings(capsys):
    return " ".join(capsys.readouterr().err.split())


@pytest.fixture
def first(settings, tmp_path):
    """The settings of a run in tmp_path/first that has trained on all but 8 of the prompts 10 to 49."""
    chosen = settings | {"data": numbered_rows(tmp_path / "first.jsonl", range(10, 50)), "held_out": 0.2, "steps": 4}
    blockdraft.train(out=tmp_path / "first", **chosen)
    assert len(held_out(tmp_path / "first")) == 8
    return chosen


@pytest.mark.parametrize(("seed", "init"), [*enumerate(["", "drafter", "best", "checkpoints/step-00000004"])])
def test_a_run_from_another_holds_out_nothing_that_its_ancestors_trained_on(first, tmp_path, seed, init):
    trained = set(range(10, 50)) - held_out(tmp_path / "first")
    more = {"data": numbered_rows(tmp_path / "more.jsonl", range(60, 20, -1)), "seed": seed}
    blockdraft.train(out=tmp_path / "second", init=tmp_path / "first" / init, **first | more)
    assert len(held_out(tmp_path / "second")) == 8
    assert not held_out(tmp_path / "second") & trained

    trained |= set(range(21, 61)) - held_out(tmp_path / "second")
    shutil.rmtree(tmp_path / "first")
    more = {"data": numbered_rows(tmp_path / "all.jsonl", range(10, 64)), "seed": seed + 1}
    blockdraft.train(out=tmp_path / "third", init=tmp_path / "second", **first | more)
    assert held_out(tmp_path / "third")
    assert not held_out(tmp_path / "third") & trained


def test_more_data_keeps_the_held_out_prompts_and_never_trains_on_them(first, tmp_path):
    out, prompts = tmp_path / "first", held_out(tmp_path / "first")
    before = json.loads((out / "summary.json").read_text())
    data = [numbered_rows(tmp_path / "more.jsonl", range(30, 90)), first["data"]]
    extended = first | {"data": data, "steps": 30, "extend": True}
    stopped = shutil.copytree(out, tmp_path / "stopped")
    summary = blockdraft.train(out=out, **extended)
    assert held_out(out) == prompts
    assert summary["data"]["rows"] == len([n for n in (*range(30, 90), *range(10, 50)) if n not in prompts])
    assert summary["lookup_acceptance_length"] == before["lookup_acceptance_length"]

    interrupt(extended, stopped, 10)
    blockdraft.train(out=stopped, **extended | {"extend": False})
    assert_same_state(out, stopped)

    blockdraft.train(out=tmp_path / "next", init=out, **first | {"data": data, "seed": 1})
    assert held_out(tmp_path / "next") == prompts  # all others were trained on


def hashes(path):
    return set(memoryview(path.read_bytes()).cast("Q"))


def test_an_older_run_is_extended_and_started_from_as_if_it_had_recorded_its_prompts(first, tmp_path, capsys):
    out, prompts = tmp_path / "first", held_out(tmp_path / "first")
    recorded = shutil.copytree(out, tmp_path / "recorded")
    forget_prompts(out)
    more = first | {"data": numbered_rows(tmp_path / "more.jsonl", range(10, 90)), "steps": 6}
    blockdraft.train(out=tmp_path / "second", init=out, **more)
    assert hashes(tmp_path / "second/init/trained-prompts") == hashes(recorded / "trained-prompts")
    assert not (out / "trained-prompts").exists()
    assert "not known" not in warnings(capsys)

    for run in (out, recorded):
        blockdraft.train(out=run, extend=True, **more)
    assert held_out(out) == prompts
    assert hashes(out / "trained-prompts") == hashes(recorded / "trained-prompts")
    assert_same_state(recorded, out)


def test_the_ancestors_of_an_older_run_count_too(first, tmp_path):
    more = {"data": numbered_rows(tmp_path / "more.jsonl", range(50, 90))}
    blockdraft.train(out=tmp_path / "second", init=tmp_path / "first/drafter", **first | more)
    expected = hashes(tmp_path / "first/trained-prompts") | hashes(tmp_path / "second/trained-prompts")
    for run in ("first", "second"):
        forget_prompts(tmp_path / run)
    shutil.rmtree(tmp_path / "second/init")
    blockdraft.train(out=tmp_path / "third", init=tmp_path / "second", **first)
    assert hashes(tmp_path / "third/init/trained-prompts") == expected


def test_an_older_run_from_prompts_needs_its_cache_only_to_be_exact(settings, tmp_path, capsys):
    def prompts(name, numbers):
        return write_lines(tmp_path / name, [{"input_ids": [n, 4, 5]} for n in numbers])

    out, cache = tmp_path / "first", tmp_path / "cache"
    first = settings | {"data": prompts("first.jsonl", range(10, 30)), "cache_dir": cache, "held_out": 0.2}
    more = first | {"data": prompts("more.jsonl", range(10, 40)), "steps": 9}
    blockdraft.train(out=out, **first)
    expected = hashes(out / "trained-prompts")
    forget_prompts(out)
    [manifest] = cache.glob("rows/*/blockdraft.json")
    entries = json.loads(manifest.read_text())
    manifest.write_text(json.dumps({name: entries[name] for name in entries if not name.startswith("checksum")}))
    blockdraft.train(out=tmp_path / "cached", init=out, **more)
    assert hashes(tmp_path / "cached/init/trained-prompts") == expected

    shutil.rmtree(cache)
    blockdraft.train(out=tmp_path / "uncached", init=out, **more)
    assert "every prompt of its data counts as trained" in warnings(capsys)
    assert len(held_out(tmp_path / "uncached") & set(range(30, 40))) == len(held_out(tmp_path / "uncached")) == 6
    with pytest.raises(UserError, match="did not record which prompts it holds out"):
        blockdraft.train(out=out, extend=True, **more)

    first["data"].rename(tmp_path / "moved")
    blockdraft.train(out=tmp_path / "lost", init=out, **more)
    assert f"not known, for lack of {first['data']}" in warnings(capsys)

    (tmp_path / "moved").rename(first["data"])
    blockdraft.train(out=out, **first)
    assert blockdraft.train(out=out, extend=True, **more)["steps"] == 9


def test_a_trained_conversation_is_known_under_another_template(settings, tmp_path):
    """As when a template prints the date: the prompts' tokens differ, and their conversations do not."""

    def rows_on(day):
        columns = {"input_ids": [[n, day, 5, 6] for n in range(10, 50)], "loss_mask": [[0, 0, 1, 1]] * 40}
        table = pa.table(columns | {"conversation": pa.array(range(40), pa.uint64())})
        with pa.ipc.new_stream(tmp_path / f"{day}.arrow", table.schema) as file:
            file.write(table)
        return {"data": tmp_path / f"{day}.arrow", "seed": day}

    blockdraft.train(out=tmp_path / "first", **settings | rows_on(3))
    blockdraft.train(out=tmp_path / "second", init=tmp_path / "first", **settings | rows_on(4))
    assert held_out(tmp_path / "second") == held_out(tmp_path / "first")


def test_a_drafter_outside_its_run_is_warned_of(first, tmp_path, capsys):
    blockdraft.train(out=tmp_path / "inside", init=tmp_path / "first/drafter", **first)
    assert "are not known" not in warnings(capsys)
    blockdraft.train(
        out=tmp_path / "outside", init=shutil.copytree(tmp_path / "first/drafter", tmp_path / "d"), **first
    )
    assert "are not known" in warnings(capsys)
