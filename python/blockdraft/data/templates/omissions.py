"""Finds the text of a chat that its template does not print. Each function gives notes for the user."""

import json
from collections.abc import Iterator

from blockdraft.data.rows import Chat, Message


def _lacks(rendered: str, words: str) -> bool:
    """Templates trim text, change its line ends and quote it as JSON. New text is near the end of a prompt."""
    if rendered.rfind(words.strip()) >= 0:
        return False
    spellings = (words, json.dumps(words, ensure_ascii=False)[1:-1], json.dumps(words)[1:-1])
    squeezed = "".join(rendered.split())
    return not any("".join(each.split()) in squeezed for each in spellings)


def _note(what: str) -> str:
    return f"the chat template leaves out {what}"


def of_settings(prompt: str, chat: Chat) -> Iterator[str]:
    if any(tool["function"]["name"] not in prompt for tool in chat.tools):
        yield _note("the list of tools")
    documents = chat.variables.get("documents")
    for document in documents if isinstance(documents, list) else []:
        if _lacks(prompt, max(map(str, document.values()), key=len, default="") if isinstance(document, dict) else ""):
            yield _note("the documents")


def of_history(prompt: str, messages: list[Message]) -> Iterator[str]:
    """Many templates shorten the assistant's earlier turns, and are meant to."""
    for message in messages:
        if message["role"] != "assistant" and _lacks(prompt, message["content"]):
            yield _note(f"a {message['role']} message")


def of_reply(reply: str, message: Message) -> Iterator[str]:
    inline, closed, answer = message["content"].partition("</think>")
    if not closed:
        inline, answer = ("", inline) if not inline.lstrip().startswith("<think>") else (inline, "")
    if _lacks(reply, message.get("reasoning_content", "")) or _lacks(reply, inline.lstrip().removeprefix("<think>")):
        yield _note("a reply's reasoning, as it does when thinking is off")
    if _lacks(reply, answer):
        yield _note("a reply's text")
    names = [call["function"]["name"] for call in message.get("tool_calls", [])]
    if any(reply.count(name) < names.count(name) for name in set(names)):
        yield _note("a tool call")
