"""Merges logged requests with the later ones that repeat them, so that an agent's whole task makes one chat."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from blockdraft.data.rows import CUT_OFF, TRAINED, Chat, Item, Merged, Message, Row

# A request waits this long for the next one of its chat. After that it is trained alone, which only costs tokens.
HELD_ITEMS = 1 << 14
HELD_CHARACTERS = 1 << 28


@dataclass
class _Held:
    place: str
    item: Item
    characters: int
    digest: bytes = b""


def _digests(chat: Chat) -> tuple[list[bytes], int]:
    """Of each prefix of its messages, and the characters in all of them."""
    parts: list[object] = [(chat.tools, chat.variables)]
    parts += [{name: each[name] for name in each.keys() - {TRAINED, CUT_OFF}} for each in chat.messages if each]
    texts = [json.dumps(part, sort_keys=True, default=str) for part in parts]
    hashed, digests = hashlib.blake2b(digest_size=16), []
    for each in texts:
        hashed.update(each.encode())
        digests.append(hashed.digest())
    return digests[1:], sum(map(len, texts))


def _absorb(chat: Chat, earlier: Chat) -> bool:
    """Has `chat` train what `earlier` would have. A request with no response finds its reply in the next request."""
    spoken: list[Message] = [each for each in earlier.messages if each]
    following = chat.messages[len(spoken)]
    if earlier.messages[-1] is None:
        if not following or following["role"] != "assistant":
            return False
        following.pop(TRAINED, None)
    for index, message in enumerate(spoken):
        if message["role"] == "assistant" and message.get(TRAINED, True):
            chat.messages[index] = message
    chat.notes += earlier.notes
    return True


def merged(items: Iterator[tuple[str, Item]]) -> Iterator[tuple[str, Item]]:
    """In the same order. Nothing is held back before the first logged chat."""
    held: OrderedDict[int, _Held] = OrderedDict()
    awaited: dict[bytes, _Held] = {}
    characters = 0
    for index, (place, item) in enumerate(items):
        held[index] = entry = _Held(place, item, 0)
        if isinstance(item, Chat) and item.is_logged:
            digests, entry.characters = _digests(item)
            for digest in digests[:-1]:
                if (earlier := awaited.get(digest)) and isinstance(earlier.item, Chat) and _absorb(item, earlier.item):
                    characters -= earlier.characters
                    earlier.item, earlier.characters = Merged("a later request repeats it"), 0
                    del awaited[digest]
            entry.digest = digests[-1]
            awaited[entry.digest] = entry
        elif awaited and isinstance(item, Chat | Row):
            entry.characters = _digests(item)[1] if isinstance(item, Chat) else 16 * len(item.ids)
        characters += entry.characters
        while held and (not awaited or len(held) > HELD_ITEMS or characters > HELD_CHARACTERS):
            _, oldest = held.popitem(last=False)
            characters -= oldest.characters
            if awaited.get(oldest.digest) is oldest:
                del awaited[oldest.digest]
            yield oldest.place, oldest.item
    yield from ((each.place, each.item) for each in held.values())
