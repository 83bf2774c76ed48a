"""Renders chats with the target's own template. What a template can do is learnt by rendering small probes."""

import json
import re
from functools import cached_property, lru_cache
from typing import Any

import jinja2

from blockdraft.data.rows import CUT_OFF, TRAINED, BadRecord, Chat, Message
from blockdraft.errors import UserError

_QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
_ANSWER: Message = {"role": "assistant", "content": "ProbeAnswer"}
_CALL: Message = {"id": "probecall", "type": "function", "function": {"name": "ProbeTool", "arguments": {}}}
_TOOL: Message = {
    "type": "function",
    "function": {"name": "ProbeListed", "description": "Probe.", "parameters": {"type": "object", "properties": {}}},
}

# Reasoning within the content. The opening tag is absent where the prompt supplied it, the closing one after a cut.
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)(?:</think>\s*|\Z)|(.*?)\n</think>\n\s*", re.DOTALL)
_OPEN_REASONING = re.compile(r"<think>\s*\Z")
_PRINTED_REASONING = re.compile(r"\s*<think>\s*")
# Gemma 4 may end a prompt with the first or both, and prints a finished turn that has no reasoning with neither.
_THOUGHT, _END_OF_THOUGHT = "<|channel>thought\n", "<channel|>"
# A reply as gpt-oss writes it: messages, of which each names its channel. The last may be cut off.
_CHANNEL = re.compile(r"<\|channel\|>(\w+).*?<\|message\|>(.*?)(?=<\|(?:end|return|call)\|>|\Z)", re.DOTALL)
_UNPRINTED = "the chat template does not print this reply after its own prompt; use `blockdraft regenerate`"

# A base model continues the text as it stands.
_NO_TEMPLATE = "{{ bos_token or '' }}{{ messages[0].content }}"


def _by_channel(message: Message) -> Message:
    """gpt-oss's template takes the reasoning as `thinking`, and refuses the model's own text."""
    thinking, content = message.get("reasoning_content", ""), message["content"]
    if written := _CHANNEL.findall(content):
        thinking = "\n".join(text for channel, text in written if channel == "analysis") or thinking
        content = "\n".join(text for channel, text in written if channel != "analysis")
    if thinking and content and "tool_calls" in message:  # it refuses both beside a call
        thinking, content = f"{thinking}\n{content}", ""
    return message | {"content": content} | ({"thinking": thinking} if thinking else {})


