"""--dedupe, --sample and --mix."""

import random
from collections import Counter
from fractions import Fraction

import pytest
from blockdraft.data import selection
from blockdraft.data.chunks import rows_of
from blockdraft.data.prompts import read_prompts
from blockdraft.data.training import training_rows
from blockdraft.errors import UserError
from blockdraft.settings import Compute, DataSettings, ReplySettings
from chats import chat, message, write_lines


def numbered(folder, name, count):
    return write_lines(folder / f"{name}.jsonl", [chat(f"{name} {n}?", f"{name} {n}") for n in range(count)])


@pytest.fixture
def taken(bench):
    """The replies that `prepare` trains."""

    def prepare(first, *flags, **keywords):
        return [reply.removesuffix("<|im_end|>") for reply in bench.replies(bench.prepare(first, *flags, **keywords))]

    return prepare


def test_a_sample_follows_the_seed_and_contains_every_smaller_one(bench, taken, tmp_path, capsys):
    data = (numbered(tmp_path, "a", 60), "--data", numbered(tmp_path, "b", 40))
    small, large = taken(*data, "--sample", 10), taken(*data, "--sample", 30)
    assert (len(set(small)), len(set(large)), bench.result["not_chosen"]) == (10, 30, 70)
    assert set(small) < set(large) and {reply[0] for reply in large} == {"a", "b"}
    assert taken(*data, "--sample", 10, "--seed", 0) == small
    assert taken(*data, "--sample", 10, "--seed", 1, out=bench.out) != small
    assert "of the 60 conversations in" in capsys.readouterr().err


def test_every_conversation_is_as_likely_to_be_drawn(bench, tmp_path):
    names = tuple(str(numbered(tmp_path, name, count)) for name, count in (("a", 6), ("b", 2)))
    data, drawn = DataSettings(data=names, sample=2), Counter()
    for seed in range(400):
        for source in selection.select_sources(data, None, seed):
            drawn.update(place for place, _ in source.chosen_items(source.records(None)))
    assert len(drawn) == 8 and all(70 < count < 130 for count in drawn.values())


def test_bad_records_take_no_place_in_a_sample_and_are_still_counted(bench, taken):
    assert len(taken([*[{}] * 20, *(chat("Hi", str(n)) for n in range(5))], "--sample", 4)) == 4
    assert (bench.result["skipped"], bench.result["not_chosen"]) == (20, 1)


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        (["--mix", "3,1"], [30, 10]),
        (["--mix", "0.1, 0.4"], [5, 20]),
        (["--mix", "3,1", "--sample", 8], [6, 2]),
        (["--mix", "1,1", "--sample", 50], [20, 20]),
        (["--mix", "1,2", "--max-rows", 10], [5, 10]),
        (["--mix", "0,1"], [0, 20]),
    ],
)
def test_a_mix_has_its_proportions_and_no_repeats(bench, taken, tmp_path, capsys, flags, counts):
    replies = taken(numbered(tmp_path, "a", 30), "--data", numbered(tmp_path, "b", 20), *flags)
    assert [sum(reply[0] == name for reply in set(replies)) for name in "ab"] == counts
    assert [source["rows"] for source in bench.result["sources"]] == counts
    assert ("--sample asks for 50" in capsys.readouterr().err) == (50 in flags)


def test_quotas_are_as_large_and_as_near_as_whole_numbers_allow():
    draw = random.Random(0)
    for _ in range(500):
        weights = [Fraction(draw.randrange(1, 9), 3), *(Fraction(draw.randrange(5)) for _ in range(3))]
        available, most = [draw.randrange(1, 40) for _ in weights], draw.choice([None, draw.randrange(1, 60)])
        counts = selection.quotas(weights, available, most)
        total, shares = sum(counts), [weight / sum(weights) for weight in weights]
        sources = list(zip(counts, shares, available, strict=True))
        assert all(count <= limit and abs(count - total * share) < 1 for count, share, limit in sources)
        assert total == most or any((total + 1) * share > limit for _, share, limit in sources)
        assert total <= (most or total)


