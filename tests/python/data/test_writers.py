"""Several writers in the engine: on devices, in processes, and killed."""

import json
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from blockdraft.data.storage import rank_rows
from blockdraft.data.training import training_rows
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.settings import Compute, DataSettings, ReplySettings
from chats import Workbench, read_rows, turns_of, write_lines
from devices import DEVICES, ON_GPU
from test_replies import greedy_choices
from tiny_models import save_tiny_model
from torchrun import TORCHRUN
from zlab_drafters import save_zlab_drafter

STOPS = list(range(30))
FLAGS = ("--precision", "fp32", "--max-new-tokens", 8)


def conversations(count, turns=2):
    return [{"input_ids": [40 + index, 0] * turns, "loss_mask": [0, 1] * turns} for index in range(count)]


@pytest.fixture(scope="module", params=["qwen3"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_tiny_model(request.param, folder, eos_token_id=STOPS)


@pytest.fixture
def bare(saved, tmp_path):
    return Workbench(saved[0], None, tmp_path)


def assert_as_transformers(model, rows):
    for prompt, reply in turns_of(rows):
        whole = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False, eos_token_id=STOPS)
        assert prompt + reply == whole[0].tolist()


def journal_keys(out):
    path = out / "replies.journal"
    return [json.loads(line)["key"] for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@pytest.mark.parametrize("saved", ["qwen3", "qwen3_5"], indirect=True)
@pytest.mark.parametrize("device", DEVICES)
def test_one_writer_and_three_write_what_transformers_writes(saved, bare, device):
    rows = bare.regenerate(conversations(4), *FLAGS, "--device", device)
    assert bare.result["workers"] == [{"device": device, "replies": 8}]
    assert_as_transformers(saved[1], rows)
    assert bare.regenerate(conversations(4), *FLAGS, "--target-devices", ",".join([device] * 3)) == rows
    replies = [each["replies"] for each in bare.result["workers"]]
    assert (len(replies), sum(replies), all(replies)) == (3, 8, True)


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    save_zlab_drafter(folder := tmp_path_factory.mktemp("drafter"))
    return folder


@pytest.fixture
def batches(monkeypatch):
    """The writers' batches, each of which gets only a few pages."""
    made, make = [], engine.ReplyBatch

    def with_few_pages(*arguments):
        made.append(batch := make(*arguments, max_pages=7))
        return batch

    monkeypatch.setattr(engine, "ReplyBatch", with_few_pages)
    return made


@pytest.mark.parametrize("saved", ["qwen3", "qwen3_5"], indirect=True)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["{0}", "{0},{0},{0}", "{0}+{0}+{0}"], ids=["one", "three", "stages"])
@pytest.mark.parametrize("speculates", [False, True])
def test_short_of_pages_they_write_as_transformers(saved, drafter, batches, tmp_path, device, layout, speculates):
    target = shutil.copytree(saved[0], tmp_path / "target")
    for name in ("config.json", "generation_config.json"):
        (target / name).write_text(json.dumps(json.loads((target / name).read_text()) | {"eos_token_id": None}))
    flags = ["--precision", "fp32", "--max-new-tokens", 140, "--target-devices", layout.format(device)]
    flags += ["--drafter", drafter] if speculates else []
    rows = Workbench(target, None, tmp_path).regenerate(conversations(9, turns=1), *flags)
    for prompt, reply in turns_of(rows):
        assert (len(reply), reply) == (140, greedy_choices(saved[1], prompt, reply))
    assert sum(batch.counts["preemptions"] for batch in batches) > 0
    assert any(batch.counts["speculative_steps"] for batch in batches) == speculates


@pytest.mark.parametrize("device", [ON_GPU])
@pytest.mark.parametrize("speculates", [False, True])
def test_three_writers_run_graphs_side_by_side(batches, tmp_path, monkeypatch, capsys, device, speculates):
    """Only bf16 at real head sizes has graphs. Its rounding may choose a token that is nearly the likeliest."""
    shapes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
    delta = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4}
    model = save_tiny_model("qwen3_5", tmp_path / "target", eos_token_id=None, **shapes, **delta)
    save_zlab_drafter(tmp_path / "drafter", **shapes)
    flags = ["--precision", "bf16", "--max-new-tokens", 140, "--target-devices", ",".join([device] * 3)]
    flags += ["--drafter", tmp_path / "drafter"] if speculates else []
    bench = Workbench(tmp_path / "target", None, tmp_path)
    backends, make = [], engine.Backend
    monkeypatch.setattr(engine, "Backend", lambda *arguments: backends.append(each := make(*arguments)) or each)
    rows = bench.regenerate(conversations(60, turns=1), *flags)
    paths = {path for backend in backends for path in backend.paths().values()}
    assert "fused" in paths
    assert not any("ATen" in path for path in paths)  # a step with such an op is not captured
    assert "Going on without" not in capsys.readouterr().err
    assert any(batch.counts["speculative_steps"] for batch in batches) == speculates
    assert all(each["replies"] for each in bench.result["workers"])
    assert all(batch.counts["preemptions"] for batch in batches)
    for prompt, reply in turns_of(rows):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]
        shortfall = (logits.amax(1) - logits[range(140), reply]) / logits.std(1)
        assert shortfall.max() < 0.5


