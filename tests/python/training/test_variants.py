"""DFlash 2 and DSpark against `speculators` and z-lab's decoder, in fp32."""

import json
from types import SimpleNamespace

import blockdraft
import gguf
import pytest
import torch
from blockdraft.errors import UserError
from blockdraft.export import export_drafter
from blockdraft.export.check import check_drafter
from blockdraft.settings import Compute
from blockdraft.tracing import trace
from dflash.model import DFlash2DraftModel, dflash_generate
from runs import assert_same_state, command, metrics, write_lines
from safetensors.torch import load_file
from speculators import SpeculatorModel
from speculators.losses import eager, resolve_loss_config
from speculators.models.dflash import core
from test_resume import interrupt
from tiny_models import save_tiny_model
from variant_drafters import ARCHS, save_variant
from zlab_drafters import REMOVED, TAPS, edit_config

PROMPT = [0, 1, 2, 3, 3, 1] * 2
SAMPLED = {"max_new_tokens": 40, "temperature": 2.0, "seed": 5, "device": "cpu"}
BUDGETS = (0, 1, 7, 60)


def save_pair(arch, folder, vocabulary, **sizes):
    target, drafter = folder / "target", folder / "drafter"
    model = save_tiny_model("qwen3", target, vocab_size=vocabulary, eos_token_id=None).requires_grad_(False)
    theirs = save_variant(arch, drafter, target, vocabulary, **sizes)
    return SimpleNamespace(arch=arch, target=target, drafter=drafter, model=model, theirs=theirs)


@pytest.fixture(scope="module", params=ARCHS)
def pair(request, tmp_path_factory):
    """With four tokens, even a random drafter is often right."""
    return save_pair(request.param, tmp_path_factory.mktemp(request.param), 4)


@pytest.fixture
def inputs_of(monkeypatch):
    """What speculators' models take, with these anchors."""

    def inputs(pair, tokens, anchors):
        chosen, ids, last = torch.tensor(anchors), torch.tensor([tokens]), []
        monkeypatch.setattr(core, "select_anchors", lambda *_: (chosen, chosen >= 0))
        with pair.model.model.norm.register_forward_pre_hook(lambda _, given: last.extend(given)):
            states = pair.model(ids, output_hidden_states=True).hidden_states
        return {
            "hidden_states": torch.cat([states[tap + 1] for tap in TAPS], dim=-1),
            "input_ids": ids,
            "loss_mask": torch.ones(ids.shape),
            "verifier_last_hidden_states": last[0],
            "document_ids": torch.zeros_like(ids),
            "max_anchors": len(anchors),
        }

    return inputs


@pytest.mark.parametrize(
    ("arch", "loss", "sizes"),
    [
        ("dflash2", "ce", {}),
        ("dflash2", "kl", {"conv_kernel_size": 3, "conv_group_size": 8, "selector_top_k": 16}),
        ("dspark", "ce", {}),
        ("dspark", "ce", {"sample_from_anchor": False}),
        ("dspark", "ce:0.1,tv:1.8", {}),
    ],
)
def test_loss_and_gradients_are_those_of_speculators(tmp_path, inputs_of, arch, loss, sizes):
    pair, anchors = save_pair(arch, tmp_path, 64, **sizes), [8, 9, 12, 17, 19, 25]
    # Its labels are the target's likeliest tokens, and ours the data's.
    tokens = pair.model.generate(torch.arange(9)[None], max_new_tokens=20, do_sample=False)[0].tolist()
    inputs = inputs_of(pair, tokens + [0] * 4, anchors)
    shifted = pair.theirs.config.sample_from_anchor
    inputs["loss_mask"][:, len(tokens) - shifted :] = 0  # it masks a shifted slot by its own position
    mix = {term[:2].replace("kl", "kl_div"): float(term[3:] or 1) for term in loss.split(",")}
    with torch.compiler.set_stance("force_eager"):
        config = resolve_loss_config(json.dumps(mix), "eager")
        mean = pair.theirs(**inputs, loss_config=config, tv_loss_fn=eager.tv_loss, gamma=3)[1]
    drafts = 5 + shifted
    total = mean * sum(min(drafts, len(tokens) - 1 - anchor) for anchor in anchors)
    total.backward()

    options = {"anchors": anchors, "gradients": True, "loss": loss, "chunk_anchors": 4}
    row = {"input_ids": tokens, "loss_mask": [1] * len(tokens)}
    trace(pair.target, [row], tmp_path / "t", drafter=pair.drafter, compute=Compute(device="cpu"), **options)
    ours = load_file(tmp_path / "t")
    expected = {f"grad.{name}": each.grad for name, each in pair.theirs.named_parameters() if each.grad is not None}
    assert expected.keys() == {name for name in ours if name.startswith("grad.")}
    for name, value in (expected | {"loss": total}).items():
        assert (ours[name] * ours["loss_weight"] - value).norm() <= 1e-4 * value.norm(), name


