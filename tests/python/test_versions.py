"""The oldest release of each engine that cards and `check` name."""

import pytest
from blockdraft.cli import build_app
from blockdraft.export import diagnose, export_drafter
from blockdraft.export.versions import Needs
from tiny_models import save_tiny_model
from typer.testing import CliRunner
from variant_drafters import save_variant
from zlab_drafters import save_zlab_drafter

FULL, SLIDING = {"layer_types": ["full_attention"] * 2}, {"layer_types": ["sliding_attention"] * 2}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    save_tiny_model("qwen3", folder)
    return folder


@pytest.mark.parametrize(
    ("arch", "keys", "layout", "vllm", "sglang"),
    [
        ("dflash", FULL | {"is_causal": False}, "hf", "0.22", "0.5.11"),
        ("dflash", FULL | {"is_causal": True}, "hf", "0.23", "0.5.17"),
        ("dflash", SLIDING | {"is_causal": True}, "hf", "0.25", "0.5.14"),
        ("dflash", SLIDING | {"is_causal": False}, "speculators", "0.26", None),
        ("dflash", {"is_causal": False}, "hf", "0.26", "0.5.18"),
        ("dspark", {}, "hf", "0.25", "0.5.16"),
        ("dspark", {}, "speculators", "0.27", "1.0.1"),
        ("dspark", {"sample_from_anchor": False}, "hf", "0.27", "0.5.19"),
        ("dflash2", {}, "hf", "0.28", "0.5.19"),
        ("dflash2", {}, "speculators", "0.29", None),
    ],
)
def test_the_card_and_check_name_the_same_release(target, tmp_path, arch, keys, layout, vllm, sglang):
    if arch == "dflash":
        save_zlab_drafter(tmp_path / "source", **keys)
    else:
        save_variant(arch, tmp_path / "source", target, **keys)
    exported = export_drafter(tmp_path / "source", target, tmp_path / "out", layout)
    oldest = diagnose(target, exported.path).oldest_releases
    expected = {"vLLM": vllm} | ({"SGLang": sglang} if sglang else {})
    assert {engine: needs.version for engine, needs in oldest.items()} == expected
    assert all(f"{engine} {version} or later" in exported.card.read_text() for engine, version in expected.items())


@pytest.mark.parametrize(("drafts", "refused"), [(8, False), (9, True)])
def test_the_card_gives_the_limits_that_an_older_vllm_needs(target, tmp_path, drafts, refused):
    """vLLM 0.26 needs (drafts - 1) x 1,024 sequences to be under 8,192 tokens, or x 256 under 2,048 on a small GPU."""
    save_zlab_drafter(tmp_path / "source", block_size=drafts + 1)
    card = export_drafter(tmp_path / "source", target, tmp_path / "out", "hf").card.read_text()
    assert (f'"num_speculative_tokens": {drafts}' in card, "--max-num-seqs 256" in card) == (True, refused)


def test_causality_that_only_is_causal_states_needs_a_later_vllm(target, tmp_path):
    save_zlab_drafter(tmp_path, is_causal=False)
    printed = CliRunner().invoke(build_app(), ["check", f"--target={target}", f"--drafter={tmp_path}"]).stdout
    assert "vLLM 0.28 or later, for is_causal" in printed


def test_versions_are_compared_by_their_numbers():
    needs = Needs("0.5.11", "DFlash")
    assert all(map(needs.rules_out, ["0.5.9", "0.5.10.post1", "0.4"]))
    assert not any(map(needs.rules_out, ["0.5.11", "0.5.11rc1", "0.10.0", "1.0", "0.1.dev7+g1a2", "dev", "b9222-1"]))
