"""Calls that worked on a release still work."""

import inspect
import pkgutil
import signal
from dataclasses import asdict
from pathlib import Path

import blockdraft
import pytest
import torch
from blockdraft.errors import UserError
from blockdraft.export import Diagnosis, Exported, check_drafter, diagnose, export_drafter, write_model_card
from blockdraft.report import write_report
from blockdraft.settings import Compute
from blockdraft.tracing import trace
from blockdraft.training import Interrupted
from release_probes import RECORDED, describe_object, read, read_rows, recorded_entries
from safetensors.torch import load_file

DRAFTER = "drafters/dflash-hf"
SMALL_RUN = {"data": "rows", "device": "cpu", "layers": 1, "block_size": 4, "batch_tokens": 64}


def assert_takes(function, parameters):
    """Binds the longest positional call, the longest keyword call and the shortest call that `parameters` allow."""
    signature = inspect.signature(function)
    names = [word.removesuffix("=") for word in parameters if not word.startswith("*")]
    by_position = names[: parameters.index("*")] if "*" in parameters else names
    keywords = {name: name for name in names}
    bound = signature.bind(*by_position, **{name: name for name in names[len(by_position) :]})
    assert [bound.arguments.get(name) for name in by_position] == by_position
    signature.bind(**keywords)
    signature.bind(**{name: name for name in names if name in parameters})
    if parameters[-1].startswith("**"):
        signature.bind(**keywords, any_other_keyword=0)


@pytest.mark.parametrize(("release", "name"), recorded_entries("python-api.json"))
def test_each_name_keeps_its_parameters_fields_and_members(release, name):
    then, now = read(RECORDED / release / "python-api.json")[name], describe_object(name)
    for kind in ("bases", "fields", "members"):
        assert set(then.get(kind, [])) <= set(now.get(kind, [])), kind
    if "parameters" in then:
        assert_takes(pkgutil.resolve_name(name), then["parameters"])


def test_every_setting_of_a_run_is_a_keyword(recorded):
    settings = read("run/config.yaml")
    del settings["out"]
    plan = blockdraft.plan(gpus="1xH200", **settings)
    assert plan["fits"]
    assert plan["settings"]["taps"] == settings["taps"]


def test_train_reports_its_metrics_and_its_results_can_be_written_again(recorded):
    lines = []
    summary = blockdraft.train("target", "new", on_metrics=lines.append, steps=2, **SMALL_RUN)
    assert (summary["finished"], summary["steps"]) == (True, 2)
    assert lines == read("new/metrics.jsonl")

    card, page = Path("new/drafter/README.md"), Path("new/report.html")
    text = card.read_text()
    card.unlink()
    page.unlink()
    write_model_card(Path(summary["drafter"]), "target", summary)
    assert card.read_text() == text
    assert write_report("new").samefile(page)


def test_ctrl_c_raises_with_the_summary(recorded):
    def interrupt(line):
        if line["step"] == 1:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as raised:
        blockdraft.train("target", "new", on_metrics=interrupt, steps=1000, **SMALL_RUN)
    assert isinstance(raised.value, Interrupted)
    assert (raised.value.signal, raised.value.summary["finished"]) == (signal.SIGINT, False)


def test_generate_continues_text_or_tokens(recorded):
    row = read_rows("finished-replies")[0]
    start, parts = row["loss_mask"].index(1), []
    question, answer = (message["content"] for message in read("chats.jsonl")[0]["messages"])
    reply = blockdraft.generate("target", question, drafter=DRAFTER, tree_budget=7, on_text=parts.append, device="cpu")
    assert reply.text == "".join(parts) == answer
    assert (reply.tokens, reply.cut_off) == (row["input_ids"][start:], False)
    assert reply.acceptance_length == (len(reply.tokens) - 1) / reply.rounds > 1

    plain = blockdraft.generate(Path("target"), row["input_ids"][:start], max_new_tokens=3, device="cpu")
    assert (plain.tokens, plain.cut_off, plain.round_lengths) == (reply.tokens[:3], True, [1, 1])


def test_evaluate_measures_the_budgets_that_it_is_given(recorded):
    settings = {"data": "chats.jsonl", "max_rows": 3, "device": "cpu"}
    result = blockdraft.evaluate("target", DRAFTER, tree_budgets=[7], timed_prompts=1, **settings)
    assert [method["tree_budget"] for method in result["methods"]] == [0, 7]
    assert (result["tree_budget"], result["prompts"], result["speed"]["prompts"]) == (7, 3, 1)


def test_export_and_check(recorded):
    exported = export_drafter(DRAFTER, "target", "new", "speculators", overwrite=True)
    assert isinstance(exported, Exported)
    assert exported.path.samefile("new") and exported.card.samefile("new/README.md")
    assert (list(exported.launch), exported.warnings) == (["vLLM"], [])

    diagnosis = diagnose("target", exported.path)
    assert isinstance(diagnosis, Diagnosis)
    assert diagnosis.problems == check_drafter("target", DRAFTER) == []
    assert asdict(diagnosis)["settings"]["block_size"] == diagnosis.settings.drafts + 1 == 4


def test_trace_writes_the_tensors_that_it_wrote(recorded):
    ids = read_rows("rows")[0]["input_ids"][:12]
    rows, out = [{"input_ids": ids, "loss_mask": [1] * len(ids)}], Path("trace.safetensors")
    options = {"anchors": [3, 7], "taps": [1], "gradients": True, "loss": "kl", "dpace": True, "chunk_anchors": 1}
    trace("target", rows, out, drafter=DRAFTER, compute=Compute(device="cpu", kernels="twins"), **options)
    tensors = load_file(out)
    gradients = {f"grad.{name}" for name in load_file(f"{DRAFTER}/model.safetensors")}
    assert tensors.keys() >= {"target_logits", "taps", "loss", "loss_weight", *gradients}
    expected = load_file("draft-logits.safetensors")["dflash-hf"]
    torch.testing.assert_close(tensors["draft_logits"], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mistake", [{"no_such_setting": 1}, {"block_size": 1}, {"seed": -1}], ids=str)
def test_a_mistake_raises_a_user_error(recorded, mistake):
    with pytest.raises(UserError):
        blockdraft.train("target", "new", **SMALL_RUN | mistake)
