"""Recognises a record's layout from its columns."""

from typing import Any

from blockdraft.data.layouts import logs
from blockdraft.data.layouts.chats import ADDITIONS, CHAT_COLUMNS, PROMPT_COLUMNS, REPLY_COLUMNS, ChatReader
from blockdraft.data.layouts.messages import ROLE_NAMES, MessageReader
from blockdraft.data.layouts.requests import RequestReader
from blockdraft.data.layouts.token_rows import has_tokens, segment_row, token_rows
from blockdraft.data.layouts.values import Fields, first, is_empty, locate, lower_keys, names_of
from blockdraft.data.rows import BadRecord, Item
from blockdraft.data.tokenizer import Tokenizer
from blockdraft.settings import DataSettings


def _no_column(wanted: str, fields: Fields, flag: str) -> BadRecord:
    return BadRecord(f"it has no column {wanted}, only {names_of(fields)}; name the right one with {flag}")


class Layouts:
    """For the records of one source, in their order."""

    def __init__(self, data: DataSettings, tokenizer: Tokenizer) -> None:
        self._roles, self._tokenizer = ROLE_NAMES | data.role_map, tokenizer
        self._column = (data.column or "").strip().lower()
        self._reply_column = (data.reply_column or "").strip().lower()
        self._requests = RequestReader(self._roles, tokenizer)

    def parse(self, record: Any) -> list[Item]:
        """One item, unless the record packs several sequences or has several replies."""
        try:
            return self._items(_fields(record))
        except BadRecord as reason:
            return [reason]

    def _items(self, fields: Fields) -> list[Item]:
        holder, name = (self._column and locate(fields, self._column)) or ({}, "")
        if is_empty(holder.get(name)):
            if has_tokens(fields):
                return [*token_rows(fields)]
            if fields.get("segments") and first(fields, *CHAT_COLUMNS, *PROMPT_COLUMNS) is None:
                return [segment_row(fields["segments"], self._tokenizer.encode)]
        if request := _request(fields, holder, name):
            return self._logged(request, fields)
        # What stands beside a nested column goes with it, as the tools do with their messages.
        columns = fields | holder
        name = self._prompt_column(columns, name)
        messages = MessageReader(self._roles)
        reader = ChatReader(columns, messages)
        opening = reader.opening(name, ADDITIONS if name == "instruction" or not self._column else ())
        reply, column = self._reply(fields, REPLY_COLUMNS, is_optional=name in CHAT_COLUMNS)
        if logs.as_response(reply) and None not in opening:
            return self._logged(columns | {"messages": opening, "prompt": None}, fields)
        return [reader.chat(messages.joined(reader.answered(opening, reply, column)))]

    def _logged(self, request: Fields, fields: Fields) -> list[Item]:
        reply, _ = self._reply(fields, (*REPLY_COLUMNS, "response_body", "response_chunks"), is_optional=True)
        response = logs.as_response(reply) or (None if self._reply_column else logs.response_in(fields))
        if not response and is_empty(reply) and not self._reply_column:
            response = logs.only_response_in(fields)
        return self._requests.items(request, response, reply, failed=logs.has_failed(fields))

    def _prompt_column(self, fields: Fields, named: str) -> str:
        chats = [name for name in CHAT_COLUMNS if name in fields]
        if self._column and not named and not chats:
            raise _no_column(self._column, fields, "--column")
        known = [name for name in (named, *chats, *PROMPT_COLUMNS) if name and name in fields]
        if not known:
            raise _no_column("messages, conversations, prompt, question or input_ids", fields, "--column")
        return next((name for name in known if not is_empty(fields[name])), known[0])

    def _reply(self, fields: Fields, usual: tuple[str, ...], *, is_optional: bool) -> tuple[Any, str]:
        """With the name of its column. A chat may hold its own replies, and so needs no such column."""
        if not self._reply_column:
            return next(((fields[name], name) for name in usual if not is_empty(fields.get(name))), (None, ""))
        if found := locate(fields, self._reply_column):
            holder, name = found
            return holder[name], self._reply_column.partition(".")[0]
        if is_optional:
            return None, ""
        raise _no_column(self._reply_column, fields, "--reply-column")


def _request(fields: Fields, holder: Fields, named: str) -> Fields | None:
    """A log is recognised by itself, and also where --column leads to its request or into it."""
    if isinstance(holder.get(named), dict):
        return logs.as_request(holder[named])
    if named and holder is not fields:
        is_logged = "model" in holder or logs.response_in(fields) or logs.request_in(fields)
        return logs.as_request(holder) if is_logged and named in logs.PROMPT_KEYS else None
    own = next((name for name in (named, *CHAT_COLUMNS, *PROMPT_COLUMNS) if not is_empty(fields.get(name))), "")
    if not named and own not in CHAT_COLUMNS and (request := logs.request_in(fields)):
        return request
    is_whole = own in logs.PROMPT_KEYS and all(name == own or is_empty(fields.get(name)) for name in ADDITIONS)
    return fields if is_whole and first(fields, *logs.PROMPT_KEYS) is fields[own] and logs.is_request(fields) else None


def _fields(record: Any) -> Fields:
    if isinstance(record, BadRecord):
        raise record
    if isinstance(record, list) and len(record) > 1 and logs.as_response(record[1]):
        return {"request": record[0], "response": record[1]}
    if isinstance(record, str | list):
        return {"prompt": record}
    if not isinstance(record, dict):
        raise BadRecord("it is not an object")
    return lower_keys(record)
