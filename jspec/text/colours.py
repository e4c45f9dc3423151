"""Text coloured by where each token came from, for a notebook and for a terminal. The text itself is never trusted."""

import html
import re
from collections.abc import Sequence
from typing import Literal

Kind = Literal["accepted", "corrected", "bonus", "plain"]
Span = tuple[str, Kind]

# For HTML and for a terminal. These three stay apart under the common kinds of colour blindness.
COLOURS = {"accepted": ("#009e73", 32), "corrected": ("#d55e00", 31), "bonus": ("#0072b2", 34)}
LEGEND: list[Span] = [
    ("accepted from the draft", "accepted"),
    ("  ", "plain"),
    ("corrected by the model", "corrected"),
    ("  ", "plain"),
    ("bonus after a whole draft", "bonus"),
    ("  not drafted", "plain"),
]


def printable(text: str) -> str:
    """Replaces control characters, with which a model or a file could take over a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text.replace("\r", ""))


def as_ansi(spans: Sequence[Span]) -> str:
    return "".join(
        f"\x1b[{COLOURS[kind][1]}m{printable(text)}\x1b[0m" if kind in COLOURS else printable(text)
        for text, kind in spans
    )


def as_html(spans: Sequence[Span]) -> str:
    """In a `pre`, where a notebook does not look for formulas."""

    def marked(text: str, kind: Kind) -> str:
        safe = html.escape(printable(text))
        return f'<span style="background:{COLOURS[kind][0]}55">{safe}</span>' if kind in COLOURS else safe

    return f'<pre style="white-space:pre-wrap">{"".join(marked(*span) for span in spans)}</pre>'