def test_a_blocks_labels_end_at_a_gap(pair, tmp_path):
    traces = []
    for mask in ([1] * 7 + [0] + [1] * 4, [1] * 7 + [0] * 5):
        options = {"drafter": pair.drafter, "anchors": [4], "gradients": True, "compute": Compute(device="cpu")}
        trace(pair.target, [{"input_ids": PROMPT, "loss_mask": mask}], tmp_path / f"{sum(mask)}", **options)
        traces.append(load_file(tmp_path / f"{sum(mask)}"))
    torch.testing.assert_close(*traces, rtol=0, atol=0)


def generate(pair, budget, **settings):
    return blockdraft.generate(pair.target, PROMPT, drafter=pair.drafter, tree_budget=budget, **SAMPLED | settings)


@pytest.mark.parametrize("temperature", [0, 2])
def test_decoding_is_lossless_and_replay_gives_its_rounds(pair, tmp_path, temperature):
    settings = SAMPLED | {"temperature": temperature}
    plain = blockdraft.generate(pair.target, PROMPT, **settings).tokens
    data = write_lines(tmp_path / "prompts.jsonl", [{"input_ids": PROMPT}])
    replayed = blockdraft.evaluate(pair.target, pair.drafter, data=str(data), tree_budgets=BUDGETS, **settings)
    for budget, method in zip(BUDGETS, replayed["methods"], strict=True):
        real = generate(pair, budget, temperature=temperature)
        assert real.tokens == plain
        positions = range(1, 7 if pair.arch == "dspark" else 6)
        shares = [sum(length > position for length in real.round_lengths) / real.rounds for position in positions]
        assert (method["rounds"], method["by_position"]) == (real.rounds, pytest.approx(shares))
    assert max(real.round_lengths) > 1


def test_dsparks_widest_block_decodes_losslessly(tmp_path):
    pair = save_pair("dspark", tmp_path, 4, block_size=31)
    plain = blockdraft.generate(pair.target, PROMPT, **SAMPLED).tokens
    assert generate(pair, 0).tokens == generate(pair, 200).tokens == plain


def test_chain_rounds_follow_the_heads_of_speculators(pair, inputs_of):
    ours = generate(pair, 0, max_new_tokens=200)
    text, anchor, shifted = PROMPT + ours.tokens, len(PROMPT), pair.arch == "dspark"
    inputs = inputs_of(pair, text + [0] * 6, list(range(len(text))))
    hidden, logits = (each[0].unflatten(0, (-1, 6)) for each in pair.theirs._backbone_forward(**inputs)[:2])
    for length in ours.round_lengths[:-1]:
        drafted = [torch.tensor(text[anchor])]
        for slot in range(not shifted, 6):
            state, scores, previous = hidden[anchor, slot], logits[anchor, slot], drafted[-1]
            if shifted:
                bias = pair.theirs.markov_head.block_bias(prev_token_ids=previous, hidden_states=state)
                drafted.append((scores + bias).argmax())
            else:
                tokens, scores = pair.theirs.candidate_selector.select(scores, state, previous)
                drafted.append(tokens[scores.argmax()])
        hits = [token == true for token, true in zip(drafted, text[anchor:], strict=False)]
        assert length == [*hits, False].index(False)
        anchor += length
    assert max(ours.round_lengths) > 2


