"""Makes a chat of a record's columns: its messages or its prompt, its reply, and what goes with them."""

from typing import Any

from blockdraft.data.files.text_files import MAX_ROW_CHARACTERS, TOO_LONG
from blockdraft.data.layouts.content import plain_text
from blockdraft.data.layouts.messages import WEIGHT_KEYS, MessageReader, refuse_media, require_few, said
from blockdraft.data.layouts.tools import tools_of
from blockdraft.data.layouts.values import Fields, first, is_empty, number, structure, structure_or_text, text
from blockdraft.data.rows import BadRecord, Chat, Message, is_message

# In order of precedence. `answer` is no reply column: it usually holds a person's solution or a bare label.
CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("instruction", "prompt", "question", "turns", "problem", "query", "text", "input")
REPLY_COLUMNS = ("output", "response", "completion")
ADDITIONS = ("input", "context")  # to a prompt

# Other programs read these. Text of theirs that the chat lacks is named in a note, with this advice.
_OTHER_COLUMNS = dict.fromkeys(
    (
        *(*CHAT_COLUMNS, *PROMPT_COLUMNS, "context", "history", "system", "system_prompt", "instructions"),
        *("article", "passage", "choices", "options", "documents", "reasoning_content", "reasoning", "thinking"),
        *("rejected", "rejected_response", "rejected_messages", "completions"),
    ),
    "",
) | dict.fromkeys((*REPLY_COLUMNS, "chosen", "generation"), "; --reply-column names a reply to the last message")
# Shorter text may be in a prompt by chance.
_QUOTED_CHARACTERS = 20

Messages = list[Message | None]


