"""Records of token ids, with the masks, padding and packing that other trainers give them."""

import itertools
from collections.abc import Callable
from typing import Any

from blockdraft.data.keys import number_of
from blockdraft.data.layouts.values import Fields, is_empty, objects, structure, structure_or_text, text
from blockdraft.data.rows import BadRecord, Row

UNTRAINED_LABEL = -100

_REPLY_COLUMNS = ("completion_ids", "response_ids")
# Without `loss_mask` or `labels`, a token is trained if all of these that the record has agree.
_PARTIAL_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "response_mask")


def has_tokens(fields: Fields) -> bool:
    return fields.get("input_ids") is not None or (
        not is_empty(fields.get("prompt_ids")) and any(not is_empty(fields.get(name)) for name in _REPLY_COLUMNS)
    )


def integers(value: Any, name: str) -> list[int]:
    value = structure(value, f"`{name}`")
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    kinds = set(map(type, value)) if isinstance(value, list) else {str}
    if not kinds <= {int, bool, float} or (float in kinds and any(each % 1 != 0 for each in value)):
        raise BadRecord(f"`{name}` is not a list of integers")
    return list(value if kinds == {int} else map(int, value))


def token_rows(fields: Fields) -> list[Row | BadRecord]:
    """Several, if the record packs several sequences."""
    ids, mask = _tokens(fields)
    sequences = [(_taken(ids, spans), _taken(mask, spans)) for spans in _sequences(fields, len(ids))]
    if not sequences:
        raise BadRecord("`input_ids` is empty")
    return [token_row(*each, fields if len(sequences) == 1 else {}) for each in sequences]


def _taken(values: list[int], spans: list[slice]) -> list[int]:
    return list(itertools.chain.from_iterable(values[span] for span in spans))


def token_row(ids: list[int], mask: list[int], fields: Fields) -> Row | BadRecord:
    if not mask:
        return Row(ids, [], number_of(ids))
    if 1 not in mask:
        return BadRecord("it has no trainable token: its mask is all 0")
    conversation = fields.get("conversation")
    if not isinstance(conversation, int) or not 0 <= conversation < 2**64:
        conversation = number_of(fields.get("primary_id") or ids[: mask.index(1)] or ids)
    return Row(ids, mask, conversation, fields.get("cut_off") is True)


def segment_row(segments: Any, encode: Callable[[str], list[int]]) -> Row | BadRecord:
    """Axolotl's text with no template: each piece says whether it is trained, and is tokenised alone."""
    ids: list[int] = []
    mask: list[int] = []
    for segment in objects(segments, "`segments`"):
        if not isinstance(segment.get("label"), bool):
            raise BadRecord("a segment has no `label` of true or false")
        tokens = encode(text(segment.get("text"), "a segment's `text`"))
        ids += tokens
        mask += [int(segment["label"])] * len(tokens)
    return token_row(ids, mask, {}) if ids else BadRecord("`segments` is empty")


def _tokens(fields: Fields) -> tuple[list[int], list[int]]:
    """The mask is empty for a prompt."""
    if fields.get("input_ids") is not None:
        ids = integers(fields["input_ids"], "input_ids")
        return ids, _mask(fields, ids)
    name = next(name for name in _REPLY_COLUMNS if not is_empty(fields.get(name)))
    prompt, reply = integers(fields["prompt_ids"], "prompt_ids"), integers(fields[name], name)
    seen = _per_token(fields, "prompt_mask", len(prompt)) or [1] * len(prompt)
    prompt = list(itertools.compress(prompt, seen))
    masks = {name: fields.get(name) for name in ("loss_mask", *_PARTIAL_MASKS)}
    return prompt + reply, [0] * len(prompt) + (_mask(masks, reply) or [1] * len(reply))


def _mask(fields: Fields, ids: list[int]) -> list[int]:
    if fields.get("loss_mask") is not None:
        return _binary(fields, "loss_mask", len(ids))
    if isinstance(structure_or_text(fields.get("labels")), list):
        return _labelled(ids, _per_token(fields, "labels", len(ids)), fields.get("loss_scale"))
    if masks := [_binary(fields, name, len(ids)) for name in _PARTIAL_MASKS if fields.get(name) is not None]:
        return [min(each) for each in zip(*masks, strict=True)]
    for name, value in fields.items():
        if "mask" in name and name not in ("attention_mask", "special_tokens_mask") and not is_empty(value):
            raise BadRecord(f"the meaning of `{name}` is unknown; call it `loss_mask` if it marks the trained tokens")
    return []


def _labelled(ids: list[int], labels: list[int], scales: Any) -> list[int]:
    """A label is its own token, or in shifted data the next one. ms-swift gives each a scale, which may be 0."""
    if not isinstance(scales, list) or len(scales) != len(labels):
        scales = [1] * len(labels)
    labels = [label if scale else UNTRAINED_LABEL for label, scale in zip(labels, scales, strict=True)]
    shifted = [UNTRAINED_LABEL, *labels[:-1]]

    def fits(aligned: list[int]) -> bool:
        return all(label in (token, UNTRAINED_LABEL) for token, label in zip(ids, aligned, strict=False))

    is_shifted = not fits(labels) and fits(shifted) and set(shifted) != {UNTRAINED_LABEL}
    return [int(label != UNTRAINED_LABEL) for label in (shifted if is_shifted else labels)]


def _binary(fields: Fields, name: str, length: int) -> list[int]:
    mask = integers(fields[name], name)
    if name == "response_mask":  # verl's covers only the reply, which ends the row
        mask = [0] * (length - len(mask)) + mask
    if not set(mask) <= {0, 1}:
        raise BadRecord(f"`{name}` holds values other than 0 and 1")
    return _of_length(mask, name, length)


def _per_token(fields: Fields, name: str, length: int) -> list[int]:
    return [] if fields.get(name) is None else _of_length(integers(fields[name], name), name, length)


def _of_length(values: list[int], name: str, length: int) -> list[int]:
    if len(values) != length:
        raise BadRecord(f"`input_ids` has {length} entries and `{name}` has {len(values)}")
    return values


def _sequences(fields: Fields, length: int) -> list[list[slice]]:
    """The parts of each between its padding, which may also stand between a prompt and its reply.

    TRL gives their lengths, Axolotl numbers them in the attention mask, and positions restart.
    """
    if fields.get("seq_lengths") is not None:
        lengths = integers(fields["seq_lengths"], "seq_lengths")
        if sum(lengths) != length or min(lengths, default=0) < 1:
            raise BadRecord("`seq_lengths` does not add up to the length of `input_ids`")
        return [[slice(*each)] for each in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    numbers, positions = (_per_token(fields, name, length) for name in ("attention_mask", "position_ids"))
    starts = {index for index, position in enumerate(positions) if position == 0}
    starts |= {index for index in range(1, len(numbers)) if numbers[index] != numbers[index - 1]}
    sequences: list[list[slice]] = []
    for start, end in itertools.pairwise(sorted({0, *starts, length})):
        if numbers and not numbers[start]:
            continue
        is_new = (
            not sequences or positions[start : start + 1] == [0] or numbers[start] != numbers[sequences[-1][0].start]
        )
        if is_new:
            sequences.append([])
        sequences[-1].append(slice(start, end))
    return sequences
