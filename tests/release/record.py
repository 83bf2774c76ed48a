"""Records what a release offers and stores, in recorded/NAME. The tests hold every later version to all such folders.

    pip install --no-deps --target SITE CHECKOUT_OF_THE_RELEASE
    PYTHONPATH=SITE python tests/release/record.py NAME

Each command is stored beside its result, so editing this script changes nothing for earlier releases. Add the release's
new commands and names below, and write a user of its public C++ headers in programs/NAME. Never edit a recorded folder.
"""

import contextlib
import importlib
import json
import os
import pkgutil
import random
import resource
import shlex
import shutil
import signal
import string
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import blockdraft
import release_probes as probes
import torch
from release_probes import run_command
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

VARIANTS = ("dflash", "dflash2", "dspark")
LAYOUTS = ("hf", "speculators")
PROMPT = "qzf"

# The names in each package's __all__ are added to these.
PUBLIC_NAMES = (
    "blockdraft.evaluate",
    "blockdraft.generate",
    "blockdraft.plan",
    "blockdraft.train",
    "blockdraft.cli.build_app",
    "blockdraft.cli.main",
    "blockdraft.data.settings.DataSettings",
    "blockdraft.data.settings.ReplySettings",
    "blockdraft.data.settings.SamplingSettings",
    "blockdraft.data.settings.TemplateSettings",
    "blockdraft.decoding.Generation",
    "blockdraft.decoding.evaluate",
    "blockdraft.decoding.generate",
    "blockdraft.errors.UserError",
    "blockdraft.export.stored.Settings",
    "blockdraft.hub.model_folder",
    "blockdraft.settings.Compute",
    "blockdraft.tracing.trace",
)

# Some keys, such as those under "kernels", depend on these settings, so none is left to a default.
METHOD = "--loss ce --weighting dpace --optimizer adamw --device cpu --precision fp32"
SMALL_RUN = f"--target target --data rows --layers 1 --block-size 4 --batch-tokens 128 --held-out 0.2 {METHOD}"
WITH_DRAFTER = "--target target --drafter drafters/dflash-hf"

# Each command whose JSON is recorded, with the files that it writes.
OUTPUTS = {
    f"train {SMALL_RUN} --arch dflash --steps 2 --out new --kernels twins --deterministic": [
        "new/metrics.jsonl",
        "new/summary.json",
        "new/config.yaml",
        "new/drafter/config.json",
    ],
    f"train {SMALL_RUN} --arch dflash2 --steps 2 --out new --kernels auto": ["new/drafter/config.json"],
    f"train {SMALL_RUN} --arch dspark --steps 2 --out new --kernels portable": ["new/drafter/config.json"],
    f"plan {SMALL_RUN} --arch dflash --kernels twins --no-deterministic": [],
    "plan --target target --data rows --arch dflash --precision bf16 --kernels auto --gpus 2xH200": [],
    "prepare --target target --data chats.jsonl --out new": [],
    "regenerate --target target --data chats.jsonl --out new --device cpu": [],
    f"eval {WITH_DRAFTER} --data chats.jsonl --max-rows 4 --tree-budget 7 --speed --speed-prompts 1 --device cpu": [],
    f"generate {WITH_DRAFTER} --prompt {PROMPT} --kernels twins --device cpu": [],
    f"trace {WITH_DRAFTER} --tokens 1,2,3,4,5,6 --anchors 1 --gradients --out new --device cpu": [],
    f"check {WITH_DRAFTER}": [],
    "export drafters/dflash-hf --target target --out new": ["new/config.json"],
    "export drafters/dflash-hf --target target --out new --format speculators": ["new/config.json"],
    "report run": [],
    "bench qwen3-0.6b --no-target --steps 1 --device cpu --precision fp32 --kernels twins --set arch=dflash "
    "--set optimizer=adamw --set layers=1 --set mlp_width=8 --set batch_tokens=8 --set block_size=2": [],
}


def write_json(path: str, value: Any) -> None:
    Path(path).write_text(json.dumps(value, indent=1) + "\n")


