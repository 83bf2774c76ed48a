"""A mock server that really decodes with a drafter, and counts as vLLM 0.35, SGLang 1.0 or llama.cpp does."""

import json
from collections import Counter

import blockdraft
from mock_server import MockServer

VERSION_PATHS = {"vllm": "/version", "sglang": "/server_info", "llamacpp": "/props"}
ROOM = 32  # past a reply's end, so that its last round is a whole one


class SpeculatingServer(MockServer):
    """A reply ends at `stop`. With no drafter it does not speculate."""

    def __init__(self, kind, target, drafter, drafts, stop=None):
        self.target, self.drafter, self.drafts, self.stop = target, drafter, drafts, stop
        self.version, self.counters, self.true_rounds = "1.0.1", Counter(), []
        self.stale_reads = 0  # of /metrics after each request
        self._shown, self._stale, self._decoded = Counter(), 0, {}
        super().__init__(kind, self._write, lambda tokens: "")

    def _decode(self, prompt):
        if tuple(prompt) not in self._decoded:
            settings = {"drafter": self.drafter, "max_new_tokens": 64 + ROOM, "device": "cpu"}
            self._decoded[tuple(prompt)] = blockdraft.generate(self.target, prompt, **settings)
        return self._decoded[tuple(prompt)]

    def _write(self, prompt):
        tokens = self._decode(prompt).tokens
        return tokens[: tokens.index(self.stop) + 1] if self.stop in tokens else tokens

    def _rounds(self, prompt, length, limit):
        """The first token of each, and how many it drafted and had accepted, even past the reply's end."""
        written = 1
        for tokens in self._decode(prompt).round_lengths:
            if written >= length:
                return
            drafted = min(self.drafts, limit - written - 1) if self.kind == "llamacpp" else self.drafts
            yield written, drafted * bool(self.drafter), min(tokens - 1, drafted)
            written += tokens

    def get(self, path):
        if path == VERSION_PATHS[self.kind]:
            return 200, {"build_info" if self.kind == "llamacpp" else "version": self.version}
        if (self.kind, path) == ("vllm", "/metrics"):
            self._stale -= 1
            self._shown = self._shown if self._stale >= 0 else self.counters.copy()
            return 200, "\n".join(self._metrics()).encode()
        return super().get(path)

    def _metrics(self):
        speculative = [f"spec_decode_num_{name}" for name in ("drafts", "draft_tokens", "accepted_tokens")]
        for name in ["generation_tokens", *(speculative if self.drafter else [])]:
            yield f"# TYPE vllm:{name}_total counter"
            half = self._shown[name] // 2
            for engine, value in enumerate((half, self._shown[name] - half)):
                yield f'vllm:{name}_total{{engine="{engine}",model_name="a {{b}} 1"}} {float(value):e}'
                yield f'vllm:{name}_created{{engine="{engine}",model_name="a {{b}} 1"}} 1.79e+09'
        for engine in range(2):
            for position in range(self.drafts if self.drafter else 0):
                labels = f'engine="{engine}",position="{position}"'
                yield f"vllm:spec_decode_num_accepted_tokens_per_pos_total{{{labels}}} 0.0"

    def complete(self, path, body):
        if body.get("stream"):
            return 200, "".join(f"data: {json.dumps(event)}\n\n" for event in self._events(body)).encode()
        status, answer = super().complete(path, body)
        if status != 200:
            return status, answer
        prompt = body.get("prompt") or body["input_ids"]
        limit = body.get("max_tokens") or body.get("n_predict") or body["sampling_params"]["max_new_tokens"]
        length = len(self._write(prompt)[:limit])
        rounds = list(self._rounds(prompt, length, limit))
        drafted, accepted = (sum(each[column] for each in rounds) for column in (1, 2))
        self.true_rounds.append(len(rounds))
        self._stale = self.stale_reads
        self.counters.update(
            generation_tokens=length,
            spec_decode_num_drafts=len(rounds),
            spec_decode_num_draft_tokens=drafted,
            spec_decode_num_accepted_tokens=accepted,
        )
        if self.kind == "sglang" and drafted:
            answer["meta_info"] |= {"spec_verify_ct": len(rounds), "spec_num_proposed_drafts": drafted}
        elif self.kind == "llamacpp":
            answer["timings"] = _timings(length, drafted, accepted)
        elif self.kind == "vllm":
            answer["usage"] = {"prompt_tokens": len(prompt), "completion_tokens": length}
        return status, answer

    def _events(self, body):
        """Every fifth token ends within a character, and has no event."""
        rounds = list(self._rounds(body["prompt"], body["n_predict"], body["n_predict"]))
        for token in range(1, body["n_predict"] + 1):
            begun = [each for each in rounds if each[0] < token]
            if token % 5:
                yield {"timings": _timings(token, sum(each[1] for each in begun), sum(each[2] for each in begun))}


def _timings(tokens, drafted, accepted):
    return {"predicted_n": tokens} | ({"draft_n": drafted, "draft_n_accepted": accepted} if drafted else {})
