"""Finds the request and the replies in a record of a server's log: OpenAI's three text APIs, and Anthropic's."""

import re
from collections import OrderedDict
from typing import Any, NamedTuple

from blockdraft.data.layouts.streams import MATCHED_STOP, is_stream, joined_stream
from blockdraft.data.layouts.values import Fields, first, lower_keys, names_of, objects, structure_or_text
from blockdraft.data.rows import BadRecord, is_message

REQUEST_COLUMNS = ("request", "request_body", "body", "params", "input", "inputs")
RESPONSE_COLUMNS = ("response", "response_body", "result", "output", "outputs", "chunks", "response_chunks")
# Where a request has its chat or its prompt.
PROMPT_KEYS = ("messages", "input", "prompt")
REMEMBERED_RESPONSES = 4096

_PARAMETERS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "stream", "tool_choice")
_STATUS_KEYS = ("status_code", "statuscode", "status", "http_status")
_FAILURE = re.compile(r"[45]\d\d\b")  # a number, or as text in CSV
# How the text of a response begins, also where Python printed it as bytes.
_RESPONSE_TEXT = re.compile(
    r"""\s*(b['"])?(data: ?)?\[?\s*\{.{0,300}?("choices":\s*\[\s*\{\s*"(index|message|delta|finish_reason)"|"""
    r""""object":\s*"(chat\.completion|text_completion|response")|"type":\s*"message",\s*"role":\s*"assistant")""",
    re.DOTALL,
)
# The reasons for the end of a reply that is not the model's own.
_CUT_OFF = ("length", "content_filter", "abort", "error", "model_length")
_CUT_OFF_BY_ANTHROPIC = ("max_tokens", "stop_sequence", "refusal", "model_context_window_exceeded")


class Choice(NamedTuple):
    """One reply: the messages or items of a turn, or the text that completes a raw prompt."""

    reply: list[Any] | str
    cut_off: bool


def _opened(value: Any) -> Fields:
    """A log may keep a message's body as JSON text, as a stream, or beside its headers."""
    value = structure_or_text(value)
    value = joined_stream(value) or value
    if not isinstance(value, dict):
        return {}
    fields = lower_keys(value)
    return fields | _opened(first(fields, "body", "chunks"))


def as_request(value: Any) -> Fields | None:
    request = _opened(value)
    return request if first(request, *PROMPT_KEYS) is not None else None


def request_in(fields: Fields) -> Fields | None:
    """One that has a column of its own."""
    # A prompt in `input` may well be JSON text.
    columns = (name for name in REQUEST_COLUMNS if name != "input" or isinstance(fields.get(name), dict))
    return next(filter(None, (as_request(fields.get(name)) for name in columns)), None)


def is_request(fields: Fields) -> bool:
    """Whether the record is itself one. A data set of prompts may name a model and its parameters too."""
    if response_in(fields):
        return True
    has_parameters = "model" in fields and any(fields.get(name) is not None for name in _PARAMETERS)
    return has_parameters and isinstance(first(fields, "messages", "input"), list) and not _is_answered(fields)


def _is_answered(fields: Fields) -> bool:
    """A data set may keep the parameters of a request beside its finished chats."""
    last = first(fields, "messages", "input")[-1]
    return isinstance(last, dict) and last.get("role") == "assistant"


def as_response(value: Any) -> Fields | None:
    response = _opened(value)
    if response.get("type") == "succeeded":  # Anthropic's batches
        response = _opened(response.get("message"))
    choices = response.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict):
        return response if choices[0].keys() & {"message", "delta", "finish_reason"} or "object" in response else None
    return response if response.get("object") == "response" or "stop_reason" in response else None


def response_in(fields: Fields) -> Fields | None:
    candidates = [*(fields.get(name) for name in RESPONSE_COLUMNS), {"choices": fields.get("choices")}]
    return next(filter(None, map(as_response, candidates)), None)


def only_response_in(fields: Fields) -> Fields | None:
    """For a request whose reply is in none of the usual columns."""
    found = list(filter(None, map(as_response, fields.values())))
    return found[0] if len(found) == 1 else None


def has_failed(fields: Fields) -> bool:
    for each in (fields, *(_opened(fields.get(name)) for name in RESPONSE_COLUMNS)):
        if each.get("error") or any(_FAILURE.match(str(each.get(name))) for name in _STATUS_KEYS):
            return True
        if each.get("object") == "error":  # vLLM and SGLang
            return True
        if each.get("type") in ("errored", "canceled", "expired") or each.get("status") in ("failed", "cancelled"):
            return True
    return False


def refuse_unread_response(reply: Any) -> None:
    """For a reply in which no response was found, and which would otherwise be trained as the model's words."""
    if is_stream(reply):
        raise BadRecord("its response is a stream that is damaged, of an unknown API, or of several responses")
    if isinstance(reply, str) and _RESPONSE_TEXT.match(reply):
        raise BadRecord("its response is not valid JSON; the log may have cut it short")
    if isinstance(reply, dict) and not is_message(reply) and not reply.keys() & {"text", "content", "value", "parts"}:
        raise BadRecord(
            f"its response is of an unknown API, with only {names_of(reply)}; "
            "give the path to its reply, as in --reply-column response.message"
        )


def choices_of(response: Fields) -> list[Choice]:
    if "choices" in response:
        return [_choice(each) for each in objects(response["choices"], "`choices`")]
    if "output" in response:
        return [Choice(objects(response["output"], "`output`"), response.get("status") == "incomplete")]
    reply = {"role": "assistant", "content": response.get("content")}
    return [Choice([reply], response.get("stop_reason") in _CUT_OFF_BY_ANTHROPIC)]


def _choice(choice: Fields) -> Choice:
    cut_off = choice.get("finish_reason") in _CUT_OFF or any(isinstance(choice.get(key), str) for key in MATCHED_STOP)
    if isinstance(message := choice.get("message"), dict):
        return Choice([{"role": "assistant"} | message], cut_off)
    if isinstance(choice.get("text"), str):
        return Choice(choice["text"], cut_off)
    if "delta" in choice:
        raise BadRecord("its response is one chunk of a stream; log all the chunks of a reply in one record")
    raise BadRecord("a choice of its response has no `message` or `text`")


class StoredResponses:
    """A request to the Responses API may leave its earlier turns on the server, and name only their response."""

    def __init__(self) -> None:
        self._items: OrderedDict[str, list[Any]] = OrderedDict()

    def whole_input(self, request: Fields, response: Fields | None) -> list[Any]:
        given = request["input"]
        items = given if isinstance(given, list) else [{"role": "user", "content": given}]
        if request.get("conversation"):
            raise BadRecord("its earlier turns are in a `conversation` on the server, and not in the log")
        if previous := request.get("previous_response_id"):
            if str(previous) not in self._items:
                raise BadRecord("its `previous_response_id` names none of the responses shortly before it in the log")
            items = self._items[str(previous)] + items
        if response and response.get("id") and isinstance(response.get("output"), list):
            self._items[str(response["id"])] = items + response["output"]
            if len(self._items) > REMEMBERED_RESPONSES:
                self._items.popitem(last=False)
        return items
