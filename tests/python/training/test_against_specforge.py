"""The drafter and its training against SpecForge's model and torch's AdamW, in fp32."""

import json
import math
from functools import partial

import blockdraft
import pytest
import torch
from blockdraft.settings import Compute
from blockdraft.tracing import trace
from runs import command, losses, write_lines
from safetensors.torch import load_file, save_file
from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
from specforge.modeling.draft.dflash import DFlashDraftModel
from speculators.losses import eager
from tiny_models import randomise, save_tiny_model
from transformers import Qwen3Config

TAPS = [0, 2]
MASK = 255
GAMMA = {2: 1, 5: 2.5, 8: 4, 16: 7, 32: 14}


class Reference:
    """SpecForge's sliding layers are causal within a block and its full ones not, as a config with no key means."""

    def __init__(self, folder, block_size, window=None, family="qwen3"):
        self.target_folder, self.folder = folder / "target", folder / "drafter"
        self.target = save_tiny_model(family, self.target_folder, eos_token_id=None).requires_grad_(False)
        config = Qwen3Config(
            vocab_size=256,
            hidden_size=64,
            intermediate_size=80,
            num_hidden_layers=2,
            num_attention_heads=6,
            num_key_value_heads=2,
            head_dim=16,
            layer_types=["sliding_attention" if window else "full_attention", "full_attention"],
            sliding_window=window,
            use_sliding_window=bool(window),
            block_size=block_size,
            num_target_layers=4,
            dflash_config={"target_layer_ids": TAPS, "mask_token_id": MASK},
            architectures=["DFlashDraftModel"],
        )
        config._attn_implementation = "sdpa"
        self.drafter = randomise(DFlashDraftModel(config), seed=1)
        config.save_pretrained(self.folder)
        save_file(self.drafter.state_dict(), self.folder / "model.safetensors")
        head, embedding = (
            self.target.lm_head,
            torch.nn.Embedding.from_pretrained(self.target.get_input_embeddings().weight),
        )
        self.model = OnlineDFlashModel(
            self.drafter, head, embedding, MASK, block_size, "sdpa", loss_decay_gamma=GAMMA[block_size]
        )

    def run(self, row, anchors):
        """The logits, the weighted loss and its weight."""
        ids, mask = torch.tensor([row["input_ids"]]), torch.tensor([row["loss_mask"]], dtype=torch.float)
        states = self.target(ids, output_hidden_states=True).hidden_states
        features = torch.cat([states[tap + 1] for tap in TAPS], dim=-1)
        chosen = torch.tensor([anchors])
        self.model._sample_anchor_positions = lambda *_: (chosen, torch.ones_like(chosen, dtype=torch.bool))
        logits = self.target.lm_head(self.model._forward_draft_blocks(ids, features, mask)[2])
        return logits.view(len(anchors), -1, 256), *self.model(ids, features, mask)[2]["loss_terms"]


def random_row(length, seed):
    generator = torch.Generator().manual_seed(seed)
    mask = [int(not (index < 3 or 20 <= index < 24)) for index in range(length)]
    return {"input_ids": torch.randint(250, [length], generator=generator).tolist(), "loss_mask": mask}


def assert_close(actual, expected, tolerance=1e-4):
    assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(
    ("block_size", "window", "chunk_anchors", "family"),
    [
        (2, None, None, "llama"),
        (5, 7, 2, "qwen2"),
        (16, None, 3, "qwen3"),
        (16, 32, None, "qwen3_5"),
        (32, 33, 1, "qwen3_moe"),
    ],
)
def test_logits_loss_and_gradients_on_packed_rows(tmp_path, block_size, window, chunk_anchors, family):
    reference = Reference(tmp_path, block_size, window, family)
    rows, anchors = [random_row(70, 0), random_row(37, 1)], [[3, 4, 17, 31, 32, 33, 68], [5, 35]]
    logits, sums, weights = zip(*map(reference.run, rows, anchors), strict=True)
    loss = sum(sums) / sum(weights)
    loss.backward()

    packed = anchors[0] + [70 + anchor for anchor in anchors[1]]
    options = {"anchors": packed, "gradients": True, "chunk_anchors": chunk_anchors, "compute": Compute(device="cpu")}
    trace(reference.target_folder, rows, tmp_path / "trace", drafter=reference.folder, **options)
    ours = load_file(tmp_path / "trace")
    assert_close(ours["draft_logits"], torch.cat(logits))
    assert_close(ours["loss"], loss)
    for name, parameter in reference.drafter.named_parameters():
        assert_close(ours[f"grad.{name}"], parameter.grad)


