"""Whatever the format and its faults, each record is trained once, or counted with a reason."""

import csv
import gzip
import io
import json
import lzma
import random
import re
from collections import Counter

import pandas as pd
import pyarrow as pa
import pytest
from chats import message
from pyarrow import feather, parquet

COLUMNS = ("messages", "prompt", "response")
AWKWARD = ['"', '""', ",", ";", "\t", "\n", "\\", "'", "é🙂", "\u2028", "NaN", "[{", "}]", " ", "prompt", "\x1b"]


def text(draw, label):
    return label + "".join(draw.choices(AWKWARD, k=draw.randrange(4))) + "."


def record(draw, label):
    """With the reply that it must give, or None if it must be skipped."""
    prompt, reply = text(draw, "Q"), text(draw, label)
    good = [
        {"prompt": prompt, "response": reply},
        {"messages": [message("user", prompt), message("assistant", reply)]},
    ]
    bad = [
        {"prompt": prompt},
        {"response": reply},
        {"prompt": "long " * 200, "response": reply},
        {"messages": [message("user", prompt), message("narrator", reply)]},
        {"messages": [message("assistant", reply)]},
    ]
    return (draw.choice(good), reply) if draw.random() < 0.7 else (draw.choice(bad), None)


def with_nan(records):
    return [dict.fromkeys(COLUMNS, float("nan")) | each for each in records]


def json_lines(draw, records):
    lines = [json.dumps(each, ensure_ascii=draw.random() < 0.5) for each in draw.choice([records, with_nan(records)])]
    faults = draw.choices(['{"prompt": "cut', "[1, 2]", '{"prompt": "caf\udce9"}', "null", "{}", "7"], k=3)
    faults += [r'{"prompt": "\ud83d", "response": "half a pair"}']
    for line in [*faults, "", " "]:
        lines.insert(draw.randrange(1, len(lines) + 1), line)
    return draw.choice(["\n", "\r\n"]).join(lines), len(faults)


def json_array(draw, records):
    faults = draw.choices([None, 7, {}, {"prompt": "caf\udce9", "response": "x"}], k=2)
    items = [*with_nan(records), *faults]
    return json.dumps(items, indent=draw.choice([None, 2]), ensure_ascii=draw.random() < 0.5), len(faults)


def json_table(draw, records):
    return pd.DataFrame(records).to_json(orient=draw.choice(["columns", "index", "split", "table"])), 0


def delimited(draw, records, delimiter):
    """Two files joined, of which the second has its columns in another order."""
    file, spell = io.StringIO(), draw.choice([json.dumps, repr])
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    for part, columns in ((records[:3], COLUMNS), (records[3:], COLUMNS[::-1])):
        writer = csv.DictWriter(file, columns, delimiter=delimiter, quoting=quoting)
        writer.writeheader()
        writer.writerows(each | {"messages": spell(each["messages"])} if "messages" in each else each for each in part)
    return file.getvalue() + delimiter.join("abcd") + "\n" + delimiter * 2 + "\ncaf\udce9\n", 2


TEXT_FORMATS = {
    "lines.jsonl": json_lines,
    "array.json": json_array,
    "table.json": json_table,
    "commas.csv": lambda *arguments: delimited(*arguments, ","),
    "semicolons.csv": lambda *arguments: delimited(*arguments, ";"),
    "tabs.tsv": lambda *arguments: delimited(*arguments, "\t"),
}
TABLE_FORMATS = {"table.parquet": parquet.write_table, "table.feather": feather.write_feather}


def write(draw, path, records):
    """Returns the file's name, and how many broken records were added."""
    if path.name in TABLE_FORMATS:
        TABLE_FORMATS[path.name](pa.Table.from_pylist([dict.fromkeys(COLUMNS) | each for each in records]), path)
        return path.name, 0
    content, faults = TEXT_FORMATS[path.name](draw, records)
    suffix, compress = draw.choice([("", bytes), (".gz", gzip.compress), (".xz", lzma.compress)])
    name = draw.choice([str.lower, str.upper])(path.name + suffix)
    path.with_name(name).write_bytes(compress(content.encode(draw.choice(["utf-8", "utf-8-sig"]), "surrogateescape")))
    return name, faults


