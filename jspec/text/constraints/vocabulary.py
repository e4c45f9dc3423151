"""A model's tokens as bytes, for llguidance and for masks."""

import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from llguidance import LLTokenizer
    from transformers import PreTrainedTokenizerFast

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# How a byte-level tokenizer writes bytes: the printable ones as they are, and the others from U+0100 on.
BYTES = {chr(x): x for x in _PRINTABLE} | {chr(256 + n): x for n, x in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
NOT_TEXT = b"\xff"  # No UTF-8 has this byte, and llguidance begins every special token with it.
TOKEN_BY_ID = re.compile(rb"\xff\[(\d+)\]")  # how llguidance writes a special token among bytes
MARKER = re.compile(r"<.+>|\[.+\]")  # Some tokenizers add runs of spaces and newlines as tokens too.
LONGEST_TOKEN = 32  # bytes, of those that a forced text is split into


class Vocabulary:
    """The tokens of one model. A special token is never text to a grammar, which can only name it by its id.

    llguidance gets more ids than the model has: one for each byte, so that a part of a token can be given to it, and
    one to end with, so that it need not know a request's stop tokens.
    """

    def __init__(self, spellings: list[bytes], special: frozenset[int], markers: Mapping[str, int]) -> None:
        self.spellings = spellings
        self.special = special
        self.markers = markers  # the added tokens, such as <think>, which need not be special
        self.size = len(spellings)
        self.words = -(-self.size // 32)

    def is_text(self, token: int) -> bool:
        spelling = self.spellings[token]
        return bool(spelling) and token not in self.special and NOT_TEXT not in spelling

    def mask_of(self, tokens: Iterable[int]) -> np.ndarray:
        allowed = np.zeros(self.words * 32, bool)
        allowed[list(tokens)] = True
        return np.packbits(allowed, bitorder="little").view(np.uint32)

    @functools.cached_property
    def full_mask(self) -> np.ndarray:
        return self.mask_of(range(self.size))

    def byte_ids(self, text: bytes) -> list[int]:
        """The ids of single bytes that only llguidance has."""
        return [self.size + byte for byte in text]

    def pieces(self, text: str) -> list[str | int]:
        """Splits a text of a chat template into its markers, as ids, and the texts between them."""
        found = sorted((marker for marker in self.markers if marker in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
        return [self.markers.get(part, part) for part in parts if part]

    def encode(self, text: str) -> list[int]:
        """The tokens of a text of a chat template."""
        tokens = []
        for piece in self.pieces(text):
            tokens += [piece] if isinstance(piece, int) else self.tokenize(piece.encode())
        return tokens

    def tokenize(self, text: bytes) -> list[int]:
        """The longest token at each place, as far as there is one. `text` may name special tokens by id."""
        return list(self._longest_tokens(text))

    def _longest_tokens(self, text: bytes) -> Iterator[int]:
        start = 0
        while start < len(text):
            if named := TOKEN_BY_ID.match(text, start):
                yield int(named[1])
                start = named.end()
                continue
            ends = range(min(start + LONGEST_TOKEN, len(text)), start, -1)
            end = next((end for end in ends if text[start:end] in self._text_ids), None)
            if end is None:
                return
            yield self._text_ids[text[start:end]]
            start = end

    @functools.cached_property
    def _text_ids(self) -> dict[bytes, int]:
        # SentencePiece has its fallback bytes first, so the usual token for a character takes their place.
        return {spelling: token for token, spelling in enumerate(self.spellings) if self.is_text(token)}

    @functools.cached_property
    def for_llguidance(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(_TokenTable(self)))


class _TokenTable:
    """What llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = [
            spelling if vocabulary.is_text(token) else NOT_TEXT + b"<%d>" % token
            for token, spelling in enumerate(vocabulary.spellings)
        ]
        self.tokens += [bytes([byte]) for byte in range(256)]
        self.eos_token_id = len(self.tokens)
        self.tokens.append(NOT_TEXT + b"<end>")
        self._first_byte_id = vocabulary.size

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte_id + byte for byte in text]


@functools.lru_cache(8)
def vocabulary_of(
    tokenizer: "PreTrainedTokenizerFast", size: int, reserved: frozenset[int] = frozenset()
) -> Vocabulary:
    """`size` is the model's, which may differ from the tokenizer's. The `reserved` tokens count as special."""
    if reserved:
        usual = vocabulary_of(tokenizer, size)
        if reserved <= usual.special:
            return usual
        return Vocabulary(usual.spellings, usual.special | reserved, usual.markers)
    added = {token: entry for token, entry in tokenizer.added_tokens_decoder.items() if token < size}
    special = frozenset(token for token, entry in added.items() if entry.special)
    markers = {entry.content: token for token, entry in added.items() if MARKER.fullmatch(entry.content)}
    return Vocabulary(spellings(tokenizer, size), special, markers)


def spellings(tokenizer: "PreTrainedTokenizerFast", size: int) -> list[bytes]:
    """What each token adds to a text. An id that the tokenizer lacks adds nothing."""
    backend = tokenizer.backend_tokenizer
    added = tokenizer.added_tokens_decoder
    byte_level = "ByteLevel" in json.dumps(json.loads(backend.to_str())["decoder"])
    lead = backend.encode("a", add_special_tokens=False).ids  # alone, a token would lose its leading space
    skip = len(backend.decode(lead))

    def spell(token: int) -> bytes:
        piece = backend.id_to_token(token)
        if piece is None:
            return b""
        if token in added and added[token].special:
            return piece.encode()
        if byte_level and set(piece) <= BYTES.keys():
            return bytes(BYTES[character] for character in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return backend.decode([*lead, token])[skip:].encode()

    return [spell(token) for token in range(size)]
