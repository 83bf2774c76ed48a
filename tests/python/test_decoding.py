"""Plain, chain and tree decoding, and `eval`, against transformers and z-lab's decoder."""

import json
import os
import signal
import threading
from types import SimpleNamespace

import blockdraft
import pytest
import torch
from blockdraft.cli import build_app
from blockdraft.errors import UserError
from blockdraft.hub import model_folder
from dflash.model import dflash_generate
from tiny_models import save_tiny_model
from typer.testing import CliRunner
from zlab_drafters import BLOCK_SIZE, edit_config, save_zlab_drafter

GREEDY = {"device": "cpu", "max_new_tokens": 30}
SAMPLED = GREEDY | {"temperature": 1.3, "top_k": 3, "top_p": 0.95, "seed": 5}
PROMPTS = [[1], [0, 1, 2, 3, 3, 1] * 3, [2, 0, 0] * 45]
BUDGETS = (0, 1, 7, 90)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_pair(family, folder, **overrides):
    """With four tokens, even a random drafter is often right, and trees grow deep."""
    target, drafter = folder / "target", folder / "drafter"
    model = save_tiny_model(family, target, **{"vocab_size": 4, "eos_token_id": None} | overrides)
    zlab = save_zlab_drafter(drafter, vocab_size=4, dflash_config={"mask_token_id": 3, "target_layer_ids": [0, 2]})
    return SimpleNamespace(target=target, drafter=drafter, model=model, zlab=zlab)


def generate(pair, prompt, budget, sampling=GREEDY):
    """A budget of None is plain decoding."""
    drafter = None if budget is None else pair.drafter
    return blockdraft.generate(pair.target, prompt, drafter=drafter, tree_budget=budget or 0, **sampling)


def write_prompts(path, prompts):
    path.write_text("".join(json.dumps({"input_ids": prompt}) + "\n" for prompt in prompts))
    return str(path)


def command(*words):
    return CliRunner().invoke(build_app(), [*map(str, words), "--device", "cpu"], catch_exceptions=False)


@pytest.fixture(
    scope="module", params=["qwen3", "qwen3_5", "qwen3_moe", "mistral", "muse_glimmer", "gemma4_moe", "gpt_oss"]
)
def pair(request, tmp_path_factory):
    return save_pair(request.param, tmp_path_factory.mktemp("pair"))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_pair("llama", tmp_path_factory.mktemp("dense"))


def test_every_method_gives_the_greedy_tokens_of_transformers(pair):
    for prompt in PROMPTS[:2]:
        expected = pair.model.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)[0, len(prompt) :]
        results = [generate(pair, prompt, budget) for budget in (None, *BUDGETS)]
        assert [result.tokens for result in results] == [expected.tolist()] * len(results)
        assert results[0].rounds == 29 > results[-1].rounds


def test_every_method_samples_the_same_tokens(pair):
    plain = generate(pair, PROMPTS[1], None, SAMPLED).tokens
    assert plain != generate(pair, PROMPTS[1], None).tokens
    for budget in BUDGETS:
        assert generate(pair, PROMPTS[1], budget, SAMPLED).tokens == plain


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_replayed_rounds_are_those_of_real_decoding(pair, sampling, tmp_path):
    data = write_prompts(tmp_path / "prompts.jsonl", PROMPTS[1:2])
    result = blockdraft.evaluate(pair.target, pair.drafter, data=data, tree_budgets=BUDGETS, **sampling)
    for budget, method in zip(BUDGETS, result["methods"], strict=True):
        lengths = generate(pair, PROMPTS[1], budget, sampling).round_lengths
        assert (method["tree_budget"], method["rounds"], method["tokens"]) == (budget, len(lengths), 29)
        shares = [sum(length > position for length in lengths) / len(lengths) for position in range(1, BLOCK_SIZE)]
        assert method["by_position"] == pytest.approx(shares)


def test_chain_rounds_are_those_of_zlab(dense, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)  # its statistics assume a GPU
    longest = 0
    for prompt in PROMPTS:
        # Its last blocks are cut to the length limit, so it is given room.
        theirs = dflash_generate(
            dense.zlab, dense.model, torch.tensor([prompt]), 30 + BLOCK_SIZE, None, return_stats=True
        )
        ours = generate(dense, prompt, 0).round_lengths[:-1]
        assert ours == theirs.acceptance_lengths[: len(ours)]
        longest = max(longest, *ours)
    assert longest > 1


