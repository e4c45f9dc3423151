"""From an automaton over bytes to one over a tokenizer's tokens."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jspec.text.constraints.patterns import TOO_LARGE

MOST_MOVES = 1 << 24  # states times classes
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# How a byte-level tokenizer writes bytes: the printable ones as they are, and the others from U+0100 on.
BYTES = {chr(x): x for x in _PRINTABLE} | {chr(256 + n): x for n, x in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


@dataclass(frozen=True, eq=False)
class Automaton:
    """Its arrays are those of `decoding.automata.Automata`, and it starts in state 0."""

    classes: np.ndarray
    moves: np.ndarray
    forced: np.ndarray

    def after(self, tokens: Sequence[int]) -> int:
        return functools.reduce(lambda state, token: int(self.moves[state, self.classes[token]]), tokens, 0)


@functools.lru_cache(2)
def spellings(tokenizer: Any, vocab: int) -> list[bytes]:
    """What each token adds to a text. A special token, or an id that the tokenizer lacks, adds nothing."""
    backend, added = tokenizer.backend_tokenizer, tokenizer.added_tokens_decoder
    byte_level = "ByteLevel" in json.dumps(json.loads(backend.to_str())["decoder"])
    lead = backend.encode("a", add_special_tokens=False).ids  # alone, a token would lose its leading space
    skip = len(backend.decode(lead))

    def spell(token: int) -> bytes:
        if (piece := backend.id_to_token(token)) is None or (token in added and added[token].special):
            return b""
        if byte_level and set(piece) <= BYTES.keys():
            return bytes(BYTES[character] for character in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return backend.decode([*lead, token])[skip:].encode()

    return [spell(token) for token in range(vocab)]


def over_tokens(by_byte: np.ndarray, complete: np.ndarray, texts: list[bytes], ends: Sequence[int]) -> Automaton:
    """A token acts as a function from states to states. Far fewer of those differ than there are tokens."""
    states, dead_end = len(by_byte), np.full((1, 256), -1, np.int16)
    by_byte = np.concatenate([by_byte, dead_end])  # so that -1 leads to -1
    functions, numbers = list[np.ndarray](), dict[bytes, int]()

    def number(function: np.ndarray) -> int:
        if numbers.setdefault(function.tobytes(), len(functions)) == len(functions):
            functions.append(function)
            if len(functions) * states > MOST_MOVES:
                raise ValueError(TOO_LARGE.format(f"its {states:,} states take over {MOST_MOVES:,} moves"))
        return numbers[function.tobytes()]

    @functools.cache
    def then(function: int, byte: int) -> int:
        return number(by_byte[functions[function], byte])

    never, stay = number(np.full(states, -1, np.int16)), number(np.arange(states, dtype=np.int16))
    of_token = np.array([functools.reduce(then, text, stay) if text else never for text in texts])
    of_token[[*ends]] = number(np.where(complete, functions[stay], -1).astype(np.int16))
    used, classes = np.unique(of_token, return_inverse=True)
    moves = _without_dead_ends(np.stack([functions[function] for function in used], axis=1), complete)

    ids = {text: token for token, text in enumerate(texts) if text and token not in ends}
    forced = np.full(states, -1, np.int32)
    for state in range(states):
        text = _forced_text(by_byte, complete, state)
        tokens = (ids.get(text[:size]) for size in range(len(text), 0, -1))
        forced[state] = next((x for x in tokens if x is not None and moves[state, classes[x]] >= 0), -1)
    return Automaton(classes.astype(np.int32), moves, forced)


def _without_dead_ends(moves: np.ndarray, complete: np.ndarray) -> np.ndarray:
    """A tokenizer may lack a byte, so that no tokens lead from some state to a complete text."""
    sources: list[list[int]] = [[] for _ in moves]
    for state, row in enumerate(moves):
        for following in np.unique(row[row >= 0]):
            sources[following].append(state)
    alive, new = complete.copy(), np.flatnonzero(complete).tolist()
    while new:
        found = [state for state in sources[new.pop()] if not alive[state]]
        alive[found] = True
        new += found
    if not alive[0]:
        raise ValueError("the model's tokens cannot spell any text that it allows")
    return np.where(alive[moves], moves, -1).astype(np.int16)


def _forced_text(by_byte: np.ndarray, complete: np.ndarray, state: int, longest: int = 24) -> bytes:
    text = bytearray()
    while len(text) < longest and not complete[state] and len(only := np.flatnonzero(by_byte[state] >= 0)) == 1:
        text.append(only[0])
        state = by_byte[state, only[0]]
    return bytes(text)
