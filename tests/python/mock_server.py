"""A server on loopback that answers in the form of vLLM, SGLang or llama.cpp, and fails on request."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# What SGLang's SamplingParams takes. It raises on any other key.
SGLANG_SAMPLING = {
    *("max_new_tokens", "stop_token_ids", "temperature", "top_p", "top_k", "min_p", "sampling_seed"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
}


class MockServer(ThreadingHTTPServer):
    """`write(prompt)` gives a whole reply. `fault(prompt)` may give a status and a body to send in its place."""

    request_queue_size = 128

    def __init__(self, kind, write, decode, model="tiny"):
        super().__init__(("127.0.0.1", 0), Handler)
        self.kind, self.write, self.decode, self.model = kind, write, decode, model
        self.fault = lambda prompt: None
        self.sample = lambda prompt, seed: self.write(prompt)
        self.api_key, self.context, self.requests = None, 4096, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients that time out or are killed break their connections."""

    def models(self):
        context = {} if self.kind == "llamacpp" else {"max_model_len": self.context}
        return {"object": "list", "data": [{"id": self.model, "object": "model", "owned_by": self.kind, **context}]}

    def get(self, path):
        return (200, self.models()) if path == "/v1/models" else (404, {})

    def complete(self, path, body):
        if path != {"sglang": "/generate", "llamacpp": "/completion"}.get(self.kind, "/v1/completions"):
            return 404, {"detail": "Not Found"}
        prompt, sampling = body.get("prompt") or body["input_ids"], body.get("sampling_params", body)
        limit = sampling.get("max_tokens") or sampling.get("max_new_tokens") or sampling["n_predict"]
        self.requests.append((prompt, sampling))
        if fault := self.fault(prompt):
            return fault
        if len(prompt) + limit >= self.context:
            return 400, {"error": {"message": "This model's maximum context length is exceeded", "code": 400}}
        whole = self.sample(prompt, sampling.get("seed"))
        tokens, cut = whole[:limit], len(whole) > limit
        text = self.decode(tokens)
        if self.kind == "sglang":
            if set(sampling) - SGLANG_SAMPLING or sampling["top_k"] == 0:
                return 400, {"error": {"message": "invalid sampling_params"}}
            reason = {"type": "length", "length": limit} if cut else {"type": "stop", "matched": tokens[-1]}
            details = {"finish_reason": reason, "prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
            return 200, {"text": text, "output_ids": tokens, "meta_info": details}
        if self.kind == "llamacpp":
            tokens = tokens if body.get("return_tokens") else []
            return 200, {"content": text, "tokens": tokens, "stop": True, "stop_type": "limit" if cut else "eos"}
        choice = {"index": 0, "text": text, "finish_reason": "length" if cut else "stop", "stop_reason": None}
        if self.kind == "vllm":
            wanted = body.get("return_token_ids")
            choice |= {"token_ids": tokens if wanted else None, "prompt_token_ids": prompt if wanted else None}
        return 200, {"object": "text_completion", "model": body["model"], "choices": [choice]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(lambda: self.server.get(self.path))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer(lambda: self.server.complete(self.path, body))

    def answer(self, handle):
        is_allowed = not self.server.api_key or self.headers["Authorization"] == f"Bearer {self.server.api_key}"
        status, body = handle() if is_allowed else (401, {"error": f"Unauthorized: {self.headers['Authorization']}"})
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
