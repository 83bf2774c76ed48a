"""What one feature server is asked, and the faults of its answers."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from blockdraft.data.writing.connection import Connection, Failure
from blockdraft.data.writing.dialects import Request, Vllm
from blockdraft.data.writing.state_files import StateFile
from blockdraft.errors import UserError
from blockdraft.settings import ServerSettings

PROBED_TOKENS = 8
_RELAUNCH = "Launch it with the line that `blockdraft plan` prints."

T = TypeVar("T")


class States(NamedTuple):
    """The engine's ServerClient::Answer."""

    url: str
    file: str
    likeliest: list[int]
    logprobs: list[float]


def _likeliest(answer: Any) -> tuple[list[int], list[float]]:
    ranked = sorted(answer["choices"][0]["logprobs"]["top_logprobs"][0].items(), key=lambda item: -item[1])
    tokens = [int(name.removeprefix("token_id:")) for name, _ in ranked[:PROBED_TOKENS]]
    if len(tokens) < PROBED_TOKENS or not all(0 <= token < 2**31 for token in tokens):
        raise ValueError(tokens)
    return tokens, [float(logprob) for _, logprob in ranked[:PROBED_TOKENS]]


class FeatureServer:
    """Its methods raise Failure where another server might succeed, and UserError otherwise."""

    def __init__(self, url: str, settings: ServerSettings) -> None:
        self._connection, self._settings = Connection(url, settings), settings
        self.url = self._connection.url
        self.context = 2**31  # the most tokens of a prompt and its reply
        self._model = ""
        self._files: dict[str, StateFile] = {}  # that are still to be deleted

    async def connect(self) -> None:
        models = await self._connection.models("--feature-server")
        self._model = self._settings.server_model or next(iter(models), "")
        if self._model not in models:
            listed = self._connection.redacted(", ".join(models)) or "none"
            raise UserError(f"{self.url} does not serve the model of --server-model. It lists: {listed}.")
        if isinstance(context := models[self._model].get("max_model_len"), int):
            self.context = context

    async def close(self) -> None:
        await self._connection.aclose()
        for name in list(self._files):
            self.delete(name)

    async def states(self, row: list[int], *, is_probe: bool) -> States:
        body = {"model": self._model, "prompt": row, "max_tokens": 1, "temperature": 0.0}
        if is_probe:
            body |= {"logprobs": PROBED_TOKENS, "return_tokens_as_token_ids": True}
        for _ in range(self._settings.server_retries + 1):
            file, (likeliest, logprobs) = await self._ask(body, _likeliest if is_probe else lambda _: ([], []))
            if file.path.exists():
                return States(self.url, str(file.path), likeliest, logprobs)
            self.delete(str(file.path))  # vLLM only logs a write that fails
        raise Failure(f"its file of hidden states is missing, so {file.path.parent} may be full. Its log says why")

    async def reply(self, request: Request) -> tuple[list[int], bool]:
        """Its tokens, and whether it is cut off. Only the request's stop tokens end it, and not the model's own."""
        # The prompt with its reply is sent again for its states, with room for one more token.
        limit = max(1, min(request.max_tokens, self.context - len(request.prompt) - 1))
        body = Vllm.body(request._replace(model=self._model, max_tokens=limit)) | {"ignore_eos": True}
        file, completion = await self._ask(body, Vllm.completion)
        self.delete(str(file.path))
        if completion.tokens is None:
            raise UserError(f"{self.url} returns no token ids. Use a newer vLLM.")
        return completion.tokens, not completion.ended

    def delete(self, name: str) -> None:
        try:
            if file := self._files.pop(name, None):
                file.delete()
        except OSError as error:
            raise UserError(f"Cannot delete a file of {self.url}: {error}. Run both as the same user.") from None

    async def _ask(self, body: dict[str, Any], parse: Callable[[Any], T]) -> tuple[StateFile, T]:
        """Returns once the server is done with the file."""

        def read(answer: Any) -> tuple[StateFile | None, T]:
            if file := StateFile.named_in(answer):
                self._files[str(file.path)] = file
            return file, parse(answer)

        try:
            file, parsed = await self._connection.ask(Vllm.path, body, read)
        except Failure as failure:
            if failure.is_final:
                raise UserError(f"{self.url} refuses a row of {len(body['prompt']):,} tokens: {failure}") from None
            raise
        if not file:
            raise UserError(f"{self.url} names no file of hidden states in its answers. {_RELAUNCH}")
        try:
            await file.wait(self._settings.server_timeout)
        except TimeoutError:
            raise Failure(f"{file.lock} is still locked after --server-timeout") from None
        except OSError as error:
            raise UserError(
                f"Cannot open the lock of a file of {self.url}: {error}. This machine must see its shared_storage_path "
                "under the same name, and use_synchronization_lock must stay on."
            ) from None
        return file, parsed
