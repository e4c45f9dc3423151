from functools import partial

import pytest
from tokenizers import Tokenizer, decoders, models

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


def sentencepiece():
    """With byte fallback, which spoils a whole run of bytes if one is cut."""
    pieces = ["<s>", "<|im_start|>", "▁hello", "Yes", "us", "er", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    tokenizer.add_special_tokens(pieces[:2])
    return partial(Transcript, tokenizer.decode, hidden=dict(enumerate(pieces[:2])))


def as_bytes(text):
    return [6 + byte for byte in text.encode()]


@pytest.mark.parametrize("size", [1, 2, 9])
@pytest.mark.parametrize(
    ("preceding", "tokens", "stops", "text"),
    [
        (as_bytes("Say 안녕"), [2], [], " hello"),
        (as_bytes("🦩🦩")[:-1], [2], [], " hello"),
        ([3, 0, 0, 0, 0, 0], [2], [], " hello"),
        ([0], [2, 2], [], "hello hello"),
        ([3], as_bytes("안녕안")[:-2], [], "안녕\ufffd"),
        ([3], [3, 1, 4, 5], ["<|im_start|>"], "Yes"),
        ([3], [3, 1, 4, 5, 2], ["<|im_start|>user"], "Yes"),
        ([3], [3, 0, 1, 4], ["s<s><|im"], "Ye"),
        ([3], [3, 1, 4, 5], ["sus"], "Ye"),
        ([3], [3, 1, 4, 2], ["<|im_start|>user"], "Yesus hello"),
    ],
)
def test_text_follows_what_the_tokenizer_really_produces(preceding, tokens, stops, text, size):
    transcript, streamed = sentencepiece()(stops, preceding), ""
    for start in range(0, len(tokens), size):
        transcript.extend(tokens[start : start + size])
        streamed += transcript.take(final=False)
    assert streamed + transcript.take(final=True) == transcript.text == text


def test_a_continuation_keeps_the_space_that_a_tokenizer_would_strip():
    words = ["Hello", " world", " again"]
    transcript = Transcript(lambda ids: "".join(words[i] for i in ids).lstrip(), preceding=[0])
    transcript.extend([1])
    transcript.extend([2])
    assert transcript.text == " world again"
