"""`eval --concurrency`. The advice is tested on given times."""

import json
import random
import shlex

import blockdraft
import pytest
from blockdraft.cli import build_app
from blockdraft.drafters import open_drafter
from blockdraft.errors import UserError
from blockdraft.export import export_drafter
from blockdraft.export.launch import launch_notes, lines_for_drafts
from blockdraft.export.stored import StoredDrafter, Target
from blockdraft.served.advice import advise, recommend
from overfitted import overfit, write_prompts
from typer.testing import CliRunner
from variant_drafters import save_variant
from zlab_drafters import save_zlab_drafter

LENGTHS = {3: 2.5, 7: 3.0, 15: 3.2}
TIMES = {  # in ms, by load and drafts
    1: {0: 10, 15: 12, 3: 12, 7: 12},
    8: {0: 10, 15: 32, 3: 12.5, 7: 20},
    32: {0: 10, 15: 96, 3: 30, 7: 50},
}


def drafter_with(times, name="D", lengths=LENGTHS, over_mtp=None):
    sizes = [{"drafts": drafts, "acceptance_length": length} for drafts, length in lengths.items()]
    rounds = [{"concurrency": load, "drafts": k, "round_ms": ms} for load in times for k, ms in times[load].items()]
    advice = advise(sizes, {"device": "H100", "rounds": rounds}, lambda drafts: {"vLLM": f"serve {name} {drafts}"})
    return {"drafter": name, "advice": advice, "gain_over_lookup": {"difference": 1}, "gain_over_mtp": over_mtp}


@pytest.fixture(scope="module")
def found(target):
    return Target.find(target)


def test_a_busier_server_drafts_less_and_at_last_nothing(found):
    drafter = drafter_with(TIMES)
    advice = [(each["concurrency"], each["num_speculative_tokens"], each["speed_up"]) for each in drafter["advice"]]
    assert advice == [(1, 15, pytest.approx(3.2 / 1.2)), (8, 3, 2), (32, 0, 1)]
    assert [option["tokens_per_second"] for option in drafter["advice"][1]["by_drafts"]] == [800, 1600, 1200, 800]
    assert recommend([drafter], found) == {
        "drafter": "D",
        "concurrency": 32,
        "sentence": "Timed in blockdraft's own engine on H100, D should draft 15 tokens at 1 request (2.67 times as "
        "fast), 3 tokens at 8 requests (2.00 times as fast) and nothing at 32 requests; the launch line is for "
        "32 requests.",
        "launch": {"vLLM": "serve D 0"},
        "notes": [],
    }


@pytest.mark.parametrize(("load", "count"), [(1, 1), (8, 0)])
def test_many_drafts_come_with_the_limits_that_an_older_vllm_needs(found, load, count):
    notes = recommend([drafter_with({load: TIMES[load]})], found)["notes"]
    assert ["refuses 15 drafts" in note for note in notes] == [True] * count


def test_nothing_writes_the_replies_sooner_than_what_is_advised():
    draw = random.Random(0)
    for _ in range(200):
        lengths = {drafts: draw.uniform(1, drafts + 1) for drafts in draw.sample([1, 3, 7, 15], draw.randint(1, 4))}
        times = {drafts: draw.uniform(1, 2 + drafts) for drafts in (0, *lengths)}
        (advice,) = drafter_with({draw.randint(1, 64): times}, lengths=lengths)["advice"]
        per_token = {drafts: ms / lengths.get(drafts, 1) for drafts, ms in times.items()}
        assert per_token[advice["num_speculative_tokens"]] == min(per_token.values())
        assert advice["speed_up"] == pytest.approx(per_token[0] / min(per_token.values()))


def test_a_drafter_that_only_breaks_even_is_left_out(found):
    sentence = recommend([drafter_with({4: {3: 25, 0: 10}, 8: {3: 30, 0: 10}})], found)["sentence"]
    assert sentence.endswith("D does not pay at 4 requests and 8 requests, so serve without it.")


def test_batches_that_are_too_large_are_passed_over(found):
    drafter = drafter_with({8: {0: 10, 3: 20, 7: None}, 1024: {0: None, 3: None, 7: None}})
    assert [each["num_speculative_tokens"] for each in drafter["advice"]] == [3, None]
    assert recommend([drafter], found)["launch"] == {"vLLM": "serve D 3"}
    nothing = recommend([drafter_with({1024: {0: None, 3: None}})], found)
    assert (nothing["launch"], nothing["notes"], "lower --concurrency" in nothing["sentence"]) == ({}, [], True)


