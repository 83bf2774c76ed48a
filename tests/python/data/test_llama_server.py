"""`--server` against llama.cpp itself, which must write the tokens that transformers writes."""

import json
import shutil
import socket
import subprocess
import time

import httpx
import pytest
from blockdraft.errors import UserError
from blockdraft.hub import model_folder
from chats import message, turns_of

pytestmark = [pytest.mark.long, pytest.mark.skipif(not shutil.which("llama-server"), reason="no llama-server on PATH")]

KEY = "sk-not-a-real-key"


def write_gguf(model, folder, path):
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    added = {each["content"] for each in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in added else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def served(tmp_path):
    """SmolLM2 in transformers, and the URL of a server that runs it in fp32."""
    from transformers import AutoModelForCausalLM

    folder, path = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "model.gguf"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    write_gguf(model, folder, path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --api-key {KEY} -t 1 -np 2 -c 512 -ctk f32 -ctv f32 --no-warmup"
    with subprocess.Popen(["llama-server", "-m", path, *flags.split()]) as server:
        try:
            with httpx.Client(transport=httpx.HTTPTransport(retries=8)) as client:
                while not client.get(f"http://127.0.0.1:{port}/health").is_success:
                    time.sleep(0.5)
            yield model, f"http://127.0.0.1:{port}"
        finally:
            server.kill()
            path.unlink()


def test_llama_cpp_writes_what_transformers_writes(smollm2, served, monkeypatch, capsys):
    import torch

    model, url = served
    data = [{"turns": ["What is the capital of France?", "And of Italy?"]}, {"prompt": "Tell a long story."}]
    monkeypatch.setenv("BLOCKDRAFT_API_KEY", "wrong")
    with pytest.raises(UserError, match="refuses access"):
        smollm2.regenerate(data, "--server", url)

    monkeypatch.setenv("BLOCKDRAFT_API_KEY", KEY)
    flags = ["--server", url, "--max-new-tokens", 12]
    rows = smollm2.regenerate([*data, {"prompt": "Beyond its context. " * 200}], *flags)
    assert [row["cut_off"] for row in rows] == [False, True]
    assert "context" in smollm2.skips[0]["reason"]
    assert "same model" not in capsys.readouterr().err
    turns = list(turns_of(rows))
    assert len(turns) == 3
    assert turns[0][0] == smollm2.served([message("user", data[0]["turns"][0])])
    for prompt, reply in turns:
        whole = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
        assert prompt + reply == whole[0].tolist()

    first, second = smollm2.regenerate(data[1:] * 2, *flags, "--temperature", 1.5)
    assert first["input_ids"] != second["input_ids"]