def test_sampled_repeats_are_the_same_with_one_writer_and_three(bare):
    data, flags = conversations(2, turns=3) * 6, (*FLAGS, "--temperature", 1, "--top-k", 2, "--target-devices")
    rows = bare.regenerate(data, *flags, "cpu")
    assert bare.regenerate(data, *flags, "cpu,cpu,cpu") == rows
    assert len({tuple(row["input_ids"]) for row in rows}) == len(data)


@pytest.mark.parametrize("sampling", [(), ("--temperature", 1)])
def test_a_raised_limit_gives_the_rows_of_a_new_job_and_keeps_what_had_ended(bare, sampling):
    data, flags = conversations(20), ("--device", "cpu", *sampling, "--max-new-tokens")
    short, whole = (bare.regenerate(data, *flags, limit) for limit in (4, 12))
    bare.regenerate(data, *flags, 4)
    assert bare.regenerate(data, *flags, 12, out=bare.out) == whole
    assert 0 < bare.result["workers"][0]["replies"] < 40
    assert bare.regenerate(data, *flags, 4, out=bare.out) == short


@pytest.mark.parametrize(("devices", "message"), [("cpu,gpu", "Unknown device"), ("cpu,,cpu", "commas between")])
def test_a_mistake_in_the_devices_is_named(bare, devices, message):
    with pytest.raises(UserError, match=message):
        bare.regenerate(conversations(4), *FLAGS, "--target-devices", devices)


def test_the_others_take_over_from_a_device_that_fails(bare, monkeypatch, capsys):
    rows, load, failures = bare.regenerate(conversations(6), *FLAGS), engine.Target, []

    def load_or_fail(*arguments, **options):
        if failures and (error := failures.pop()):
            raise error
        return load(*arguments, **options)

    monkeypatch.setattr(engine, "Target", load_or_fail)
    failures += [None, RuntimeError("out of memory")]
    assert bare.regenerate(conversations(6), *FLAGS, "--target-devices", "cpu,cpu") == rows
    assert "Going on without cpu: out of memory" in capsys.readouterr().err
    failures += [UserError("It does not fit.")] * 2
    with pytest.raises(UserError, match="does not fit"):
        bare.regenerate(conversations(6), *FLAGS, "--target-devices", "cpu,cpu")


def command(bare, data, out):
    words = ["-m", "blockdraft", "regenerate", "--target", bare.target, "--data", data, "--out", out, *FLAGS]
    return list(map(str, words))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kills", [2, pytest.param(12, marks=pytest.mark.long)])
def test_kills_at_random_moments_lose_and_double_no_reply(saved, bare, drafter, tmp_path, device, kills):
    data, out, draw = conversations(4, turns=10 * kills), tmp_path / "out", random.Random(0)
    path, kept = write_lines(tmp_path / "a.jsonl", data), []
    for kill in range(kills):
        flags = [
            "--target-devices",
            ",+"[kill % 2].join([device] * draw.randint(1 + kill % 2, 3)),
            *["--drafter", drafter] * (kill % 2),
        ]
        with subprocess.Popen([sys.executable, *command(bare, path, out), *flags]) as process:
            while len(journal_keys(out)) == len(kept) and process.poll() is None:
                time.sleep(0.005)
            time.sleep(draw.uniform(0, 0.02))
            process.kill()
        assert process.returncode == -9
        assert journal_keys(out)[: len(kept)] == kept
        kept = journal_keys(out)
    rows = bare.regenerate(path, *FLAGS, "--target-devices", ",".join([device] * 3), out=out)
    assert len(journal_keys(out)) == len(set(journal_keys(out))) == bare.result["written"] == 40 * kills
    assert sum(each["replies"] for each in bare.result["workers"]) == 40 * kills - len(kept)
    assert_as_transformers(saved[1], rows)


