"""Batched generation against transformers."""

import pytest
import torch
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.settings import Compute
from devices import DEVICES
from tiny_models import FAMILIES, save_tiny_model
from zlab_drafters import save_zlab_drafter

LENGTHS = (1, 2, 3, 17, 63, 64, 65, 5, 130)


def random_prompts(lengths=LENGTHS):
    generator = torch.Generator().manual_seed(1)
    prompts = [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]
    return [*prompts, prompts[-1], prompts[-1][:100], prompts[-1][:90] + prompts[3]]  # the last ones share prefixes


def replies(target, prompts, keys=None, max_sequences=0, **settings):
    found = {}

    def on_reply(index, tokens, cut_off):
        assert index not in found
        found[index] = (tokens, cut_off)

    keys = keys or list(range(len(prompts)))
    engine.generate_replies(target, prompts, keys, {"max_new_tokens": 12} | settings, on_reply, max_sequences)
    return [found[index] for index in range(len(prompts))]


@torch.no_grad()
def greedy_choices(model, prompt, reply):
    """What transformers chooses after each prefix. A reply that equals this is its greedy reply, by induction."""
    return model(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :].argmax(1).tolist()


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_tiny_model("qwen3_5", folder)
    return engine.Target(folder, Compute(device="cpu").backend())


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_replies_are_those_of_transformers(family, tmp_path):
    model = save_tiny_model(family, tmp_path)
    target = engine.Target(tmp_path, Compute(device="cpu").backend())
    prompts, stops = random_prompts(), list(range(16))
    # Three sequences at a time for twelve prompts, so places in the cache are reused while their neighbours run.
    found = replies(target, prompts, max_sequences=3, stop_tokens=stops)
    for prompt, (tokens, cut_off) in zip(prompts, found, strict=True):
        assert tokens == greedy_choices(model, prompt, tokens)
        assert not set(tokens[:-1]) & set(stops)
        assert cut_off == (tokens[-1] not in stops)
        assert len(tokens) == 12 or not cut_off
    assert {cut_off for _, cut_off in found} == {False, True}


def batch_replies(batch, prompts):
    """Adds prompts only as the batch wants them."""
    found, waiting = {}, list(enumerate(prompts))
    while waiting or batch.pending:
        for index, prompt in [waiting.pop() for _ in range(min(batch.wanted, len(waiting)))]:
            batch.add(index, prompt, index)
        found |= {index: tokens for index, tokens, _ in batch.step()}
    return [found[index] for index in range(len(prompts))]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize("with_drafter", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_replies_are_those_of_transformers_when_pages_run_out(family, with_drafter, device, tmp_path):
    model = save_tiny_model(family, tmp_path / "target")
    target = engine.Target(tmp_path / "target", Compute(device=device, precision="fp32").backend())
    drafter = None
    if with_drafter:
        save_zlab_drafter(tmp_path / "drafter")
        drafter = engine.Drafter(tmp_path / "drafter", target)
    prompts = random_prompts()
    batch = engine.ReplyBatch(target, {"max_new_tokens": 150}, drafter, max_pages=10)
    for prompt, tokens in zip(prompts, batch_replies(batch, prompts), strict=True):
        assert tokens == greedy_choices(model, prompt, tokens)
    assert batch.counts["preemptions"] > 0
    assert (batch.counts["speculative_steps"] > 0) == with_drafter


def test_a_sampled_reply_depends_on_its_key_and_seed_and_not_on_its_batch(hybrid):
    prompts, sampling = random_prompts(), {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "seed": 3}
    together = replies(hybrid, prompts, **sampling)
    assert replies(hybrid, prompts, max_sequences=2, **sampling) == together
    assert replies(hybrid, prompts[4:5], [4], **sampling) == together[4:5]
    assert replies(hybrid, prompts[4:5], [5], **sampling) != together[4:5]
    assert replies(hybrid, prompts[4:5], [4], **sampling | {"seed": 4}) != together[4:5]


def test_a_callback_can_cancel_the_rest(hybrid):
    seen = []

    def on_reply(index, tokens, cut_off):
        seen.append(index)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine.generate_replies(hybrid, [[1], [2]], [0, 1], {"max_new_tokens": 2}, on_reply)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "empty"),
        ([1, 256], {}, "token id 256"),
        ([-1], {}, "token id -1"),
        ([1], {"max_new_tokens": 0}, "--max-new-tokens"),
        ([1], {"temperature": -1}, "--temperature"),
        ([1], {"top_p": 0}, "--top-p"),
        ([1], {"top_k": -1}, "--top-k"),
    ],
)
def test_bad_requests_are_refused(hybrid, prompt, settings, message):
    with pytest.raises(UserError, match=message):
        replies(hybrid, [prompt], **settings)
