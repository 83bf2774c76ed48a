"""Renders chats with the target's own template. What a template can do is learnt by rendering small probes."""

import json
import re
import threading
from functools import cached_property
from typing import Any

import jinja2

from blockdraft.console import warn
from blockdraft.data.rows import BadRecord, Message
from blockdraft.errors import UserError

_QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
_ANSWER: Message = {"role": "assistant", "content": "ProbeAnswer"}
_CALL: Message = {"id": "probecall", "type": "function", "function": {"name": "ProbeTool", "arguments": {}}}

# Reasoning within the content. The opening tag is absent where the prompt supplied it, the closing one after a cut.
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)(?:</think>\s*|\Z)|(.*?)\n</think>\n\s*", re.DOTALL)
_OPEN_REASONING = re.compile(r"<think>\s*\Z")

# A base model continues the text as it stands.
_NO_TEMPLATE = "{{ bos_token or '' }}{{ messages[0].content }}"


class ChatTemplate:
    def __init__(self, tokenizer: Any, text: str | None, variables: dict[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        self._text = text or (None if tokenizer.chat_template else _NO_TEMPLATE)
        self._first_warning = threading.Lock()  # taken by one of the threads that render, and never released

    def prompt(self, history: list[Message], tools: list[Message]) -> str:
        """What a server gives the model for the reply that follows `history`."""
        return self._render([self._adapted(message) for message in history], tools, prompt=True)

    def reply(self, history: list[Message], tools: list[Message], prompt: str, message: Message) -> str:
        """The text that the model would generate after `prompt` to say `message`, through the end of its turn."""
        *history, message = (self._adapted(each) for each in (*history, message))
        whole = self._render([*history, message], tools).removesuffix(self._closing[1])
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # DeepSeek-R1's templates open the reasoning in the prompt, and never print it in a finished turn.
        if (opened := _OPEN_REASONING.search(prompt)) and whole.startswith(prompt[: opened.start()]):
            return f"{message.get('reasoning_content', '')}\n</think>\n\n{whole[opened.start() :]}"
        raise BadRecord("the chat template does not print this reply after its own prompt; use `blockdraft regenerate`")

    def said(self, prompt: str, text: str) -> Message:
        """The message that a client sends back, after the model has generated `text`."""
        return {"role": "assistant", "content": "<think>" + text if _OPEN_REASONING.search(prompt) else text}

    @property
    def end_of_turn(self) -> str:
        return self._closing[0]

    def messages_of(self, text: str) -> list[Message] | None:
        """Reads back a chat that this template rendered. Any other text gives None."""
        start = self._tokenizer.bos_token or ""
        headers = tuple(self._headers.values())
        if not headers or not any(text.lstrip().removeprefix(each).startswith(headers) for each in ("", start)):
            return None
        messages = []
        *turns, rest = text.split(self.end_of_turn)
        awaits_reply = self._probe(_QUESTION, prompt=True).rpartition(self.end_of_turn)[2].strip()
        for turn in turns if rest.strip() in ("", awaits_reply, self._closing[1].strip()) else [*turns, rest]:
            found = [(turn.find(header), role) for role, header in self._headers.items() if header in turn]
            if not found:
                raise BadRecord(
                    "its text is a rendered chat with a turn that is not the system's, user's or assistant's"
                )
            position, role = min(found)
            messages.append({"role": role, "content": turn[position + len(self._headers[role]) :]})
        if all(message["role"] != "user" for message in messages):
            raise BadRecord("it has no user message")
        return messages

    def _render(self, messages: list[Message], tools: list[Message], *, prompt: bool = False) -> str:
        if self._text is _NO_TEMPLATE and len(messages) > 1:
            raise UserError("The target has no chat template, and chats need one. Give it with --chat-template FILE.")
        try:
            options = {"chat_template": self._text, "add_generation_prompt": prompt, "tokenize": False}
            return str(self._tokenizer.apply_chat_template(messages, tools=tools or None, **self._variables | options))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja, at line {error.lineno}: {error}") from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise BadRecord(f"the chat template refuses it: {error}") from None

    def _probe(self, *messages: Message, prompt: bool = False) -> str:
        try:
            return "" if self._text is _NO_TEMPLATE else self._render(list(messages), [], prompt=prompt)
        except BadRecord:
            return ""

    def _adapted(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        message = dict(message)
        if self._knows_reasoning:
            # An explicit field, even an empty one, keeps the template from cutting an answer that quotes </think>.
            reasoning = message.get("reasoning_content", "")
            if not reasoning and (inline := _INLINE_REASONING.match(message["content"])):
                reasoning, message["content"] = inline[1] or inline[2] or "", message["content"][inline.end() :]
            message["reasoning_content"] = reasoning.strip("\n") if self._thinks else ""
        if "tool_calls" in message and not self._prints_tool_calls:
            calls = [
                json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.pop("tool_calls")
            ]
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        return message

    @cached_property
    def _closing(self) -> tuple[str, str]:
        """The token that ends the model's turn, and the text after it, which the model never generates."""
        tail = self._probe(_QUESTION, _ANSWER).partition(_ANSWER["content"])[2]
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        found = [(tail.index(token), -len(token), token) for token in added if token.strip() and token in tail]
        return (min(found)[2], tail.partition(min(found)[2])[2]) if found else ("", "")

    @cached_property
    def _headers(self) -> dict[str, str]:
        """What opens a turn of each role, for templates that name the role there."""
        chat = self._probe(_QUESTION, _ANSWER, _QUESTION)
        between = chat.partition(_ANSWER["content"])[2].partition(_QUESTION["content"])[0]
        user = between.partition(self.end_of_turn)[2].lstrip() if self.end_of_turn else ""
        return {role: user.replace("user", role) for role in ("system", "user", "assistant") if "user" in user}

    @cached_property
    def _reasoned(self) -> str:
        return self._probe(_QUESTION, _ANSWER | {"reasoning_content": "ProbeReasoning"})

    @cached_property
    def _opens_reasoning(self) -> bool:
        return bool(_OPEN_REASONING.search(self._probe(_QUESTION, prompt=True)))

    @property
    def _knows_reasoning(self) -> bool:
        return "ProbeReasoning" in self._reasoned or self._opens_reasoning

    @cached_property
    def _thinks(self) -> bool:
        """With thinking off, the prompt holds an empty block, and no reasoning can follow it."""
        return self._opens_reasoning or self._reasoned.startswith(self._probe(_QUESTION, prompt=True))

    @cached_property
    def _prints_tool_calls(self) -> bool:
        prints = "ProbeTool" in self._probe(_QUESTION, _ANSWER | {"content": "", "tool_calls": [_CALL]})
        if not prints and self._first_warning.acquire(blocking=False):
            warn("The chat template has no form for tool calls, so they are written as JSON in the assistant's text.")
        return prints