def write_chats(count: int) -> list[list[dict[str, str]]]:
    """The user says three letters, and the assistant recites the alphabet from the last one on."""
    draw = random.Random(0)
    prompts = ["".join(draw.sample(string.ascii_lowercase[:20], 3)) for _ in range(count)]
    replies = [string.ascii_lowercase[ord(prompt[-1]) - ord("a") :] for prompt in prompts]
    chats = [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return chats


def write_target(chats: list[list[dict[str, str]]]) -> None:
    """A Llama that has learnt the chats, so its replies end and rounding is unlikely to change a token."""
    letters = Tokenizer(models.BPE({letter: index for index, letter in enumerate(string.ascii_lowercase)}, []))
    letters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>")
    tokenizer.add_tokens(["<user>", "<assistant>"], special_tokens=True)
    tokenizer.chat_template = (
        "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    tokenizer.save_pretrained("target")

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    tokens = {"vocab_size": 32, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=5, **sizes, **tokens))
    rows = [torch.tensor(tokenizer.apply_chat_template(chat, return_dict=False)) for chat in chats]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(400):
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.to(torch.bfloat16).save_pretrained("target")


def record_rows() -> dict[str, Any]:
    command = "prepare --target target --data chats.jsonl --out rows"
    run_command(command)
    return {"command": command}


def record_journal() -> dict[str, Any]:
    """A limit on the size of files stops `regenerate` in the middle of a line, as a full disk would."""
    command = "regenerate --target target --data chats.jsonl --device cpu --out replies"
    run_command(command)
    Path("replies").rename("finished-replies")
    limit = Path("finished-replies/replies.journal").stat().st_size // 2
    subprocess.run(
        [sys.executable, "-B", "-m", "blockdraft", *shlex.split(command)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
    )
    assert Path("replies/replies.journal").stat().st_size == limit
    return {"command": command}


def record_run() -> dict[str, Any]:
    """A run that leaves all that it can to the defaults: once to its end, and once stopped by Ctrl-C."""
    command = "train --target target --data rows --out run --device cpu --batch-tokens 64"
    steps = run_command(command)["steps"]
    metrics = {key: probes.step_metrics("run", key) for key in ("loss", "learning_rate")}
    Path("run/drafter").rename("finished-drafter")
    shutil.rmtree("run")

    def interrupt(line: dict[str, Any]) -> None:
        if line["step"] == steps // 2 and "loss" in line:
            signal.raise_signal(signal.SIGINT)

    with contextlib.suppress(KeyboardInterrupt):
        blockdraft.train("target", "run", data="rows", device="cpu", batch_tokens=64, on_metrics=interrupt)
    summary = probes.read("run/summary.json")
    assert not summary["finished"]
    for earlier in sorted(Path("run/checkpoints").iterdir())[:-1]:
        shutil.rmtree(earlier)
    Path("run/report.html").unlink()
    return {"command": command, "stopped_after": summary["steps"], "metrics": metrics}


def record_drafters() -> dict[str, Any]:
    """Each variant in each layout, with its logits and the rounds in which it decodes one prompt."""
    tokens = ",".join(map(str, probes.read_rows("rows")[0]["input_ids"][:12]))
    results, logits = {}, {}
    for variant in VARIANTS:
        run_command(f"train {SMALL_RUN} --arch {variant} --steps 60 --lr 0.01 --out new")
        for layout in LAYOUTS:
            name = f"{variant}-{layout}"
            run_command(f"export new/drafter --target target --format {layout} --out drafters/{name}")
            common = f"--target target --drafter drafters/{name} --device cpu"
            trace = f"trace {common} --tokens {tokens} --anchors 3,7 --out trace.safetensors"
            run_command(trace)
            logits[name] = load_file("trace.safetensors")["draft_logits"].clone()
            decodings = [f"generate {common} --prompt {PROMPT} --tree-budget {budget}" for budget in (0, 7)]
            evaluation = f"eval {common} --data chats.jsonl --tree-budget 7"
            results[name] = {
                "trace": trace,
                "commands": {line: pick(run_command(line), "text", "round_lengths") for line in decodings}
                | {evaluation: pick(run_command(evaluation), "tokens", "rounds")},
            }
        shutil.rmtree("new")
    Path("trace.safetensors").unlink()
    save_file(logits, "draft-logits.safetensors")
    return results


def pick(result: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: result[key] for key in keys}


def record_outputs() -> dict[str, Any]:
    outputs = {}
    for command, files in OUTPUTS.items():
        with tempfile.TemporaryDirectory() as copy, contextlib.chdir(shutil.copytree(".", copy, dirs_exist_ok=True)):
            described = probes.describe_output(command, files)
        outputs[command] = {source: without_bare_paths(entries) for source, entries in described.items()}
    return outputs


def without_bare_paths(entries: set[str]) -> list[str]:
    """A path needs no entry of its own if another entry gives its type."""
    return sorted(entries - {entry.partition(": ")[0] for entry in entries if ": " in entry})


def record_python_api() -> dict[str, Any]:
    names = list(PUBLIC_NAMES)
    for package in pkgutil.iter_modules(blockdraft.__path__, "blockdraft."):
        if package.ispkg:
            exported = getattr(importlib.import_module(package.name), "__all__", [])
            names += [f"{package.name}.{name}" for name in exported]
    return {name: probes.describe_object(name) for name in sorted(names)}


def remove_own_path(folder: Path) -> None:
    """Model cards and the speculators layout name a local target by its absolute path."""
    for file in filter(Path.is_file, folder.rglob("*")):
        if file.suffix in (".md", ".json", ".yaml"):
            file.write_text(file.read_text().replace(f"{folder}/", ""))
        for path in (folder.parent, sys.prefix, Path(blockdraft.__file__).parent):
            assert os.fsencode(f"{path}/") not in file.read_bytes(), f"{file} holds the path {path}"


def main(name: str) -> None:
    destination = probes.RECORDED.resolve() / name
    if destination.exists():
        sys.exit(f"{destination} is recorded already.")
    os.environ["XDG_CACHE_HOME"] = "cache"  # relative, because runs store it
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_target(write_chats(24))
        write_json("rows.json", record_rows())
        write_json("replies.json", record_journal())
        write_json("training.json", record_run())
        write_json("drafters.json", record_drafters())
        write_json("outputs.json", record_outputs())
        write_json("flags.json", probes.describe_flags())
        write_json("python-api.json", record_python_api())
        shutil.rmtree("cache", ignore_errors=True)
        remove_own_path(Path.cwd())
        shutil.copytree(".", destination)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
