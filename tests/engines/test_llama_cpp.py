"""llama.cpp decodes with our GGUF, and drafts the tokens that we draft."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import blockdraft
import gguf
import pytest
import torch
from blockdraft.cli import build_app
from blockdraft.engine import engine
from blockdraft.errors import UserError
from blockdraft.export import export_drafter
from blockdraft.settings import Compute
from llama_tools import PROGRAMS, VOCABULARY, convert
from mtp_heads import add_tensors, stored_tensors, tiny_head
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner
from variant_drafters import ARCHS, save_variant
from zlab_drafters import BLOCK_SIZE, REMOVED, ROPE_THETA, SCALINGS, edit_config, save_scaled_drafter, save_zlab_drafter

PROMPT = "A drafter proposes a block of tokens, and the target keeps those that it would have chosen itself."


def log_of_decoding(target: Path, drafter: Path | None, launch_options: list[str], tokens: int) -> str:
    command = [PROGRAMS / "llama-speculative-simple", "-m", target / "target.gguf"]
    command += [*(["-md", drafter] if drafter else []), *launch_options]
    command += ["--prompt", PROMPT, "-n", str(tokens), "-c", "256", "--temp", "0", "--threads", "1", "--verbose"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stderr


def decode(target: Path, drafter: Path | None) -> tuple[list[int], list[int], torch.Tensor]:
    """The tokens of prompt and reply, each round's anchor, and its drafts. With no drafter the MTP head drafts."""
    options = ["--spec-type", "draft-dflash" if drafter else "draft-mtp", "--spec-draft-n-max", str(BLOCK_SIZE - 1)]
    log = log_of_decoding(target, drafter, options, 24)
    tokens = Tokenizer.from_file(str(target / "tokenizer.json")).encode(PROMPT).ids
    anchors, drafts = [], []
    rounds = r"(draft candidate.*?)accepted (\d+)/\d+ draft tokens, the last target token is: \((\d+)\)"
    for candidates, accepted, bonus in re.findall(rounds, log, re.DOTALL):
        anchors.append(len(tokens) - 1)
        drafts.append([int(token) for token in re.findall(r"candidate +0, pos +\d+: +(\d+)", candidates)])
        tokens += [*drafts[-1][: int(accepted)], int(bonus)]
    return tokens, anchors, torch.tensor(drafts)


def our_drafts(target: Path, drafter: Path, tokens: list[int], anchors: list[int]) -> torch.Tensor:
    out = drafter / "trace.safetensors"
    lists = [f"--{name}={','.join(map(str, ids))}" for name, ids in (("tokens", tokens), ("anchors", anchors))]
    arguments = ["trace", f"--target={target}", f"--drafter={drafter}", f"--out={out}", "--device=cpu", *lists]
    CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
    return load_file(out)["draft_logits"][:, 1:].argmax(-1)


@pytest.mark.parametrize("causal", [False, True])
def test_llama_cpp_drafts_our_tokens(target, tmp_path, causal):
    save_zlab_drafter(tmp_path, vocab_size=VOCABULARY, is_causal=causal)
    tokens, anchors, theirs = decode(target, export_drafter(tmp_path, target, tmp_path / "d.gguf", "gguf").path)
    assert len(anchors) > 16

    def agreement():
        return (our_drafts(target, tmp_path, tokens, anchors) == theirs).float().mean().item()

    same = agreement()
    print(f"{same:.1%} of {theirs.numel()} drafts agree")
    assert same > 0.93  # llama.cpp rounds activations to bf16, which decides near ties
    edit_config(tmp_path, {"sliding_window": 13})
    assert agreement() < same - 0.1  # so one key more is noticed


@pytest.mark.parametrize("target", ["qwen3_5"], indirect=True)
def test_llama_cpp_drafts_our_tokens_with_the_mtp_head(target, tmp_path):
    folder = shutil.copytree(target, tmp_path / "target")
    add_tensors(folder, stored_tensors(tiny_head(AutoModelForCausalLM.from_pretrained(folder))))
    edit_config(folder, {"mtp_num_hidden_layers": 1})
    convert(folder, folder / "target.gguf", "--outtype", "f32")
    tokens, anchors, theirs = decode(folder, None)
    model, drafts = engine.Target(folder, Compute(device="cpu").backend()), theirs.shape[1]
    ours = [
        model.forward_mtp(folder, tokens[: anchor + 1] + drafted, drafts)[(anchor - 1) * drafts :][:drafts].argmax(1)
        for anchor, drafted in zip(anchors, theirs.tolist(), strict=True)
    ]
    same = (torch.stack(list(map(torch.from_numpy, ours))) == theirs).float().mean().item()
    print(f"{same:.1%} of {theirs.numel()} drafts agree")
    assert theirs.numel() > 100
    assert same > 0.9  # unlike vLLM, llama.cpp also gives the head the first token, with a state of zeros