def test_a_stop_token_ends_the_reply_within_a_round(dense, tmp_path):
    whole = generate(dense, PROMPTS[1], 90, SAMPLED).tokens
    stop = max(set(whole), key=whole.index)
    stopping = save_pair("llama", tmp_path)
    edit_config(stopping.target, {"eos_token_id": [stop]})
    for budget in (None, *BUDGETS):
        result = generate(stopping, PROMPTS[1], budget, SAMPLED)
        assert (result.tokens, result.cut_off) == (whole[: whole.index(stop) + 1], False)


def test_generate_prints_ids_or_json(dense):
    words = ["generate", "--target", dense.target, "--drafter", dense.drafter, "--tokens", "1", "--max-new-tokens", 30]
    expected = generate(dense, [1], 7)
    printed = json.loads(command(*words, "--tree-budget", 7, "--json").stdout)
    assert (printed["tokens"], printed["rounds"]) == (expected.tokens, expected.rounds)
    assert command(*words).stdout == ",".join(map(str, expected.tokens)) + "\n"
    assert json.loads(command(*words, "--max-new-tokens", 1, "--json").stdout)["rounds"] == 0


def test_eval_breaks_its_figure_down_and_times_every_method(dense, tmp_path):
    words = ["eval", "--target", dense.target, "--drafter", dense.drafter, "--max-new-tokens", 12, "--speed"]
    words += ["--data", write_prompts(tmp_path / "short.jsonl", PROMPTS[:2])]
    words += ["--data", write_prompts(tmp_path / "long.jsonl", PROMPTS[2:]), "--speed-prompts", 3]
    result = json.loads(command(*words, "--tree-budget", 20, "--json").stdout)
    assert (result["tree_budget"], result["tokens"], result["cut_off"]) == (20, 33, 3)
    assert result["interval"][0] <= result["acceptance_length"] == 33 / result["rounds"] <= result["interval"][1]
    assert [group["tokens"] for group in result["by_source"]] == [11, 22]
    assert [(group["from"], group["tokens"]) for group in result["by_context"]] == [(0, 22), (128, 11)]
    speed = result["speed"]
    assert [each["acceptance_length"] for each in speed["methods"]] == [
        each["acceptance_length"] for each in result["methods"]
    ]
    assert speed["methods"][[0, 20].index(speed["best_tree_budget"])]["speed_up"] == speed["speed_up"]
    text = command(*words, "--speed-prompts", 1).stdout
    assert all(part in text for part in ("tree 255", "long.jsonl", "context 128-255", "Fastest"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "either --prompt"),
        (["--tokens", "1", "--prompt", "Hello"], "either --prompt"),
        (["--tokens", "1;2"], "commas"),
        (["--tokens", "1,4"], "outside the target's vocabulary"),
        (["--tokens", "1", "--tree-budget", 4], "needs a drafter"),
        (["--tokens", "1", "--tree-budget", 5000], "from 1 to 1024"),
        (["--tokens", "1", "--max-new-tokens", 10**12], "--max-new-tokens"),
        (["--prompt", "Hello"], "tokenizer"),
    ],
)
def test_mistakes_are_named(dense, words, message):
    with pytest.raises(UserError, match=message):
        command("generate", "--target", dense.target, *words)


def test_a_drafter_for_another_target_is_refused(dense, tmp_path):
    save_zlab_drafter(tmp_path)
    with pytest.raises(UserError, match="vocab"):
        blockdraft.generate(dense.target, [1], drafter=tmp_path, **GREEDY)


def test_a_prompt_beyond_the_targets_context_is_warned_of(tmp_path, capsys):
    generate(save_pair("llama", tmp_path, max_position_embeddings=16), PROMPTS[1], None)
    assert "18 tokens, and the target was made for 16" in capsys.readouterr().err


def test_an_unknown_setting_is_refused(dense):
    with pytest.raises(UserError, match="no setting temprature"):
        blockdraft.generate(dense.target, [1], temprature=1)


def test_ctrl_c_interrupts_decoding(dense):
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        generate(dense, [1], 0, GREEDY | {"max_new_tokens": 10**6})


@pytest.mark.long
def test_smollm2_streams_the_greedy_text_of_transformers(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder, question = model_folder(SMOLLM2), "Write three Chinese words."
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
    save_zlab_drafter(tmp_path, vocab_size=49152, hidden_size=576, num_target_layers=30)
    for drafter, budget in ((None, 0), (tmp_path, 0), (tmp_path, 15)):
        pieces = []
        result = blockdraft.generate(
            folder, question, drafter=drafter, tree_budget=budget, on_text=pieces.append, **GREEDY
        )
        assert result.tokens == expected
        assert len(pieces) > 1
        assert "".join(pieces) == result.text == tokenizer.decode(expected, skip_special_tokens=True)
