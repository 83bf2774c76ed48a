"""Real vLLM and SGLang serve trained drafters as their cards say, and `eval --server` agrees with them."""

import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import blockdraft
import pytest
from blockdraft.engine import engine
from blockdraft.export import export_drafter
from blockdraft.hub import model_folder
from engine_server import running
from llama_tools import ENGINES, VOCABULARY
from overfitted import edited_copy
from tiny_models import randomise, tiny_config
from transformers import AutoConfig, AutoModelForImageTextToText
from variant_drafters import ARCHS
from zlab_drafters import save_zlab_drafter

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(engine.gpu_count() == 0, reason="needs a GPU")]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = Path(__file__).parents[2] / "examples/quickstart/held_out.jsonl"
# In bf16 an engine's reply departs from the trained one sooner or later, and the drafter knows little of the rest.
REPLIES = {"data": PROMPTS, "max_new_tokens": 48}
TRAINING = {"layers": 2, "block_size": 8, "steps": 300, "batch_tokens": 2048, "anchors": 256, "held_out": 0}
EARLY_TAPS = [1, 2]  # where neighbouring layers differ most


@dataclass(frozen=True)
class Engine:
    name: str
    program: Path  # which its installation leaves
    flags: str  # that leave room on the GPU for `eval`, and shorten the start

    def measure(self, target, drafter, out: Path, served=None, layout="hf") -> dict:
        """`served` is launched in the place of `drafter`."""
        line = export_drafter(served or drafter, target, out, layout).launch[self.name]
        with running(shlex.split(f"{line} {self.flags}"), self.program.parent) as url:
            server = blockdraft.evaluate(target, drafter, server=url, tree_budgets=[0], **REPLIES)["server"]
        print(server)
        assert server["engine"] == self.name
        return server


VLLM = Engine(
    "vLLM",
    ENGINES / "venv/bin/vllm",
    "--enforce-eager --language-model-only --max-model-len 1024 --max-num-seqs 64 --gpu-memory-utilization 0.3",
)
SGLANG = Engine("SGLang", ENGINES / "sglang/bin/sglang", "--context-length 1024 --mem-fraction-static 0.3")


@pytest.fixture(scope="module", params=[VLLM, SGLANG], ids=lambda each: each.name)
def serving(request):
    if not request.param.program.exists():
        pytest.skip(f"{request.param.name} is not installed as {request.param.program}")
    return request.param


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Trains each drafter once, on the very prompts that it is measured on, so that any misreading shows."""
    folder = tmp_path_factory.mktemp("runs")

    def train(name, target=SMOLLM2, **flags):
        return Path(blockdraft.train(target, folder / name, cache_dir=folder, **REPLIES | TRAINING | flags)["drafter"])

    return train


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A random Qwen3.5 with heads of the real sizes. vLLM loads one only with its vision tower.

    It writes only a few tokens, since among many the likeliest two would often be within bf16's rounding.
    """
    folder = tmp_path_factory.mktemp("hybrid")
    heads = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4}
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
    text = tiny_config(
        "qwen3_5",
        vocab_size=VOCABULARY,
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=8,
        rope_parameters=rope | {"mrope_interleaved": True},
        **heads,
    )
    vision = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 512}
    config = AutoConfig.for_model("qwen3_5", text_config=text.to_dict(), vision_config=vision)
    model = randomise(AutoModelForImageTextToText.from_config(config)).bfloat16()
    model.lm_head.weight.data[:1000] = model.lm_head.weight.data[1008:] = 0
    model.save_pretrained(folder)
    for file in model_folder(SMOLLM2, weights=False).glob("tokenizer*.json"):
        shutil.copy(file, folder)
    return folder


def assert_agrees(server: dict) -> None:
    assert server["acceptance_length"] > 1.5
    assert abs(server["gap"]) <= 0.03


@pytest.mark.parametrize("arch", ["dflash", *ARCHS])
def test_every_variant_agrees(serving, trained, tmp_path, arch):
    assert_agrees(serving.measure(SMOLLM2, trained(arch, arch=arch), tmp_path / "export"))


@pytest.mark.parametrize("serving", [VLLM], ids=["vLLM"], indirect=True)
def test_the_speculators_layout_agrees(serving, trained, tmp_path):
    drafter = trained("dflash", arch="dflash")
    assert_agrees(serving.measure(SMOLLM2, drafter, tmp_path / "export", layout="speculators"))


@pytest.mark.parametrize("serving", [VLLM], ids=["vLLM"], indirect=True)
def test_a_hybrid_target_agrees(serving, trained, hybrid, tmp_path):
    assert_agrees(serving.measure(hybrid, trained("hybrid", hybrid), tmp_path / "export"))


def test_causality_within_the_block_is_read_and_matters(serving, trained, tmp_path):
    """A drafter learns to ignore its other slots, unless it starts by attending evenly and with large outputs."""
    sizes = engine.target_config(model_folder(SMOLLM2, weights=False))
    nested = {"mask_token_id": VOCABULARY - 1, "target_layer_ids": EARLY_TAPS}
    shape = {"hidden_size": sizes["hidden"], "num_target_layers": sizes["layers"], "head_dim": 64}
    start = save_zlab_drafter(tmp_path / "start", vocab_size=VOCABULARY, dflash_config=nested, **shape)
    start.layers[0].self_attn.q_norm.weight.data.zero_()
    start.layers[0].self_attn.o_proj.weight.data.mul_(32)
    start.save_pretrained(tmp_path / "start")
    drafter = trained("bidirectional", init=str(tmp_path / "start"), steps=150)
    causal = edited_copy(drafter, tmp_path / "causal", is_causal=True, causal=True)
    assert abs(serving.measure(SMOLLM2, causal, tmp_path / "export")["gap"]) <= 0.03
    assert serving.measure(SMOLLM2, drafter, tmp_path / "misread", served=causal)["gap"] < -0.03


def test_taps_that_are_shifted_by_one_are_flagged(serving, trained, tmp_path):
    drafter = trained("early taps", taps=EARLY_TAPS)
    shifted = edited_copy(drafter, tmp_path / "shifted", target_layer_ids=[tap - 1 for tap in EARLY_TAPS])
    server = serving.measure(SMOLLM2, drafter, tmp_path / "export", served=shifted)
    assert not server["agrees"]
    assert "off by one" in server["causes"][0]
