"""`eval` with several drafters, at other block sizes, and beside a server."""

import json
from pathlib import Path
from types import SimpleNamespace

import blockdraft
import pytest
from blockdraft.cli import build_app
from blockdraft.errors import UserError
from blockdraft.export import export_drafter
from overfitted import REPLY_TOKENS, edited_copy, overfit, write_prompts
from speculating_server import SpeculatingServer
from tiny_models import save_tiny_model
from typer.testing import CliRunner
from variant_drafters import ARCHS, save_variant
from zlab_drafters import BLOCK_SIZE, edit_config, save_zlab_drafter

KINDS = {"vllm": "vLLM", "sglang": "SGLang", "llamacpp": "llama.cpp"}
DRAFTS = BLOCK_SIZE - 1


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    target, untrained = folder / "target", folder / "untrained"
    save_tiny_model("qwen3", target, eos_token_id=None)
    save_zlab_drafter(untrained, dflash_config={"mask_token_id": 255, "target_layer_ids": [0, 1]})
    data = [write_prompts(folder / f"{name}.jsonl", 2, seed) for seed, name in enumerate("ab")]
    trained = overfit(target, untrained, data, folder / "run")
    return SimpleNamespace(
        target=target,
        untrained=untrained,
        trained=trained,
        shifted=edited_copy(trained, folder / "shifted", target_layer_ids=[1, 2]),
        narrow=edited_copy(trained, folder / "narrow", block_size=3),
        data=data,
        prompts=[json.loads(line)["input_ids"] for path in data for line in Path(path).read_text().splitlines()],
    )


def evaluate(models, drafter, target=None, **flags):
    flags = {"data": models.data, "max_new_tokens": REPLY_TOKENS, "tree_budgets": [0], "device": "cpu"} | flags
    return blockdraft.evaluate(target or models.target, drafter, **flags)


def printed(models, *words):
    words += ("--target", models.target, "--data", models.data[0], "--max-new-tokens", REPLY_TOKENS, "--device", "cpu")
    return CliRunner().invoke(build_app(), ["eval", *map(str, words)], catch_exceptions=False).stdout


def test_drafters_together_get_what_each_gets_alone_and_their_differences(models):
    names = [models.untrained, models.shifted, models.trained]
    result = evaluate(models, names, temperature=0.05, seed=3)
    alone = [evaluate(models, name, temperature=0.05, seed=3) for name in names]
    assert [each["methods"] for each in result["drafters"]] == [each["methods"] for each in alone]
    assert result == result["drafters"][-1] | {"drafters": result["drafters"]}
    assert [len(each["gain_over_drafters"]) for each in result["drafters"]] == [0, 1, 2]
    assert [gain["drafter"] for gain in result["gain_over_drafters"]] == list(map(str, names[:2]))

    gains = [result["gain_over_lookup"], *result["gain_over_drafters"]]
    for gain, baseline in zip(gains, [result["lookup"], *alone[:2]], strict=True):
        for paired, ours, theirs in zip(
            *([each, *each["by_source"]] for each in (gain, result, baseline)), strict=True
        ):
            assert paired["difference"] == pytest.approx(ours["acceptance_length"] - theirs["acceptance_length"])
            assert paired["interval"][0] <= paired["difference"] <= paired["interval"][1]
    assert result["gain_over_drafters"][0]["interval"][0] > 0


def test_a_drafter_differs_from_itself_by_exactly_nothing(models):
    result = evaluate(models, [models.trained] * 2)
    assert result["interval"][0] < result["interval"][1]
    assert result["gain_over_drafters"][0]["interval"] == [0, 0]


@pytest.mark.parametrize("arch", ["dflash", *ARCHS])
def test_each_block_size_takes_the_rounds_of_decoding_with_that_block(tmp_path, arch):
    target, drafter = tmp_path / "target", tmp_path / "drafter"
    save_tiny_model("qwen3", target, vocab_size=4, eos_token_id=None)
    if arch == "dflash":
        save_zlab_drafter(drafter, vocab_size=4, dflash_config={"mask_token_id": 3, "target_layer_ids": [0, 2]})
    else:
        save_variant(arch, tmp_path / "source", target, 4)
        export_drafter(tmp_path / "source", target, drafter)
    (tmp_path / "p.jsonl").write_text('{"input_ids": [0, 1, 2]}\n')
    flags = {"max_new_tokens": 80, "temperature": 2.0, "device": "cpu"}
    sizes = blockdraft.evaluate(target, drafter, data=tmp_path / "p.jsonl", tree_budgets=[0], **flags)["by_block_size"]
    assert [size["drafts"] for size in sizes[:-1]] == ([3] if arch == "dspark" else [1, 3])  # no block has one slot
    for size in sizes:
        narrow = edited_copy(drafter, tmp_path / str(size["drafts"]), block_size=size["block_size"])
        lengths = blockdraft.generate(target, [0, 1, 2], drafter=narrow, **flags).round_lengths
        shares = [sum(length > draft + 1 for length in lengths) / len(lengths) for draft in range(size["drafts"])]
        assert (size["rounds"], size["by_position"]) == (len(lengths), pytest.approx(shares))


