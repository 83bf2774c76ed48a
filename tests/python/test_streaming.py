from blockdraft.streaming import TextStream
from hypothesis import given, settings
from hypothesis import strategies as st

STOP = 256


class Bytes:
    """A token is a byte, and the first space is dropped, as SentencePiece drops it."""

    stop_tokens = (STOP,)

    def decode(self, tokens):
        return bytes(tokens).decode(errors="replace").removeprefix(" ")


@settings(derandomize=True, deadline=None)
@given(st.text(" aé字🙂"), st.integers(1, 5), st.integers(0, 2))
def test_pieces_join_to_the_whole_text_however_characters_are_split(text, step, cut):
    tokens, pieces = list(text.encode()), []
    tokens = tokens[: len(tokens) - cut]
    stream = TextStream(Bytes(), pieces.append)
    for start in range(0, len(tokens) + 1, step):
        stream.add([*tokens, STOP][start : start + step])
    assert "\N{REPLACEMENT CHARACTER}" not in "".join(pieces)
    assert stream.finish() == "".join(pieces) == Bytes().decode(tokens)
