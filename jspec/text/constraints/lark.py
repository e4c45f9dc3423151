"""Expressions in llguidance's dialect of Lark, for a regular expression, a list of choices and a schema."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping

from jspec.text.constraints import schemas

REGEX_PIECE = re.compile(
    r"\\[pPx]\{[^}]*\}|\\x..|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|\(\?[a-z]+\)|\(\?<?[=!]|.", re.DOTALL
)
UNSUPPORTED = re.compile(r"[$^]|\\[AZzbB1-9]|\(\?<?[=!]")


def escaped(text: str) -> str:
    """A regular expression that matches only this text."""
    return "".join(x if x.isascii() and x.isalnum() else rf"\x{{{ord(x):x}}}" for x in text)


def one_of(texts: Iterable[str]) -> str:
    return "/(?:" + "|".join(map(escaped, texts)) + ")/"


def json_of(schema: Mapping[str, object] | bool | str) -> str:
    return "%json " + json.dumps(schemas.prepared(schema), ensure_ascii=False)


def regex(pattern: str) -> str:
    r"""The whole text matches the pattern, in which `\d`, `\w` and `\s` are ASCII."""
    from llguidance import regex_to_lark

    return "/(?:" + regex_to_lark(_without_anchors(pattern), "dws") + ")/"


def _without_anchors(pattern: str) -> str:
    """The whole text must match, so the anchors around a branch say nothing. Any other is refused."""
    pieces = REGEX_PIECE.findall(pattern)
    depths = [0, *itertools.accumulate(map(_change_of_depth, pieces))]
    kept = []
    for piece, before, after, depth in zip(pieces, ["|", *pieces], [*pieces[1:], "|"], depths, strict=False):
        starts_branch = piece in ("^", r"\A") and (before == "|" or before.startswith("(?"))
        ends_branch = piece in ("$", r"\Z", r"\z") and after == "|"
        if depth or not (starts_branch or ends_branch):
            kept.append(piece)
    if cause := next(filter(UNSUPPORTED.fullmatch, kept), None):
        raise ValueError(f"{cause} is not implemented: leave out lookarounds, inner anchors and back-references")
    if min(depths) or depths[-1]:
        raise ValueError("its parentheses are not balanced")
    return "".join(kept)


def _change_of_depth(piece: str) -> int:
    if piece == ")":
        return -1
    return int(piece.startswith("(") and not piece.endswith(")"))