def test_the_chain_leads_the_text_and_every_drafter_is_in_it(models):
    text = printed(models, "--drafter", models.trained, "--tree-budget", 7)
    assert text.index("with the chain") < text.index("tree 7")
    assert text.index("chain - lookup") < text.index("drafts in a round") < text.rindex("tree 7")
    text = printed(models, "--drafter", models.narrow, "--drafter", models.trained, "--speed", "--tree-budget", 7)
    assert all(part in text for part in (f"drafter 1: {models.narrow}", "drafter 2 - drafter 1", "drafter 1 tree 7"))
    assert text.count("Fastest") == 2


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ending", ["limit", "stop"])
def test_a_server_with_the_same_drafter_takes_exactly_our_rounds(models, tmp_path, kind, ending):
    """Its counts include drafts past the end of a reply."""
    target, stop = models.target, None
    if ending == "stop":
        stop = blockdraft.generate(target, models.prompts[0], max_new_tokens=22, device="cpu").tokens[-1]
        save_tiny_model("qwen3", target := tmp_path, eos_token_id=None)
        edit_config(target, {"eos_token_id": stop})
    with SpeculatingServer(kind, models.target, models.trained, DRAFTS, stop) as server:
        server.counters.update(generation_tokens=900, spec_decode_num_drafts=800)  # of earlier requests
        server.stale_reads = 1
        result = evaluate(models, models.trained, target, server=server.url, server_requests=1)
    theirs = result["server"]
    assert (theirs["engine"], theirs["version"], theirs["drafts"]) == (KINDS[kind], "1.0.1", DRAFTS)
    assert (theirs["tokens"], theirs["rounds"]) == (result["tokens"], sum(server.true_rounds))
    assert (theirs["gap"], theirs["agrees"], theirs["causes"]) == (0, True, [])
    assert result["methods"] == evaluate(models, models.trained, target)["methods"]
    assert (result["cut_off"] < result["prompts"]) == (ending == "stop")


@pytest.mark.parametrize("kind", KINDS)
def test_a_server_is_compared_at_its_own_block_size(models, kind):
    with SpeculatingServer(kind, models.target, models.narrow, 2) as server:
        result = evaluate(models, [models.untrained, models.trained], server=server.url, server_requests=1)
    assert (result["server"]["drafts"], result["server"]["gap"]) == (2, 0)
    assert result["server"]["acceptance_length"] < result["acceptance_length"]


@pytest.mark.parametrize("kind", KINDS)
def test_shifted_taps_are_flagged_on_either_side_and_on_both(models, kind):
    with SpeculatingServer(kind, models.target, models.shifted, DRAFTS) as server:
        only_theirs = evaluate(models, models.trained, server=server.url, server_requests=1)["server"]
        both = evaluate(models, models.shifted, server=server.url, server_requests=1)["server"]
    assert only_theirs["gap"] < -only_theirs["noise"]
    assert not only_theirs["agrees"]
    assert "off by one" in only_theirs["causes"][0]
    assert both["agrees"]
    assert "[1, 2], but the weights were written with [0, 1]" in both["problems"][0]


def test_an_old_release_and_what_check_finds_lead_the_causes(models):
    with SpeculatingServer("vllm", models.target, models.trained, DRAFTS) as server:
        server.version = "0.21.0"
        text = printed(models, "--drafter", models.shifted, "--server", server.url, "--server-requests", 1)
    verdict, _, *causes = text.split("\n\n")[-1].splitlines()
    assert "beyond the noise" in verdict
    assert "vLLM 0.21.0 is too old" in causes[0]
    assert "weights were written with [0, 1]" in causes[1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_server_that_does_not_speculate_is_refused(models, kind):
    with SpeculatingServer(kind, models.target, None, 0) as server, pytest.raises(UserError, match="reports no drafts"):
        evaluate(models, models.trained, server=server.url, server_requests=1)


def test_other_requests_and_failed_ones_end_the_measurement(models):
    with SpeculatingServer("vllm", models.target, models.trained, DRAFTS) as server:
        server.fault = lambda prompt: server.counters.update(generation_tokens=9)
        with pytest.raises(UserError, match="no other requests"):
            evaluate(models, models.trained, server=server.url, server_requests=1)
        server.fault = lambda prompt: (400, {"error": "too long"}) if prompt == models.prompts[2] else None
        with pytest.raises(UserError, match=r"prompt 3, of 6 tokens.*too long"):
            evaluate(models, models.trained, server=server.url, server_requests=1)
        with pytest.raises(UserError, match="first token"):
            evaluate(models, models.trained, server=server.url, max_new_tokens=1, max_rows=1, data=models.data[0])
        with pytest.raises(UserError, match="Give --server once"):
            evaluate(models, models.trained, server=[server.url] * 2)


@pytest.mark.parametrize("page", [(404, b""), (200, b"vllm:generation_tokens_total NaN")])
def test_counters_that_cannot_be_read_are_named(models, page):
    with SpeculatingServer("vllm", models.target, models.trained, DRAFTS) as server:
        server.get = lambda path: (200, server.models()) if path == "/v1/models" else page
        with pytest.raises(UserError, match="/metrics gives"):
            evaluate(models, models.trained, server=server.url, server_retries=0)
    assert server.requests == []
