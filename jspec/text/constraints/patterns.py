"""Regular expressions, and their automata over bytes."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

MOST_STATES, MOST_SECONDS = 8192, 5
TOO_LARGE = "it is too large ({}): use fewer or smaller bounded repeats, such as {{n}}, maxLength and maxItems"
# Over all of Unicode, these would take hundreds of states each.
ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", r"\s": r"[ \t\n\r\f\v]"}
PIECE = re.compile(
    r"\\[pPx]\{[^}]*\}|\\x..|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|\(\?[a-z]+\)|\(\?<?[=!]|.", re.DOTALL
)
UNSUPPORTED = re.compile(r"[$^]|\\[AZzbB1-9]|\(\?<?[=!]")


def literal(text: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)


def in_ascii(pattern: str) -> str:
    return re.sub(r"\\.", lambda escape: ASCII.get(escape[0], escape[0]), pattern)


def pieces(pattern: str) -> list[str]:
    """Its characters, escapes and classes. The whole text must match, so the anchors around a branch are dropped."""
    found, kept = PIECE.findall(pattern), list[str]()
    depths = [0, *itertools.accumulate((x == "(" or x[:2] == "(?") - (x[0] in "()" and x[-1] == ")") for x in found)]
    for piece, before, after, depth in zip(found, ["|", *found], [*found[1:], "|"], depths, strict=False):
        starts = piece in ("^", r"\A") and (before == "|" or before.startswith("(?"))
        if depth or not (starts or (piece in ("$", r"\Z", r"\z") and after == "|")):
            kept.append(piece)
    if cause := next(filter(UNSUPPORTED.fullmatch, kept), None):
        raise ValueError(f"{cause} is not implemented: leave out lookarounds, inner anchors and back-references")
    if min(depths) or depths[-1]:
        raise ValueError("its parentheses are not balanced")
    return kept


def over_bytes(pattern: str) -> tuple[np.ndarray, np.ndarray]:
    """Each state's next for each byte, or -1, and whether the text may end there. The first state is the start.

    The compiler is a process of its own, since a small pattern can take it hours and nothing else could stop it.
    """
    command = [sys.executable, "-P", str(Path(__file__).with_name("compiler.py")), str(MOST_STATES)]
    try:
        given = json.dumps(in_ascii(pattern))
        done = subprocess.run(command, input=given, capture_output=True, text=True, timeout=MOST_SECONDS)
    except subprocess.TimeoutExpired:
        raise ValueError(TOO_LARGE.format(f"it takes over {MOST_SECONDS} seconds to compile")) from None
    if done.returncode:
        raise ValueError("".join(done.stderr.splitlines()[-1:]) or TOO_LARGE.format("its compiler was killed"))
    states, _, tables = done.stdout.partition("\n")
    if not tables:
        raise ValueError(TOO_LARGE.format(f"it has {int(states):,} states, and the limit is {MOST_STATES:,}"))
    moves, complete = json.loads(tables)
    return np.array(moves, np.int16), np.array(complete)