@pytest.mark.parametrize("scaling", SCALINGS)
def test_llama_cpp_scales_rope_as_we_do(target, tmp_path, scaling):
    save_scaled_drafter(tmp_path, scaling, vocab_size=VOCABULARY)
    if target.name.startswith("qwen3_5") and scaling in ("llama3", "yarn-untruncated"):
        with pytest.raises(UserError, match="RoPE scaling"):
            export_drafter(tmp_path, target, tmp_path / "d.gguf", "gguf")
        return
    tokens, anchors, theirs = decode(target, export_drafter(tmp_path, target, tmp_path / "d.gguf", "gguf").path)
    same = (our_drafts(target, tmp_path, tokens, anchors) == theirs).float().mean().item()
    assert same > 0.93
    edit_config(tmp_path, {"rope_parameters": REMOVED, "rope_theta": ROPE_THETA})
    assert (our_drafts(target, tmp_path, tokens, anchors) == theirs).float().mean().item() < same - 0.1


def test_llama_cpp_drafts_our_tokens_from_a_reduced_vocabulary(target, tmp_path):
    save_variant("dflash", tmp_path, target, VOCABULARY, BLOCK_SIZE, drafted=torch.arange(3, VOCABULARY, 7))
    tokens, anchors, theirs = decode(target, export_drafter(tmp_path, target, tmp_path / "d.gguf", "gguf").path)
    assert (our_drafts(target, tmp_path, tokens, anchors) == theirs).float().mean().item() > 0.93


@pytest.mark.parametrize(("arch", "keys"), [*((arch, {}) for arch in ARCHS), ("dspark", {"sample_from_anchor": False})])
def test_a_trained_variant_takes_as_many_rounds_as_with_us(target, tmp_path, arch, keys):
    prompt = Tokenizer.from_file(str(target / "tokenizer.json")).encode(PROMPT).ids
    (tmp_path / "prompt.jsonl").write_text(json.dumps({"input_ids": prompt}) + "\n")
    save_variant(arch, tmp_path / "start", target, VOCABULARY, **keys)
    flags = {"max_new_tokens": 60, "device": "cpu", "cache_dir": tmp_path}
    schedule = {"steps": 40, "lr": 5e-3, "loss": "ce", "batch_tokens": 96, "anchors": 60, "held_out": 0}
    run = blockdraft.train(
        target, tmp_path / "run", init=str(tmp_path / "start"), data=tmp_path / "prompt.jsonl", **flags | schedule
    )
    ours = blockdraft.generate(target, prompt, drafter=run["drafter"], **flags).round_lengths

    exported = export_drafter(run["drafter"], target, tmp_path / "d.gguf", "gguf")
    log = log_of_decoding(target, exported.path, exported.launch["llama.cpp"].split()[-4:], 60)
    theirs = [int(accepted) + 1 for accepted in re.findall(r"accepted (\d+)/", log)]
    print(ours, theirs)
    assert len(ours) < 30
    assert abs(len(theirs) - len(ours)) <= 2  # it starts to draft one token earlier


@pytest.mark.parametrize(
    ("arch", "drafted"), [*((arch, None) for arch in ("dflash", *ARCHS)), ("dspark", torch.arange(3, VOCABULARY, 7))]
)
def test_our_gguf_is_that_of_llama_cpps_converter(target, tmp_path, arch, drafted):
    if arch == "dflash":
        save_zlab_drafter(tmp_path / "source", vocab_size=VOCABULARY)
    else:
        save_variant(arch, tmp_path / "source", target, VOCABULARY, drafted=drafted)
    exported = export_drafter(tmp_path / "source", target, tmp_path / "hf").path
    theirs = gguf.GGUFReader(convert(exported, tmp_path / "t.gguf", "--outtype", "bf16", "--target-model-dir", target))
    ours = gguf.GGUFReader(export_drafter(exported, target, tmp_path / "o.gguf", "gguf").path)

    def contents(file):
        wanted = ("dflash.", "tokenizer.ggml.mask_token_id", "tokenizer.ggml.tokens", "tokenizer.ggml.merges")
        keys = {name: field.contents() for name, field in file.fields.items() if name.startswith(wanted)}
        return keys | {tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in file.tensors}

    assert contents(ours) == contents(theirs)


def test_a_gguf_made_without_the_tokenizer_drafts_the_same(target, tmp_path):
    save_zlab_drafter(tmp_path / "drafter", vocab_size=VOCABULARY)
    shutil.copytree(target, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*", "*.gguf"))
    with_it, without = (
        decode(target, export_drafter(tmp_path / "drafter", folder, tmp_path / f"{folder.name}.gguf", "gguf").path)[2]
        for folder in (target, tmp_path / "bare")
    )
    assert with_it.numel() > 0
    assert torch.equal(with_it, without)