class ThreadRank:
    """As a process of torchrun, in a thread."""

    def __init__(self, rank, values, barrier):
        self.rank, self.size, self._values, self._barrier = rank, len(values), values, barrier

    def gather(self, value=None):
        self._values[self.rank] = json.dumps(value)
        self._barrier.wait()
        gathered = list(map(json.loads, self._values))
        self._barrier.wait()
        return gathered

    def broadcast(self, content):
        content[:] = bytes(self.gather(list(content))[0])


@pytest.mark.parametrize("caches", ["aaa", "aab"])
def test_every_rank_writes_a_share_and_ends_with_the_same_rows(bare, tmp_path, monkeypatch, caches):
    bare.prepare(conversations(2))
    data = DataSettings(data=(str(bare.out), str(write_lines(tmp_path / "a.jsonl", [{"input_ids": [50]}] * 9))))
    replies, load, loads = ReplySettings(max_new_tokens=8, temperature=1.0), engine.Target, []

    def tokens(cache, ranks=None):
        compute = Compute(device="cpu", cache_dir=tmp_path / cache)
        rows = training_rows(bare.target, data, replies, compute, lambda *_: None, None, ["cpu"], ranks)
        return rows.sources, [chunk["ids"].tolist() for chunk in rows.chunks]

    expected, values, barrier = tokens("alone"), [None] * 3, threading.Barrier(3, timeout=60)
    monkeypatch.setattr(rank_rows, "BYTES_IN_A_MESSAGE", 500)
    monkeypatch.setattr(engine, "Target", lambda *arguments, **options: loads.append(1) or load(*arguments, **options))
    for _ in range(2):
        with ThreadPoolExecutor(3) as threads:
            ranks = [ThreadRank(rank, values, barrier) for rank in range(3)]
            assert list(threads.map(tokens, caches, ranks)) == [expected] * 3
        assert len(loads) == 3
    assert not list(tmp_path.glob("b/*"))


TRAIN_WITH_OWN_CACHE = """
import json, os, sys
import blockdraft

keywords = json.loads(sys.argv[1])
blockdraft.train(cache_dir=f"{keywords['out']}-cache-{os.environ['RANK']}", **keywords)
"""


@pytest.mark.long
def test_train_under_torchrun_needs_no_shared_cache(saved, tmp_path):
    """The engine refuses processes whose rows differ."""
    data, script = write_lines(tmp_path / "a.jsonl", conversations(8)), tmp_path / "train.py"
    job = {"target": saved[0], "data": data, "out": tmp_path / "run", "keep_replies": False, "max_new_tokens": 8}
    job |= {"device": "cpu", "layers": 1, "block_size": 4, "batch_tokens": 64, "accumulate": 2, "steps": 2}
    script.write_text(TRAIN_WITH_OWN_CACHE)
    subprocess.run([sys.executable, *TORCHRUN, script, json.dumps(job, default=str)], check=True)
    [folder] = (tmp_path / "run/rows").glob("*/")
    rows = read_rows(folder)
    assert len(rows) == 8
    assert_as_transformers(saved[1], rows)


def test_regenerate_under_torchrun(saved, bare, tmp_path):
    data, out = write_lines(tmp_path / "a.jsonl", conversations(4)), tmp_path / "out"
    words = [sys.executable, *TORCHRUN, *command(bare, data, out), "--device", "cpu", "--json"]
    workers = json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)["workers"]
    assert [(each.get("rank", 0), each["replies"] > 0) for each in workers] == [(0, True), (1, True)]
    assert sum(each["replies"] for each in workers) == len(journal_keys(out)) == 8
    assert_as_transformers(saved[1], read_rows(out))
