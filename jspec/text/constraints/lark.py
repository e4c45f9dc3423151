"""Writes grammars in llguidance's dialect of Lark."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jspec.text.constraints import schemas
from jspec.text.constraints.vocabulary import Vocabulary

REGEX_PIECE = re.compile(
    r"\\[pPx]\{[^}]*\}|\\x..|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|\(\?[a-z]+\)|\(\?<?[=!]|.", re.DOTALL
)
REGEX_FLAGS = re.compile(r"\(\?[a-z]+\)")
UNSUPPORTED = re.compile(r"[$^]|\\[AZzbB1-9]|\(\?<?[=!]")
ANY_TEXT = "/(?s:.*)/"
TEMPLATE_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Rules:
    """A grammar that is being written. Its methods return expressions, and add the rules that those refer to."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        return f"rule_{next(self._numbers)}"

    def rule(self, expression: str, name: str | None = None) -> str:
        name = name or self.new_name()
        self._lines.append(f"{name}: {expression}")
        return name

    def terminal(self, expression: str) -> str:
        """As `rule`, for an expression that is regular. It is matched as one lexeme."""
        return self.rule(expression, self.new_name().upper())

    def text(self, text: str) -> str:
        """A text of the chat template, with each marker as its own token."""
        return self._sequence(self._vocabulary.pieces(text))

    def until(self, terminal: str, delimiter: str) -> str:
        """A terminal, and then a text of the chat template.

        llguidance's lexer never goes back, so the terminal would swallow the start of a delimiter that stood apart.
        """
        pieces = self._vocabulary.pieces(delimiter)
        if isinstance(pieces[0], str):
            terminal = f"({terminal}) {one_of([pieces[0]])}"
            pieces = pieces[1:]
        return f"{self.terminal(terminal)} {self._sequence(pieces)}"

    def _sequence(self, pieces: list[str | int]) -> str:
        return " ".join(f"<[{piece}]>" if isinstance(piece, int) else one_of([piece]) for piece in pieces)


def escaped(text: str) -> str:
    """A regular expression that matches only this text."""
    return "".join(x if x.isascii() and x.isalnum() else rf"\x{{{ord(x):x}}}" for x in text)


def one_of(texts: Iterable[str]) -> str:
    return "/(?:" + "|".join(map(escaped, texts)) + ")/"


def json_of(schema: str) -> str:
    return "%json " + json.dumps(schemas.prepared(schema), ensure_ascii=False)


def json_as_in_templates(prepared: Mapping[str, Any]) -> str:
    """JSON of a schema that has been prepared, with the one spacing that a chat template's `tojson` writes."""
    options = {**prepared.get("x-guidance", {}), **TEMPLATE_SPACING}
    return "%json " + json.dumps({**prepared, "x-guidance": options}, ensure_ascii=False)


def text_without(texts: Iterable[str]) -> str:
    return f"{ANY_TEXT} & ~/(?s:.*)(?:{'|'.join(map(escaped, texts))})(?s:.*)/"


def regex(pattern: str) -> str:
    r"""The whole text matches the pattern, in which `\d`, `\w` and `\s` are ASCII."""
    return _terminal(_anchored(pattern, padding=""))


def search(pattern: str) -> str:
    """The text holds a match of the pattern, as for a schema's `pattern`."""
    return _terminal(_anchored(pattern, padding="(?s:.*)"))


def _terminal(pattern: str) -> str:
    from llguidance import regex_to_lark

    return "/(?:" + regex_to_lark(pattern, "dws") + ")/"


def _anchored(pattern: str, padding: str) -> str:
    """Drops the anchors around each branch, and pads an end that has none. Any other anchor is refused."""
    branches = []
    for pieces in _branches(pattern):
        flags = pieces[:1] if pieces and REGEX_FLAGS.fullmatch(pieces[0]) else []
        pieces = pieces[len(flags) :]
        before = after = padding
        if pieces and pieces[0] in ("^", r"\A"):
            before = ""
            pieces = pieces[1:]
        if pieces and pieces[-1] in ("$", r"\Z", r"\z"):
            after = ""
            pieces = pieces[:-1]
        if cause := next(filter(UNSUPPORTED.fullmatch, pieces), None):
            raise ValueError(f"{cause} is not implemented: leave out lookarounds, inner anchors and back-references")
        branches.append("".join([*flags, before, *pieces, after]))
    return "|".join(branches)


def _branches(pattern: str) -> list[list[str]]:
    """The characters, escapes and classes of each alternative that is outside all parentheses."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in REGEX_PIECE.findall(pattern):
        depth += _change_of_depth(piece)
        if depth < 0:
            break
        if piece == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(piece)
    if depth:
        raise ValueError("its parentheses are not balanced")
    return branches


def _change_of_depth(piece: str) -> int:
    if piece == ")":
        return -1
    return int(piece.startswith("(") and not piece.endswith(")"))
