"""`eval --server` beside a real llama-server."""

from pathlib import Path

import blockdraft
import pytest
from blockdraft.errors import UserError
from blockdraft.export import export_drafter
from engine_server import running
from llama_tools import PROGRAMS, VOCABULARY
from overfitted import REPLY_TOKENS, edited_copy, overfit, write_prompts
from variant_drafters import ARCHS, save_variant
from zlab_drafters import save_zlab_drafter


def serving(target: Path, drafter: Path | None, gguf: Path, *options: str):
    """A server that is launched as the drafter's card says."""
    launch = export_drafter(drafter, target, gguf, "gguf").launch["llama.cpp"].split()[3:] if drafter else []
    flags = ["--offline", "-t", "1", "-np", "2", "-c", "512", "--no-warmup"]
    return running([PROGRAMS / "llama-server", "-m", target / "target.gguf", *launch, *flags, *options])


def trained(target: Path, folder: Path, arch: str = "dflash", **keys) -> tuple[Path, str]:
    if arch == "dflash":
        nested = {"mask_token_id": VOCABULARY - 1, "target_layer_ids": [0, 1]}
        save_zlab_drafter(folder / "start", vocab_size=VOCABULARY, dflash_config=nested, **keys)
    else:
        save_variant(arch, folder / "start", target, VOCABULARY)
    prompts = write_prompts(folder / "prompts.jsonl", 4)
    return Path(overfit(target, folder / "start", prompts, folder / "run", steps=40)), prompts


def measure(target: Path, drafter: Path, prompts: str, url: str) -> dict:
    flags = {"max_new_tokens": REPLY_TOKENS, "tree_budgets": [0], "device": "cpu"}
    server = blockdraft.evaluate(target, drafter, data=prompts, server=url, **flags)["server"]
    print(server)
    return server


def is_close(server: dict) -> bool:
    """Within 3%, or two rounds."""
    return abs(server["gap"]) <= max(0.03, 2 / server["rounds"])


@pytest.mark.parametrize("arch", ARCHS)
def test_a_variant_agrees(target, tmp_path, arch):
    drafter, prompts = trained(target, tmp_path, arch)
    with serving(target, drafter, tmp_path / "d.gguf") as url:
        server = measure(target, drafter, prompts, url)
    assert server["acceptance_length"] > 1.5
    assert is_close(server)


def test_dflash_agrees_at_two_block_sizes_and_not_if_it_is_misread(target, tmp_path):
    drafter, prompts = trained(target, tmp_path, is_causal=False)
    for drafts, options in ((7, []), (2, ["--spec-draft-n-max", "2"])):
        with serving(target, drafter, tmp_path / f"{drafts}.gguf", *options) as url:
            server = measure(target, drafter, prompts, url)
        assert (server["engine"], server["drafts"], server["agrees"]) == ("llama.cpp", drafts, True)
        assert is_close(server)

    for name, changes in {
        "shifted": {"target_layer_ids": [1, 2]},
        "causal": {"is_causal": True, "causal": True},
    }.items():
        misread = edited_copy(drafter, tmp_path / name, **changes)
        with serving(target, misread, tmp_path / f"{name}.gguf") as url:
            assert not measure(target, drafter, prompts, url)["agrees"]
            assert is_close(alike := measure(target, misread, prompts, url))
        assert "the weights were written with" in alike["problems"][0]

    with serving(target, None, tmp_path) as url, pytest.raises(UserError, match="reports no drafts"):
        measure(target, drafter, prompts, url)
