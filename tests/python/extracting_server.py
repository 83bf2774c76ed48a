"""A transformers model behind the protocol of vLLM's `extract_hidden_states` with its ExampleHiddenStatesConnector.

As there: the layer ids are sorted, id i is the input of layer i, every request gets a file for its prompt, the lock is
taken before the answer and the file is written after it, and a write that fails only releases the lock.
"""

import fcntl
import json
import shlex
import threading
import time
import uuid

import torch
from mock_server import MockServer
from safetensors.torch import save_file

_FORWARD = threading.Lock()  # servers may share a model, and so its hooks


def launched_ids(line):
    words = shlex.split(line)
    speculation = json.loads(words[words.index("--speculative-config") + 1])
    return speculation["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"]


class ExtractingServer(MockServer):
    """`spoil(tensors)` may change a file's tensors, or return False for a write that fails."""

    daemon_threads = False  # so that closing waits for them: one that is still in torch at exit aborts Python

    def __init__(self, model, layer_ids, storage, name="tiny"):
        super().__init__("vllm", None, None, name)
        self.network, self.layer_ids, self.storage = model, sorted(set(layer_ids)), storage
        self.spoil = lambda tensors: None
        self.rename = str  # the file, as the answer names it
        self.most_files = 0  # at once, when a row was asked for
        storage.mkdir(exist_ok=True)

    @torch.no_grad()
    def forward(self, row):
        decoder, inputs = self.network.get_decoder(), []
        with _FORWARD:
            hooks = [
                module.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0]))
                for module in (*decoder.layers, decoder.norm)
            ]
            logits = self.network(torch.tensor([row]), use_cache=False, logits_to_keep=1).logits[0, -1]
            for hook in hooks:
                hook.remove()
        return torch.stack([inputs[index] for index in self.layer_ids], 1), logits.float()

    def complete(self, path, body):
        prompt = body["prompt"]
        self.requests.append((prompt, body))
        if fault := self.fault(prompt):
            return fault
        if len(prompt) + body["max_tokens"] > self.context:
            return 400, {"error": {"message": "This model's maximum context length is exceeded", "code": 400}}
        states, logits = self.forward(prompt)
        choice = {"index": 0, "text": "", **self.continuation(body, logits)}
        if count := body.get("logprobs"):
            top = logits.log_softmax(0).topk(count)
            assert body["return_tokens_as_token_ids"]
            names = [f"token_id:{token}" for token in top.indices.tolist()]
            choice["logprobs"] = {"top_logprobs": [dict(zip(names, top.values.tolist(), strict=True))]}
        file = self.begin_file({"token_ids": torch.tensor(prompt), "hidden_states": states})
        if "logprobs" not in body:
            self.most_files = max(self.most_files, len(list(self.storage.glob("*.lock"))))
        return 200, {"choices": [choice], "kv_transfer_params": {"hidden_states_path": self.rename(file)}}

    def continuation(self, body, logits):
        stops = {*body.get("stop_token_ids", ()), None if body.get("ignore_eos") else self.network.config.eos_token_id}
        generator, tokens = torch.Generator().manual_seed(body.get("seed", 0)), []
        while True:
            if heat := body["temperature"]:
                tokens.append(int(torch.multinomial((logits / heat).softmax(0), 1, generator=generator)))
            else:
                tokens.append(int(logits.argmax()))
            if tokens[-1] in stops or len(tokens) == body["max_tokens"]:
                reason = "stop" if tokens[-1] in stops else "length"
                return {"finish_reason": reason, "token_ids": tokens if body.get("return_token_ids") else None}
            logits = self.forward(body["prompt"] + tokens)[1]

    def begin_file(self, tensors):
        file = self.storage / f"cmpl-{uuid.uuid4().hex}-0.safetensors"
        lock = file.with_name(f"{file.name}.lock").open("w")
        fcntl.flock(lock, fcntl.LOCK_EX)

        def write():
            with lock:
                time.sleep(0.005)  # so that a client that ignores the lock finds no file
                if self.spoil(tensors) is not False:
                    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)

        threading.Thread(target=write).start()
        return file