@pytest.mark.parametrize(
    ("loss", "dpace", "family"),
    [
        ("ce", True, "qwen3_5"),
        ("kl", False, "qwen3_5"),
        ("tv", False, "qwen3_5"),
        ("lk", True, "qwen3_5"),
        ("ce:0.1,kl:0.2,tv:0.9,lk:2", False, "qwen3_5"),
        ("kl", False, "muse_glimmer"),  # the teacher's logits are capped, and the drafter's are not
        ("kl", False, "gemma4"),  # and its embedding is not scaled
    ],
)
def test_every_loss_and_weighting(tmp_path, loss, dpace, family):
    """The distillation losses are those of speculators, and the weights SpecForge's."""
    reference, row, anchors = Reference(tmp_path, 8, family=family), random_row(40, 7), [3, 4, 6, 17, 36]
    logits = reference.run(row, anchors)[0][:, 1:]
    places = torch.tensor(anchors)[:, None] + torch.arange(1, 8)
    ids, mask = torch.tensor(row["input_ids"] + [0] * 8), torch.tensor(row["loss_mask"] + [0] * 8)[places].float()
    teacher = reference.target(ids[None]).logits[0][places - 1]
    terms = {"ce": torch.nn.functional.cross_entropy(logits.transpose(1, 2), ids[places], reduction="none")}
    terms |= {"kl": eager.kl_div_loss(logits, teacher), "tv": eager.tv_loss(logits, teacher)}
    terms |= {"lk": eager.lk_hybrid_loss(logits, teacher)}
    weights = mask * torch.exp(-torch.arange(7) / GAMMA[8])
    if dpace:
        weights = mask * reference.model._dpace_weight(torch.exp(-terms["ce"].detach()), mask, mask > 0, "dpace")
    mixed = sum(float(term[3:] or 1) * terms[term.partition(":")[0]] for term in loss.split(","))
    expected = (weights * mixed).sum() / weights.sum()
    expected.backward()

    options = {"anchors": anchors, "gradients": True, "loss": loss, "dpace": dpace, "chunk_anchors": 3}
    trace(
        reference.target_folder,
        [row],
        tmp_path / "t",
        drafter=reference.folder,
        compute=Compute(device="cpu"),
        **options,
    )
    ours = load_file(tmp_path / "t")
    assert_close(ours["loss"], expected)
    for name, parameter in reference.drafter.named_parameters():
        assert_close(ours[f"grad.{name}"], parameter.grad)


def test_trace_takes_any_anchors_in_any_order(tmp_path):
    reference, row = Reference(tmp_path, 8), random_row(12, 2)
    words = ["--target", reference.target_folder, "--drafter", reference.folder, "--device", "cpu"]
    command(
        "trace",
        *words,
        "--tokens",
        ",".join(map(str, row["input_ids"])),
        "--anchors",
        "11,0,4,4",
        "--out",
        tmp_path / "t",
    )
    ours = load_file(tmp_path / "t")
    assert_close(ours["draft_logits"], reference.run(row, [0, 4, 11])[0][[2, 0, 1, 1]])
    assert_close(ours["target_logits"], reference.target(torch.tensor([row["input_ids"]])).logits[0])
    assert ours["taps"].shape == (12, 128)


def test_a_block_sees_nothing_after_its_anchor(tmp_path):
    reference, row = Reference(tmp_path, 16), random_row(40, 3)
    other = row | {"input_ids": row["input_ids"][:11] + random_row(29, 4)["input_ids"]}
    for name, each in [("one", row), ("other", other)]:
        options = {"drafter": reference.folder, "anchors": [10, 12], "compute": Compute(device="cpu")}
        trace(reference.target_folder, [each], tmp_path / name, **options)
    one, other = (load_file(tmp_path / name)["draft_logits"] for name in ("one", "other"))
    assert torch.equal(one[0], other[0])
    assert not torch.allclose(one[1], other[1])