def test_dedupe_keeps_the_first_answered_conversation_of_each_prompt(bench, taken, tmp_path):
    records = [
        {"prompt": "Hi"},
        chat("Hi", "first"),
        {"instruction": " Hi\n", "output": "another layout"},
        {"prompt": "Hi", "system": "Be brief.", "response": "system"},
        chat("Hi", "one", "More", "two"),
        chat("Hi", "three", "More", "four"),
        {"messages": [message("user", "hi"), message("assistant", "case")]},
    ]
    other = write_lines(tmp_path / "other.jsonl", [chat("Hi", "another source")])
    assert taken(records, "--data", other, "--dedupe") == ["first", "system", "one", "two", "case"]
    assert [source["duplicates"] for source in bench.result["sources"]] == [3, 1]
    with pytest.raises(UserError, match=r"nothing to take from \S*other\.jsonl"):
        taken(records, "--data", other, "--dedupe", "--mix", "1,1")


def test_a_sample_is_drawn_after_duplicates_are_gone(bench, taken):
    records = [*[chat("Hi", "same")] * 50, *(chat(str(n), str(n)) for n in range(5))]
    assert len(set(taken(records, "--dedupe", "--sample", 5))) == 5
    assert (bench.result["duplicates"], bench.result["not_chosen"]) == (49, 1)


def trained_by(bench, sources, **settings):
    data = DataSettings(data=tuple(map(str, sources)), **settings)
    compute = Compute(cache_dir=bench.folder / "cache", seed=3)
    rows = training_rows(bench.target, data, ReplySettings(), compute, lambda *_: None)
    return [ids.tolist() for chunk in rows.chunks for ids, _ in rows_of(chunk)], rows.sources


@pytest.mark.parametrize(
    "settings", [{"sample": 9}, {"dedupe": True}, {"mix": "0,1"}, {"mix": "2,1", "dedupe": True, "max_rows": 25}]
)
def test_train_takes_the_same_rows_from_arrow_and_from_text_as_prepare(bench, tmp_path, monkeypatch, settings):
    monkeypatch.setattr("blockdraft.data.storage.store.BATCH_TOKENS", 30)
    draw, texts, folders = random.Random(0), [], []
    for name in (1, 2):
        records = [{"input_ids": [draw.randrange(40), n], "loss_mask": [0, 1]} for n in range(40 * name)]
        texts.append(write_lines(tmp_path / f"{name}.jsonl", records))
        bench.prepare(texts[-1])
        folders.append(bench.out)
    flags = [f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}" for name, value in settings.items()]
    expected = [row["input_ids"] for row in bench.prepare(texts[0], "--data", texts[1], "--seed", 3, *flags)]
    left_out = [(each["rows"], each["duplicates"], each["not_chosen"]) for each in bench.result["sources"]]
    for sources in (folders, texts, [folders[0], texts[1]]):
        rows, counts = trained_by(bench, sources, **settings)
        assert rows == expected and [(each.rows, each.duplicates, each.not_chosen) for each in counts] == left_out
        assert sources is not folders or not list(tmp_path.glob("cache/**/*.arrow"))


def test_cached_rows_are_not_chosen_again_unless_any_source_changes(bench, tmp_path, capsys):
    sources = [numbered(tmp_path, "a", 10), numbered(tmp_path, "b", 10)]
    first = trained_by(bench, sources, mix=[1, 1], sample=12)
    capsys.readouterr()
    assert trained_by(bench, sources, mix="1,1", sample=12) == first
    assert "Taking" not in capsys.readouterr().err
    numbered(tmp_path, "b", 3)
    assert [each.rows for each in trained_by(bench, sources, mix="1,1", sample=12)[1]] == [3, 3]


def test_eval_takes_the_prompts_that_prepare_takes(bench, tmp_path):
    path = numbered(tmp_path, "a", 30)
    rows = bench.prepare(path, "--sample", 4, "--seed", 5)
    prompts = read_prompts(bench.target, DataSettings(data=(str(path),), sample=4), seed=5)
    assert [each.tokens for each in prompts] == [row["input_ids"][: row["loss_mask"].index(1)] for row in rows]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((["--mix", each], "--mix takes a weight") for each in ("", "a", "0", "-1,2", "nan", "1e999", "3:1")),
        (["--mix", "3,1"], "2 weights for 1 source"),
        (["--sample", 0], "--sample must be at least 1"),
        (["--sample", 1, "--seed", "x"], "--seed"),
        (["--sample", 1, "--seed", -1], "--seed must be"),
        (["--sample", 1, "--column", "absent"], "No row of .* no column absent"),
    ],
)
def test_a_selection_that_cannot_be_made_is_refused(bench, flags, cause):
    with pytest.raises(UserError, match=cause):
        bench.prepare([{"prompt": "Hi", "response": "Yo"}], *flags)