def test_zlab_decodes_our_dflash2_export_in_our_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)  # its statistics assume a GPU
    pair = save_pair("dflash2", tmp_path, 4)
    zlab = DFlash2DraftModel.from_pretrained(export_drafter(pair.drafter, pair.target, tmp_path / "hf").path).float()
    theirs = dflash_generate(zlab, pair.model, torch.tensor([PROMPT]), 50, None, return_stats=True)
    ours = generate(pair, 0, temperature=0).round_lengths[:-1]
    assert ours == theirs.acceptance_lengths[: len(ours)]
    assert max(ours) > 1


def test_every_export_keeps_the_variant(pair, tmp_path):
    hf = export_drafter(pair.drafter, pair.target, tmp_path / "hf")
    back = export_drafter(hf.path, pair.target, tmp_path / "back", "speculators")
    assert check_drafter(pair.target, hf.path) == check_drafter(pair.target, back.path) == []
    method, drafts = ("dspark", 6) if pair.arch == "dspark" else ("dflash", 5)
    assert all(f'"method": "{method}"' in each.launch["vLLM"] for each in (hf, back))
    assert hf.launch["SGLang"].endswith(f"--speculative-num-draft-tokens {drafts + 1}")

    loaded = SpeculatorModel.from_pretrained(back.path)
    assert type(loaded) is type(pair.theirs)
    assert loaded.config.sample_from_anchor == pair.theirs.config.sample_from_anchor
    assert loaded.config.speculators_config.proposal_methods[0].speculative_tokens == drafts
    stored = load_file(back.path / "model.safetensors")
    for name in stored:
        assert torch.equal(loaded.state_dict()[name].float(), pair.theirs.state_dict()[name]), name
    file = gguf.GGUFReader(export_drafter(hf.path, pair.target, tmp_path / "d.gguf", "gguf").path)
    assert len({tensor.name for tensor in file.tensors}) == len(stored)


@pytest.mark.parametrize(
    ("arch", "changes", "message"),
    [
        ("dflash2", {"conv_group_size": 48}, "do not divide"),
        ("dflash2", {"conv_kernel_size": 7}, "its block has 6"),
        ("dflash2", {"selector_top_k": 5}, "the most is 4"),
        ("dflash2", {"sample_from_anchor": True}, "sample_from_anchor"),
        ("dspark", {"markov_head_type": "rnn"}, "markov_head_type"),
        ("dspark", {"sample_from_anchor": "no"}, "sample_from_anchor"),
        ("dspark", {"block_size": 32}, "below 32"),
    ],
)
def test_what_is_not_implemented_is_refused(tmp_path, arch, changes, message):
    pair = save_pair(arch, tmp_path, 4)
    edit_config(pair.drafter, changes)
    with pytest.raises(UserError, match=message):
        generate(pair, 0)


@pytest.mark.parametrize(("arch", "optimizer"), [("dflash2", "muon"), ("dspark", "adamw")])
def test_a_run_resumes_exactly_and_trains_every_tensor(settings, tmp_path, arch, optimizer):
    chosen = settings | {"arch": arch, "optimizer": optimizer, "steps": 16, "accumulate": 2, "head_rows": 12}
    chosen |= {"drafter_devices": "cpu,cpu", "weighting": "dpace"}
    blockdraft.train(out=tmp_path / "unbroken", **chosen)
    assert interrupt(chosen, tmp_path / "broken", 2) < 16
    blockdraft.train(out=tmp_path / "broken", **chosen)
    assert_same_state(tmp_path / "unbroken", tmp_path / "broken")

    blockdraft.train(out=tmp_path / "start", **chosen | {"steps": 1, "lr": 0})
    start, end = (load_file(tmp_path / name / "drafter/model.safetensors") for name in ("start", "unbroken"))
    assert [name for name in end if torch.equal(start[name], end[name])] == []


def test_the_size_of_a_chunk_of_logits_changes_no_loss(settings, tmp_path):
    for arch in ARCHS:
        losses = []
        for rows in (1, 13, 1000):
            out = tmp_path / f"{arch}{rows}"
            blockdraft.train(out=out, **settings | {"arch": arch, "steps": 3, "head_rows": rows, "weighting": "dpace"})
            losses.append([line.get("loss", line.get("acceptance_length")) for line in metrics(out)])
        assert losses[0] == pytest.approx(losses[1], rel=1e-4) == losses[2]