def four_quintics(update, *_):
    """In place of torch's five equal ones. Its momentum, decay and scale stay; the C++ tests compare with an SVD."""
    x = update.T if update.shape[0] > update.shape[1] else update
    x = x / (x @ x.T).norm().sqrt()
    for a, b, c in [*2 * [(4.0953, -11.2886, 7.9725)], (4.0120, -10.6505, 7.4362), (4.1453, -8.7486, 5.6410)]:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.T if update.shape[0] > update.shape[1] else x


@pytest.mark.parametrize(("rule", "tolerance"), [("adamw", 1e-4), ("muon", 2e-3)])
def test_a_whole_run_with_accumulation_clipping_warm_up_and_decay(tmp_path, monkeypatch, rule, tolerance):
    monkeypatch.setattr("torch.optim._muon._zeropower_via_newtonschulz", four_quintics)
    reference, rows = Reference(tmp_path, 8, window=9), [random_row(40, 5), random_row(31, 6)]
    steps, rising, rate = 10, 2, 2e-3
    matrices = [each for each in reference.drafter.parameters() if each.ndim == 2]
    gains = [each for each in reference.drafter.parameters() if each.ndim == 1]
    for_matrices = partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw") if rule == "muon" else torch.optim.AdamW
    optimizers = [for_matrices(matrices, weight_decay=0.1), torch.optim.AdamW(gains, weight_decay=0.1)]
    expected = []
    for step in range(steps):
        share = (
            (step + 1) / rising if step < rising else (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
        )
        everywhere = [[i for i in range(len(row["loss_mask"]) - 1) if all(row["loss_mask"][i : i + 2])] for row in rows]
        _, sums, weights = zip(*map(reference.run, rows, everywhere), strict=True)
        expected.append(sum(sums) / sum(weights))
        reference.drafter.zero_grad()
        expected[-1].backward()
        assert torch.nn.utils.clip_grad_norm_(reference.drafter.parameters(), 0.5) > 0.5
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * share
            optimizer.step()

    blockdraft.train(
        reference.target_folder,
        tmp_path / "run",
        data=write_lines(tmp_path / "rows.jsonl", rows),
        init=reference.folder,
        optimizer=rule,
        recipe="paper",
        weighting="decay",
        **{"steps": steps, "lr": rate, "warmup": 0.2, "weight_decay": 0.1, "clip": 0.5, "held_out": 0},
        **{"batch_tokens": 40, "anchors": 40, "accumulate": 2, "device": "cpu", "cache_dir": tmp_path / "cache"},
    )
    assert losses(tmp_path / "run") == pytest.approx([loss.item() for loss in expected], rel=tolerance)
    exported = load_file(tmp_path / "run/drafter/model.safetensors")
    for name, parameter in reference.drafter.named_parameters():
        assert_close(exported[name].float(), parameter, tolerance=4e-3)  # they are stored in bf16
    assert json.loads((tmp_path / "run/drafter/config.json").read_text())["sliding_window"] == 9


def test_train_distils_from_the_teacher_that_trace_does(tmp_path):
    reference, row = Reference(tmp_path, 8, family="qwen3_5"), random_row(40, 7)
    anchors = [i for i in range(39) if all(row["loss_mask"][i : i + 2])]
    options = {"anchors": anchors, "gradients": True, "loss": "kl", "compute": Compute(device="cpu")}
    trace(reference.target_folder, [row], tmp_path / "trace", drafter=reference.folder, **options)
    chosen = {"data": write_lines(tmp_path / "rows.jsonl", [row]), "init": str(reference.folder), "loss": "kl"}
    chosen |= {"weighting": "decay", "steps": 1, "held_out": 0, "batch_tokens": 40, "anchors": 40}
    blockdraft.train(reference.target_folder, tmp_path / "run", device="cpu", cache_dir=tmp_path, **chosen)
    assert losses(tmp_path / "run") == pytest.approx([load_file(tmp_path / "trace")["loss"].item()], rel=1e-4)
