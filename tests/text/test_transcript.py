import pytest

from jspec.text.transcript import Transcript

TEXT = "né 龘 🦩 ok"


def stream(text, size, stops=()):
    transcript, tokens = Transcript(lambda ids: bytes(ids).decode(errors="replace"), stops), list(text.encode())
    pieces = []
    for start in range(0, len(tokens), size):
        transcript.extend(tokens[start : start + size])
        pieces.append(transcript.take(final=False))
    assert "".join(pieces) + transcript.take(final=True) == transcript.text
    return transcript, pieces


@pytest.mark.parametrize("size", range(1, 6))
def test_pieces_never_split_a_character(size):
    transcript, pieces = stream(TEXT, size)
    assert "".join(pieces) == transcript.text == TEXT
    assert sum(map(bool, pieces)) > 1


@pytest.mark.parametrize("size", range(1, 6))
@pytest.mark.parametrize(
    ("stops", "text", "through"),
    [(["龘 🦩"], "né ", "né 龘 🦩"), (["ok", "é"], "n", "né"), (["ok!", "龘x"], TEXT, TEXT), (["n"], "", "n")],
)
def test_a_stop_string_is_never_shown(size, stops, text, through):
    transcript, _ = stream(TEXT, size, stops)
    assert (transcript.text, transcript.count) == (text, len(through.encode()))


def test_a_continuation_keeps_the_space_that_a_tokenizer_would_strip():
    words = ["Hello", " world", " again"]
    transcript = Transcript(lambda ids: "".join(words[i] for i in ids).lstrip(), preceding=[0])
    transcript.extend([1])
    transcript.extend([2])
    assert transcript.text == " world again"