class ChatReader:
    """For one record. It keeps track of the columns that were read, so as to name those that were not."""

    def __init__(self, fields: Fields, messages: MessageReader) -> None:
        self._fields, self._messages = fields, messages
        self._read: set[str] = set()
        self._meaningful = dict(_OTHER_COLUMNS)

    def opening(self, name: str, additions: tuple[str, ...] = ()) -> Messages:
        """What the column `name` holds, after any `history`."""
        value = self._fields[name]
        self._read.add(name)
        if isinstance(value, str) and not value.strip():
            value = None
        elif name in (*CHAT_COLUMNS, "turns"):
            value = structure(value, f"`{name}`") or None
        elif _is_chat(parsed := structure_or_text(value)):
            value = parsed
        if is_empty(value):
            raise BadRecord(f"`{name}` is empty")
        if name in CHAT_COLUMNS or (isinstance(value, list) and any(isinstance(each, dict) for each in value)):
            return [*self._messages.listed(value, f"`{name}`")]
        if isinstance(value, list):
            require_few(len(value))
            return [each for turn in value for each in (said("user", turn), None)][:-1]
        prompt = text(value, f"`{name}`")
        for addition in additions:
            prompt += self._addition(addition, prompt)
        return [*self._history(), said("user", prompt)]

    def answered(self, opening: Messages, reply: Any, column: str) -> Messages:
        """A reply is text, a message or several, or a text for each of `turns`."""
        if is_empty(reply):
            return opening
        self._meaningful[column] = ", since no last message awaits it as its reply"
        if _is_chat(parsed := structure_or_text(reply)) or (None in opening and isinstance(parsed, list)):
            reply = parsed
        if None in opening:
            if not isinstance(reply, list) or len(reply) != opening.count(None) + 1:
                return opening
            self._read.add(column)
            replies = (said("assistant", each) for each in reply)
            return [each or next(replies) for each in (*opening, None)]
        turns = self.turns(reply)
        # A preference set may repeat the prompt in each of its replies, with or without a system message.
        if any(each["role"] == "user" for each in turns) and _asked(turns)[: len(_asked(opening))] == _asked(opening):
            opening = [each for each in opening[:1] if each and each["role"] == "system" != turns[0]["role"]]
        elif opening[-1] and opening[-1]["role"] == "assistant" and self._read & set(CHAT_COLUMNS):
            return opening
        self._read.add(column)
        return [*opening, *turns]

    def chat(self, messages: Messages) -> Chat:
        refuse_media(self._fields)
        spoken = [message for message in messages if message]
        require_few(len(spoken))
        if sum(len(each["content"]) + len(each.get("reasoning_content", "")) for each in spoken) > MAX_ROW_CHARACTERS:
            raise BadRecord(TOO_LONG)
        if not any(message["role"] == "user" for message in spoken):
            raise BadRecord("it has no user message")
        system = _system_text(first(self._fields, "system", "system_prompt"))
        if system and spoken[0]["role"] != "system":
            messages = [said("system", system), *messages]
        if next(each["role"] for each in reversed(spoken) if each["role"] != "system") != "assistant":
            messages = [*messages, None]
        variables = self._variables()
        notes = [*self._messages.notes, *self._unread(messages), *self._unheeded()]
        return Chat(messages, tools_of(self._fields), variables, notes)

    def turns(self, reply: Any) -> list[Message]:
        """A reply is the content of one message, or itself a message or a list of them."""
        if isinstance(reply, list) and not all(isinstance(each, dict) for each in reply):
            raise BadRecord("the assistant's message is not text")
        if not _is_chat(reply):
            reply = {"role": "assistant", "content": reply, "reasoning": self._fields.get("reasoning_content")}
        return self._messages.listed(reply, "the reply")

    def _addition(self, name: str, prompt: str) -> str:
        value = self._fields.get(name)
        parts = value if isinstance(value, list) else [value]
        if is_empty(value) or name in self._read or any(isinstance(each, dict | list | bool) for each in parts):
            return ""
        self._read.add(name)
        words = "\n".join(text(each, f"`{name}`") for each in parts)
        is_quoted = "instruction" not in self._read and len(words) >= min(len(prompt), _QUOTED_CHARACTERS)
        return "" if is_quoted and words in prompt else "\n" + words

    def _history(self) -> list[Message]:
        """Alpaca's earlier turns, as pairs of a prompt and a reply."""
        history = structure_or_text(self._fields.get("history"))
        if not isinstance(history, list):
            return []
        self._read.add("history")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            return self._messages.listed(history, "`history`")
        require_few(2 * len(history))
        return [said(*each) for pair in history for each in zip(("user", "assistant"), pair, strict=True)]

    def _variables(self) -> dict[str, Any]:
        """For the chat template, as TRL, ms-swift, verl and the servers pass them."""
        variables = structure(self._fields.get("chat_template_kwargs") or {}, "`chat_template_kwargs`") or {}
        if not isinstance(variables, dict):
            raise BadRecord("`chat_template_kwargs` is not an object")
        columns: dict[str, Any] = {}
        if not is_empty(thinks := self._fields.get("enable_thinking")):
            columns["enable_thinking"] = bool(number(thinks, "`enable_thinking`"))
        if isinstance(effort := self._fields.get("reasoning_effort"), str) and effort:
            columns["reasoning_effort"] = effort
        documents = structure_or_text(self._fields.get("documents"))
        if isinstance(documents, list) and documents and all(isinstance(each, dict) for each in documents):
            columns["documents"] = documents
            self._read.add("documents")
        return columns | {name: value for name, value in variables.items() if value is not None}

    def _unread(self, messages: Messages) -> list[str]:
        """Many data sets repeat a message in a column, or the whole chat as text, and then nothing is lost."""
        spoken = [each for each in messages if each]
        contents = [each.get(name, "").strip() for each in spoken for name in ("content", "reasoning_content")]

        def is_repeat(value: Any) -> bool:
            words = value.strip() if isinstance(value, str) else None
            return words is not None and (any(words in each for each in contents) or all(map(words.count, contents)))

        return [
            f"`{name}` is not read{advice}"
            for name, advice in self._meaningful.items()
            if name not in self._read
            and isinstance(value := self._fields.get(name), str | list | dict)
            and value
            and not is_repeat(value)
            and not (name.startswith("system") and isinstance(value, list) and is_repeat(_system_text(value)))
        ]

    def _unheeded(self) -> list[str]:
        """What a record says of itself as a whole may be a weight, a verdict on its reply, or a mere statistic."""
        marks = (name for name in (*WEIGHT_KEYS, "label", "kto_tag") if name in self._fields)
        return [
            f"its `{name}` is false or 0, and it is trained all the same"
            for name in marks
            if str(self._fields[name]).lower() in (("false", "0", "0.0") if name in WEIGHT_KEYS else ("false",))
        ]


def _is_chat(value: Any) -> bool:
    """Whether it is a message or a list of them, and not some other JSON."""
    return is_message(value[0] if isinstance(value, list) and value else value)


def _asked(messages: Messages | list[Message]) -> list[str]:
    return [each["content"] for each in messages if each and each["role"] == "user"]


def _system_text(value: Any) -> str:
    return plain_text(value) if isinstance(value, list | dict) else text(value, "`system`")
