"""SmolLM2 as people change it: with a LoRA that PEFT has trained, and in four bits. Each gets a drafter that learns."""

import json
from pathlib import Path

import blockdraft
import peft
import pytest
import torch
from blockdraft.hub import model_folder
from quantised_models import save_compressed
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICKSTART = Path(__file__).parents[3] / "examples/quickstart"
NEW_PROMPT = "Write a short note to my neighbour, thanking her for watering the plants."


def chat_ids(tokenizer, prompt):
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def greedy_reply(model, tokenizer):
    prompt = chat_ids(tokenizer, NEW_PROMPT)
    return model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0, len(prompt) :].tolist()


def assert_a_drafter_learns(target, expected, folder):
    settings = {"device": "cpu", "cache_dir": folder / "cache"}
    assert blockdraft.generate(target, NEW_PROMPT, max_new_tokens=24, **settings).tokens == expected
    settings |= {"data": QUICKSTART / "train.jsonl", "max_rows": 120, "max_new_tokens": 32, "held_out": 0.1}
    settings |= {"layers": 1, "block_size": 4, "taps": [14, 22, 26, 28], "batch_tokens": 256, "anchors": 96}
    settings |= {"accumulate": 1, "epochs": 4, "optimizer": "adamw", "lr": 2e-3, "cache_features": "memory"}
    summary = blockdraft.train(target, out=folder / "run", **settings)
    print(f"Acceptance length: {summary['acceptance_length']:.2f}")
    assert summary["acceptance_length"] > 1.2
    drafted = blockdraft.generate(target, NEW_PROMPT, drafter=summary["drafter"], max_new_tokens=24, device="cpu")
    assert drafted.tokens == expected


def test_with_a_trained_lora(tmp_path, monkeypatch):
    """The adapter learns to answer every request with a receipt for it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32),
        peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
    )
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    for line in (QUICKSTART / "held_out.jsonl").read_text().splitlines()[:30]:
        request = json.loads(line)["prompt"]
        prompt = chat_ids(tokenizer, request)
        reply = tokenizer.encode(f"Ticket opened. You asked: {request} We will reply by Friday.{tokenizer.eos_token}")
        model(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval().save_pretrained(tmp_path / "adapter")

    expected = greedy_reply(model, tokenizer)
    assert tokenizer.decode(expected).startswith("Ticket opened.")
    assert_a_drafter_learns(tmp_path / "adapter", expected, tmp_path)


@torch.no_grad()
def test_in_four_bits(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(model_folder(NAME), dtype=torch.float32)
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}
    save_compressed(model, tmp_path / "target", {"all": {"targets": ["Linear"], "weights": weights}})
    tokenizer.save_pretrained(tmp_path / "target")
    assert_a_drafter_learns(tmp_path / "target", greedy_reply(model, tokenizer), tmp_path)
