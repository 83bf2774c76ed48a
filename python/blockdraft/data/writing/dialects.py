"""How each server takes a prompt of token ids and returns the ids of its reply.

Every sampling setting is sent, because servers fill the missing ones from the model's own generation config.
"""

from typing import Any, NamedTuple

from blockdraft.settings import ServerSettings


class Request(NamedTuple):
    model: str
    prompt: list[int]
    max_tokens: int
    stop_tokens: list[int]
    seed: int
    settings: ServerSettings

    def sampling(self, *, no_top_k: int) -> dict[str, Any]:
        return {
            "temperature": self.settings.temperature,
            "top_k": self.settings.top_k or no_top_k,
            "top_p": self.settings.top_p,
            **dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty"), 0.0),
        }


class Completion(NamedTuple):
    tokens: list[int] | None
    text: str
    ended: bool  # by itself, and not at a limit


def _completion(tokens: Any, text: Any, reason: Any, *, ended: str, cut_off: str) -> Completion:
    """Raises ValueError for anything else, such as a request that the server aborted."""
    has_ids = isinstance(tokens, list) and set(map(type, tokens)) == {int}
    if reason not in (ended, cut_off) or not (has_ids or (tokens is None and isinstance(text, str) and text)):
        raise ValueError(reason)
    return Completion(tokens, str(text or ""), reason == ended)


class Vllm:
    path = "/v1/completions"

    @staticmethod
    def body(request: Request) -> dict[str, Any]:
        return request.sampling(no_top_k=-1) | {
            "model": request.model,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "stop_token_ids": request.stop_tokens,
            "repetition_penalty": 1.0,
            "seed": request.seed,
            "return_token_ids": True,
        }

    @staticmethod
    def completion(body: Any) -> Completion:
        choice = body["choices"][0]
        return _completion(
            choice.get("token_ids"), choice.get("text"), choice["finish_reason"], ended="stop", cut_off="length"
        )


class Sglang:
    path = "/generate"

    @staticmethod
    def body(request: Request) -> dict[str, Any]:
        sampling = request.sampling(no_top_k=-1) | {
            "max_new_tokens": request.max_tokens,
            "stop_token_ids": request.stop_tokens,
            "repetition_penalty": 1.0,
            "sampling_seed": request.seed,
        }
        return {"input_ids": request.prompt, "sampling_params": sampling}

    @staticmethod
    def completion(body: Any) -> Completion:
        tokens, details = body.get("output_ids"), body["meta_info"]
        # Counted from the end, so that no token of the prompt can pass for one of the reply.
        tokens = tokens and tokens[-details["completion_tokens"] :]
        return _completion(tokens, body.get("text"), details["finish_reason"]["type"], ended="stop", cut_off="length")


class LlamaCpp:
    path = "/completion"

    @staticmethod
    def body(request: Request) -> dict[str, Any]:
        return request.sampling(no_top_k=0) | {
            "model": request.model,
            "prompt": request.prompt,
            "n_predict": request.max_tokens,
            "samplers": ["temperature", "top_k", "top_p"],
            "seed": request.seed,
            "return_tokens": True,
        }

    @staticmethod
    def completion(body: Any) -> Completion:
        return _completion(body.get("tokens"), body.get("content"), body["stop_type"], ended="eos", cut_off="limit")


# By the `owned_by` of the server's models. Any other is asked as vLLM is, whose route is OpenAI's.
DIALECTS: dict[str, type[Vllm | Sglang | LlamaCpp]] = {"vllm": Vllm, "sglang": Sglang, "llamacpp": LlamaCpp}