def test_train_replays_as_eval_does(pair, settings, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"input_ids": PROMPT, "loss_mask": [0] * 6 + [1] * 6}])
    prompts = [{"input_ids": [first, second, 2]} for first in range(4) for second in range(4)]
    data = str(write_lines(tmp_path / "prompts.jsonl", prompts))
    changes = {"target": pair.target, "init": pair.drafter, "data": rows, "eval_data": data, "block_size": 6}
    summary = blockdraft.train(out=tmp_path / "run", **settings | changes | {"steps": 1, "lr": 0, "head_rows": 13})
    result = blockdraft.evaluate(pair.target, summary["drafter"], data=data, max_new_tokens=12, device="cpu")
    assert summary["acceptance_length"] == pytest.approx(result["acceptance_length"])
    assert summary["acceptance_by_position"] == pytest.approx(result["methods"][0]["by_position"])
    assert result["acceptance_length"] > 1


def test_both_variants_start_from_dflash_and_from_no_other_kind(settings, tmp_path):
    plain = blockdraft.train(out=tmp_path / "plain", **settings)["drafter"]
    still = settings | {"init": plain, "steps": 1, "lr": 0}
    grown = blockdraft.train(out=tmp_path / "grown", arch="dflash2", **still)["drafter"]
    row, logits = {"input_ids": list(range(9)), "loss_mask": [1] * 9}, []
    for drafter in (plain, grown):
        trace(settings["target"], [row], tmp_path / "t", drafter=drafter, anchors=[5], compute=Compute(device="cpu"))
        logits.append(load_file(tmp_path / "t")["draft_logits"].clone())
    assert torch.equal(*logits)
    assert not load_file(f"{grown}/model.safetensors")["candidate_selector.successor_codebook"].any()
    spark = blockdraft.train(out=tmp_path / "spark", arch="dspark", **still)
    assert [line["acceptance_length"] for line in metrics(tmp_path / "plain") if "acceptance_length" in line][
        -1
    ] == spark["acceptance_length"]
    weights = load_file(f"{spark['drafter']}/model.safetensors")
    assert all(torch.equal(weights[name], each) for name, each in load_file(f"{plain}/model.safetensors").items())
    assert not weights["markov_head.markov_w2.weight"].any()
    for arch, init in (("dspark", grown), ("dflash", grown), ("dflash2", spark["drafter"])):
        with pytest.raises(UserError, match=f"--arch {arch} cannot start"):
            blockdraft.train(out=tmp_path / "refused", **still | {"arch": arch, "init": init})


def test_an_unshifted_dspark_stays_so_in_every_export(target, tmp_path):
    save_variant("dspark", tmp_path / "source", target, sample_from_anchor=False)
    hf = export_drafter(tmp_path / "source", target, tmp_path / "hf")
    assert check_drafter(target, hf.path) == []
    assert '"num_speculative_tokens": 5' in hf.launch["vLLM"]
    back = export_drafter(hf.path, target, tmp_path / "back", "speculators").path
    assert SpeculatorModel.from_pretrained(back).config.sample_from_anchor is False
    file = gguf.GGUFReader(export_drafter(hf.path, target, tmp_path / "d.gguf", "gguf").path)
    assert file.fields["dflash.sample_from_anchor"].contents() is False

    edit_config(tmp_path / "source", {"sample_from_anchor": REMOVED})
    problems = [problem for problem in check_drafter(target, tmp_path / "source") if "sample_from_anchor" in problem]
    assert [problem.split()[0] for problem in problems] == ["vLLM", "llama.cpp"]


def test_the_plan_counts_a_variants_memory(target):
    def planned(arch):
        plan = json.loads(command("plan", "--target", target, "--gpus", "H100", "--arch", arch, "--json").stdout)
        return plan["devices"][0]["peak_gib"]

    assert all(planned(arch) > planned("dflash") for arch in ARCHS)