def test_the_highest_load_at_which_drafters_differ_chooses_between_them(found):
    light = drafter_with(TIMES | {1: {0: 10, 3: 20}, 8: {0: 10, 3: 11}}, "light")
    for drafters in ([light, drafter_with(TIMES)], [drafter_with(TIMES), light]):
        assert recommend(drafters, found)["drafter"] == "light"


@pytest.mark.parametrize(("difference", "count"), [(-0.2, 1), (0.2, 0)])
def test_a_head_that_accepts_more_is_pointed_out(found, difference, count):
    notes = recommend([drafter_with(TIMES, over_mtp={"difference": difference})], found)["notes"]
    assert ['method "mtp"' in note for note in notes] == [True] * count


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return write_prompts(tmp_path_factory.mktemp("data") / "prompts.jsonl", 2)


def test_every_block_size_of_every_drafter_is_timed_at_every_load(target, prompts, tmp_path):
    save_zlab_drafter(tmp_path / "dflash")
    save_variant("dspark", tmp_path / "dspark", target)
    flags = {"data": prompts, "max_new_tokens": 6, "tree_budgets": [0], "device": "cpu"}
    result = blockdraft.evaluate(target, [tmp_path / "dflash", tmp_path / "dspark"], concurrency=[3, 1, 3], **flags)
    assert result["advice"] == result["drafters"][1]["advice"]
    for drafter in result["drafters"]:
        assert [each["concurrency"] for each in drafter["advice"]] == [1, 3]
        for advice in drafter["advice"]:
            options = {option["drafts"]: option["speed_up"] for option in advice["by_drafts"]}
            assert list(options) == [0, *(size["drafts"] for size in drafter["by_block_size"])]
            assert (options[0], advice["speed_up"]) == (1, max(options.values()))


def test_the_text_ends_in_the_sentence_and_the_launch_line(target, prompts, tmp_path):
    save_zlab_drafter(tmp_path)
    words = ["--target", target, "--drafter", tmp_path, "--data", prompts, "--max-new-tokens", 6, "--device", "cpu"]
    words += ["--tree-budget", 0, "--speed", "--concurrency", 2]
    text = CliRunner().invoke(build_app(), ["eval", *map(str, words)], catch_exceptions=False).stdout
    sentence, line = text.splitlines()[-2:]
    assert "2 at once" in text
    assert sentence.startswith("Timed in blockdraft's own engine")
    assert shlex.split(line)[:3] == ["vllm", "serve", str(target)]


@pytest.mark.parametrize("load", [0, -1, 1025])
def test_a_load_past_the_limits_is_refused_before_anything_is_read(load):
    with pytest.raises(UserError, match="--concurrency must be from 1 to 1024"):
        blockdraft.evaluate("no target", "no drafter", data="no data", concurrency=[1, load])


def test_the_launch_line_has_the_advised_drafts_and_a_drafter_that_lasts(target, prompts, tmp_path):
    save_zlab_drafter(tmp_path / "start")
    overfit(target, tmp_path / "start", prompts, tmp_path / "run", steps=1)
    export_drafter(tmp_path / "run", target, tmp_path / "speculators", "speculators")

    def lines(name, drafts):
        with open_drafter(name, target) as folder:
            return lines_for_drafts(StoredDrafter(folder, Target.find(target)), name, drafts)

    def speculation(name):
        return json.loads(shlex.split(lines(name, 3)["vLLM"])[-1])

    served = {"method": "dflash", "model": str(tmp_path / "run/drafter"), "num_speculative_tokens": 3}
    assert speculation(tmp_path / "run") == speculation(tmp_path / "run/drafter") == served
    assert lines(tmp_path / "run", 3)["SGLang"].endswith("--speculative-num-draft-tokens 4")
    assert list(lines(tmp_path / "speculators", 3)) == ["vLLM"]
    assert lines(tmp_path / "run", 0)["vLLM"] == shlex.join(["vllm", "serve", str(target)])
    (checkpoint,) = (tmp_path / "run/checkpoints").glob("step-*")
    assert speculation(checkpoint)["model"] == "EXPORTED_DRAFTER"
    assert "blockdraft export" in launch_notes(Target.find(target), lines(checkpoint, 3))[0]