def write_folder(draw, folder):
    """Returns the replies that must be trained, and the records of each file that must be skipped."""
    folder.mkdir()
    replies, skipped = [], Counter()
    for kind in (*TEXT_FORMATS, *TABLE_FORMATS):
        pairs = [record(draw, f"{kind} {number}") for number in range(draw.randrange(2, 12))]
        name, faults = write(draw, folder / kind, [each for each, _ in pairs])
        replies += [f"{reply}<|im_end|>" for _, reply in pairs if reply]
        skipped[name] = faults + sum(reply is None for _, reply in pairs)
    return replies, skipped


@pytest.mark.parametrize("seed", range(20))
def test_each_record_is_trained_or_counted_with_a_reason(bench, tmp_path, seed):
    replies, skipped = write_folder(random.Random(seed), tmp_path / "data")
    rows = bench.prepare(tmp_path / "data", "--max-length", 400)

    assert sorted(bench.replies(rows)) == sorted(replies)
    assert (bench.result["rows"], bench.result["skipped"]) == (len(replies), skipped.total())
    assert Counter(re.search(r"data/([^/,]+), ", skip["place"])[1] for skip in bench.skips) == +skipped
    assert len({skip["place"] for skip in bench.skips if skip["reason"]}) == skipped.total()


@pytest.mark.parametrize("seed", range(5))
def test_what_a_selection_leaves_out_is_counted_too(bench, tmp_path, seed):
    draw = random.Random(seed)
    folders = [write_folder(draw, tmp_path / name) for name in "ab"]
    flags = ["--dedupe", "--mix", f"{draw.randrange(1, 5)},1", "--sample", draw.randrange(10, 40), "--seed", seed]
    rows = bench.prepare(tmp_path / "a", "--data", tmp_path / "b", "--max-length", 400, *flags)

    assert Counter(bench.replies(rows)) <= Counter(folders[0][0] + folders[1][0])
    for counts, (replies, skipped) in zip(bench.result["sources"], folders, strict=True):
        outcomes = [counts[name] for name in ("rows", "skipped", "duplicates", "not_chosen")]
        assert sum(outcomes) == len(replies) + skipped.total()
    assert bench.result["duplicates"] and bench.result["not_chosen"]


def test_prompts_that_fill_the_limit_are_counted_apart_and_hide_no_other_reason(bench, capsys):
    long = [{"prompt": "x" * (200 + extra), "response": "No."} for extra in range(12)]
    long += [{"input_ids": [5] * 400, "loss_mask": [0] * 398 + [1, 1]}]
    bench.prepare([*long, {"response": "No."}, {"prompt": "Hi", "response": "No."}], "--max-length", 200)
    assert (bench.result["rows"], bench.result["skipped"], bench.result["too_long"]) == (1, 14, 13)
    printed = " ".join(capsys.readouterr().err.split())
    assert printed.count("tokens fills --max-length") == 1
    assert "it has no column" in printed
    assert "raise it above 398" in printed


def test_a_later_turn_is_kept_if_it_fits_once_the_template_drops_earlier_reasoning(bench_with):
    bench, call = bench_with("qwen3"), {"function": {"name": "f", "arguments": {}}}
    context = message("assistant", "", reasoning="x" * 500, tool_calls=[call], weight=0)
    messages = [message("user", "A?"), context, message("tool", "1"), message("assistant", "B.")]
    messages += [message("user", "C?"), message("assistant", "D.")]
    [reply] = bench.replies(bench.prepare([{"messages": messages}], "--max-length", 300))
    assert reply.endswith("D.<|im_end|>")
    assert (bench.result["cut"], bench.result["dropped"]) == (1, 1)