class ChatTemplate:
    def __init__(self, tokenizer: Any, text: str | None, variables: dict[str, Any], *, has_tools: bool = False) -> None:
        self._tokenizer, self._variables, self._probed_tools = tokenizer, variables, [_TOOL] * has_tools
        self._text = text or (None if tokenizer.chat_template else _NO_TEMPLATE)
        self._variant = lru_cache(64)(self._new_variant)

    def for_chat(self, chat: Chat) -> "ChatTemplate":
        """A chat's variables change what the template does, and a tokenizer may have another template for tools."""
        if not chat.tools and not chat.variables:
            return self
        return self._variant(json.dumps(chat.variables, default=str), bool(chat.tools))

    def prompt(self, history: list[Message], tools: list[Message]) -> str:
        """What a server gives the model for the reply that follows `history`."""
        return self._render([self._adapted(message) for message in history], tools, prompt=True)

    def reply(self, history: list[Message], tools: list[Message], prompt: str, message: Message) -> str:
        """The text that the model would generate after `prompt` to say `message`, through the end of its turn."""
        if (text := self._continuation(history, tools, prompt, message)) is not None:
            return text
        # Once a turn has its answer, some templates drop or move what was said beside its calls.
        bare = [each | {"content": "", "reasoning_content": ""} if "tool_calls" in each else each for each in history]
        if bare != history and (text := self._continuation(bare, tools, self.prompt(bare, tools), message)) is not None:
            return text
        raise BadRecord(_UNPRINTED)

    def unfinished(self, reply: str, message: Message) -> str:
        """`reply` without what the template closes it with, for a `message` that the server cut off."""
        message = self._adapted(message)
        last = "" if "tool_calls" in message else (message["content"] or message.get("reasoning_content", "")).strip()
        return (
            reply[: reply.rfind(last) + len(last)] if last and last in reply else reply.removesuffix(self.end_of_turn)
        )

    def said(self, prompt: str, text: str) -> Message:
        """The message that a client sends back, after the model has generated `text`."""
        return {"role": "assistant", "content": "<think>" + text if _OPEN_REASONING.search(prompt) else text}

    @property
    def end_of_turn(self) -> str:
        return self._closing[0]

    @cached_property
    def prints_tool_calls(self) -> bool:
        return "ProbeTool" in self._probe(_QUESTION, _ANSWER | {"content": "", "tool_calls": [_CALL]})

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

    def _new_variant(self, variables: str, has_tools: bool) -> "ChatTemplate":
        return ChatTemplate(self._tokenizer, self._text, self._variables | json.loads(variables), has_tools=has_tools)

    def _continuation(self, history: list[Message], tools: list[Message], prompt: str, message: Message) -> str | None:
        """None if the chat that ends with `message` does not begin as `prompt` does."""
        *history, message = (self._adapted(each) for each in (*history, message))
        whole = self._render([*history, message], tools).removesuffix(self._closing[1])
        for opening, closing in (("", ""), (_THOUGHT + _END_OF_THOUGHT, ""), (_THOUGHT, _END_OF_THOUGHT)):
            if whole.startswith(start := prompt.removesuffix(opening)):
                return closing + whole[len(start) :]
        if (opened := _OPEN_REASONING.search(prompt)) and whole.startswith(prompt[: opened.start()]):
            return self._within_reasoning(whole[opened.start() :], message.get("reasoning_content", ""), prompt)
        return None

    def _within_reasoning(self, turn: str, reasoning: str, prompt: str) -> str:
        """The prompt opens the reasoning. The finished `turn` has other spaces there, or in DeepSeek no reasoning."""
        if printed := _PRINTED_REASONING.match(turn):
            turn = turn[printed.end() :]
        newline = "\n" * prompt.endswith("\n")
        if turn.lstrip().startswith("</think>"):
            return reasoning + newline + turn.lstrip()
        if printed and turn.startswith(reasoning.strip()):
            return turn
        if printed or (reasoning and "ProbeReasoning" in self._reasoned):
            raise BadRecord(_UNPRINTED)
        return f"{reasoning}\n</think>\n\n{turn}"

    def _render(self, messages: list[Message], tools: list[Message], *, prompt: bool = False) -> str:
        if self._text is _NO_TEMPLATE and len(messages) > 1:
            raise UserError("The target has no chat template, and chats need one. Give it with --chat-template FILE.")
        try:
            options = {"chat_template": self._text, "add_generation_prompt": prompt, "tokenize": False}
            return str(self._tokenizer.apply_chat_template(messages, tools=tools or None, **self._variables | options))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja, at line {error.lineno}: {error}") from None
        except (ArithmeticError, RecursionError, MemoryError, SyntaxError) as error:
            cause = "it recurses without end" if isinstance(error, RecursionError) else repr(error)
            raise UserError(f"The chat template fails: {cause}. Mend it, or give a --chat-template.") from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, AssertionError) as error:
            raise BadRecord(f"the chat template refuses it: {error}") from None

    def _probe(self, *messages: Message, prompt: bool = False) -> str:
        try:
            return "" if self._text is _NO_TEMPLATE else self._render(list(messages), self._probed_tools, prompt=prompt)
        except BadRecord:
            return ""

    def _adapted(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        message = {name: value for name, value in message.items() if name not in (TRAINED, CUT_OFF)}
        if self._has_channels:
            message = _by_channel(message)
        elif self._knows_reasoning:
            # An explicit field, even an empty one, keeps the template from cutting an answer that quotes </think>.
            reasoning = message.get("reasoning_content", "")
            if inline := _INLINE_REASONING.match(message["content"]):
                within = inline[1] or inline[2] or ""
                if reasoning.strip() in ("", within.strip()):  # some servers return it in both places
                    reasoning, message["content"] = within, message["content"][inline.end() :]
            message["reasoning_content"] = reasoning.strip("\n") if self._thinks else ""
        if "tool_calls" in message and not self.prints_tool_calls:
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
    def _has_channels(self) -> bool:
        return bool(_CHANNEL.search(self._probe(_QUESTION, _ANSWER)))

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
