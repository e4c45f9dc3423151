"""Turns a growing list of tokens into text that will never have to be taken back."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\ufffd"


class Transcript:
    """`preceding` tokens give context only: many tokenizers drop the space that starts a text."""

    def __init__(
        self, decode: Callable[[list[int]], str], stops: Sequence[str] = (), preceding: Sequence[int] = ()
    ) -> None:
        self._decode, self._stops = decode, stops
        self._context = [] if decode(list(preceding)).endswith(INCOMPLETE) else list(preceding)
        self._pending: list[int] = []  # tokens that end within a character
        self._settled = ""
        self._given = 0
        self.text = ""
        self.count = 0  # how many were taken: through the one that completed a stop string
        self.stopped = False

    def extend(self, tokens: list[int]) -> None:
        # One at a time when looking for stop strings, to know which token completed one.
        for group in [[token] for token in tokens] if self._stops else [tokens]:
            if group and not self.stopped:
                self._add(group)

    def _add(self, tokens: list[int]) -> None:
        searched = max(0, len(self._settled) - max(map(len, self._stops), default=0))
        self.count += len(tokens)
        self._pending += tokens
        new = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        self.text = self._settled + new
        if new and not new.endswith(INCOMPLETE):
            self._settled, self._context, self._pending = self.text, self._pending, []
        if found := [at for stop in self._stops if (at := self.text.find(stop, searched)) >= 0]:
            self.text, self.stopped = self.text[: min(found)], True

    def take(self, final: bool) -> str:
        """The text that is new since the last call, less any ending that may yet turn out to begin a stop string."""
        safe = self.text if final or self.stopped else self.text.rstrip(INCOMPLETE)
        if not (final or self.stopped):
            held = [n for stop in self._stops for n in range(1, len(stop)) if safe.endswith(stop[:n])]
            safe = safe[: len(safe) - max(held, default=0)]
        piece, self._given = safe[self._given :], max(self._given, len(safe))
        return piece
