"""What `train` leaves is ready to serve: z-lab's decoder gets from it the acceptance that we get."""

import blockdraft
import pytest
import torch
from blockdraft.decoding import generate
from blockdraft.export import check_drafter, export_drafter
from dflash.model import DFlashDraftModel, dflash_generate
from runs import write_lines
from transformers import AutoModelForCausalLM

PROMPTS = [[5, 9, 77, 130], [200, 31, 8], [64, 65, 66, 67, 68]]
REPLY = 40
BLOCK = 8


@pytest.fixture(scope="module")
def trained(settings, tmp_path_factory):
    """Half taught, so that rounds differ in length. The window is shorter than a reply."""
    folder = tmp_path_factory.mktemp("served")
    data = write_lines(folder / "prompts.jsonl", [{"input_ids": prompt} for prompt in PROMPTS])
    changes = {"data": data, "max_new_tokens": REPLY, "held_out": 0, "block_size": BLOCK, "window": 12}
    changes |= {"steps": 40, "accumulate": 1, "anchors": 48, "batch_tokens": 160}
    blockdraft.train(out=folder / "run", **settings | changes)
    return folder / "run/drafter"


def test_zlab_decodes_with_our_tokens_and_rounds(target, trained, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)  # its statistics assume a GPU
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    drafter = DFlashDraftModel.from_pretrained(trained, dtype=torch.float32)
    lengths = []
    for prompt in PROMPTS:
        ours = generate(target, prompt, drafter=trained, max_new_tokens=REPLY, device="cpu")
        # It cuts its last blocks to the length limit, so it is given room.
        theirs = dflash_generate(drafter, model, torch.tensor([prompt]), REPLY + BLOCK, None, return_stats=True)
        assert theirs.output_ids[0, len(prompt) :][:REPLY].tolist() == ours.tokens
        assert theirs.acceptance_lengths[: ours.rounds - 1] == ours.round_lengths[:-1]
        lengths += ours.round_lengths
    assert sum(lengths) / len(lengths) > 1.5
    assert len(set(lengths)) > 2


@pytest.mark.parametrize("layout", ["hf", "speculators", "gguf"])
def test_the_defaults_fit_every_format(target, trained, tmp_path, layout):
    assert check_drafter(target, trained) == []
    exported = export_drafter(trained, target, tmp_path / "out", layout)
    assert (bool(exported.launch), exported.warnings) == (True, [])
    assert "on training prompts" in exported.card.read_text()
