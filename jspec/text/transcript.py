"""Turns a growing list of tokens into text that will never have to be taken back."""

from collections.abc import Callable, Iterator, Mapping, Sequence

INCOMPLETE = "\ufffd"
PRECEDING_TOKENS = 16  # of a prompt, among which some whole text is looked for


class Transcript:
    """`preceding` tokens give context only: many tokenizers drop the space that starts a text.

    `hidden` are the special tokens that a stop string names, with their texts, which `decode` leaves out.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stops: Sequence[str] = (),
        preceding: Sequence[int] = (),
        hidden: Mapping[int, str] | None = None,
    ) -> None:
        self._decode, self._stops, self._hidden = decode, stops, hidden or {}
        self._longest = max(map(len, stops), default=0)
        self._preceding = self._whole_text_in(list(preceding[-PRECEDING_TOKENS:]))
        self._pending: list[int] = []  # tokens that end within a character
        self._unshown: dict[int, str] = {}  # by the place in `text` that they stand before
        self._settled = ""
        self._given = 0
        self.text = ""
        self.count = 0  # how many were taken: through the one that completed a stop string
        self.stopped = False

    def _whole_text_in(self, tokens: list[int]) -> list[int]:
        runs = (tokens[max(0, end - size) : end] for end in range(len(tokens), 0, -1) for size in range(1, 5))
        return next((run for run in runs if (text := self._decode(run)) and INCOMPLETE not in text), [])

    def extend(self, tokens: list[int]) -> None:
        # One at a time to know which token completed a stop string, and since one bad byte can spoil a run of them.
        apart = self._stops or INCOMPLETE in self._following(self._pending + tokens)
        for group in [[token] for token in tokens] if apart else [tokens]:
            if group and not self.stopped:
                self._add(group)

    def _following(self, tokens: list[int]) -> str:
        before, both = self._decode(self._preceding), self._decode(self._preceding + tokens)
        spoilt = not both.startswith(before) and INCOMPLETE in both
        return self._decode(tokens) if spoilt else both[len(before) :]

    def _add(self, tokens: list[int]) -> None:
        searched = len(self._settled)
        self.count += len(tokens)
        if self._stops and tokens[0] in self._hidden:
            self._unshown[len(self.text)] = self._unshown.get(len(self.text), "") + self._hidden[tokens[0]]
        self._pending += tokens
        new = self._following(self._pending)
        self.text = self._settled + new
        if new and not new.endswith(INCOMPLETE):
            self._settled, self._preceding, self._pending = self.text, self._pending, []
        endings = self._endings(self.text, searched)
        if found := [places[text.index(stop)] for text, places in endings for stop in self._stops if stop in text]:
            self.text, self.stopped = self.text[: min(found)], True

    def _endings(self, text: str, after: int) -> Iterator[tuple[str, Sequence[int]]]:
        """What a stop that ends past `after` can lie in, without the special tokens and with them, and its places."""
        if self._stops:
            start = max(0, after - self._longest)
            yield text[start:], range(start, len(text))
            pieces = {at: self._unshown.get(at, "") + text[at : at + 1] for at in range(start, len(text) + 1)}
            yield "".join(pieces.values()), [at for at, piece in pieces.items() for _ in piece]

    def take(self, final: bool) -> str:
        """The text that is new since the last call, less any ending that may yet turn out to begin a stop string."""
        safe = self.text
        if not (final or self.stopped):
            safe, starts = safe.rstrip(INCOMPLETE), [stop[:n] for stop in self._stops for n in range(1, len(stop))]
            endings = self._endings(safe, len(safe))
            held = [places[-len(x)] for text, places in endings for x in starts if text.endswith(x)]
            safe = safe[: min(held, default=len(safe))]
        piece, self._given = safe[self._given :], max(self._given, len(safe))
        return piece
