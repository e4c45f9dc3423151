"""The values of a JSON file, read a piece at a time: a sequence of them, or the items of one array.

`json` parses each value. ijson cannot stand in for arrays: it refuses the `NaN` that Python and pandas write, and it
turns half of a surrogate pair into `?` without an error.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from jspec.runtime.validation import check_nesting, too_deep
from jspec.text.records import is_one_prompt

BLOCK = 1 << 20  # characters of a read
LONGEST = 1 << 28  # characters of a record
DECODER = json.JSONDecoder()


class Repeated(NamedTuple):
    """A value in which a key has two different values, of which `json` keeps only the last."""

    value: Any
    key: str


def is_cut_short(error: Exception, text: str) -> bool:
    """Whether more text might mend it. No token of JSON spans lines."""
    return isinstance(error, json.JSONDecodeError) and text.find("\n", error.pos) < 0


class Window:
    """The part of a file that has been read and not yet taken."""

    def __init__(self, head: str, stream: TextIO, path: str) -> None:
        self.text = head
        self.at = 0
        self.line = 1
        self._stream = stream
        self._path = path
        self._decoder = json.JSONDecoder(object_pairs_hook=self._mapping)
        self._repeated_key: str | None = None

    def _mapping(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            for key, value in pairs:
                if value is not mapping[key] and value != mapping[key]:
                    self._repeated_key = key
        return mapping

    @property
    def where(self) -> str:
        return f"{self._path}, line {self.line}"

    def more(self) -> bool:
        """Reads on, and returns whether the file had more."""
        if (held := len(self.text) - self.at) > LONGEST:
            raise OverflowError(f"{self.where}: this record is over the limit of {LONGEST:,} characters")
        if new := self._stream.read(max(BLOCK, held)):
            self.text = self.text[self.at :] + new
            self.at = 0
        return bool(new)

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def find(self, pattern: str) -> str:
        """Moves to the next match, and gives its first character, or nothing at the end of the file."""
        while not (found := re.compile(pattern).search(self.text, self.at)):
            self.move(max(self.at, len(self.text) - 1))
            if not self.more():
                self.move(len(self.text))
                return ""
        self.move(found.start())
        return found[0][0]

    def take(self) -> Any:
        """Returns the value that begins here, and moves past it."""
        while True:
            self._repeated_key = None
            try:
                value, end = self._decoder.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                if is_cut_short(error, self.text) and self.more():
                    continue
                # A record that is cut short is only noticed on the line after it.
                is_unclosed = self.text.startswith("{", self.at) and error.colno == 1
                line = self.line
                if not is_unclosed:
                    line += self.text.count("\n", self.at, error.pos)
                raise ValueError(f"{self._path}, line {line}: this is not valid JSON ({error.msg})") from None
            except RecursionError:
                raise too_deep(self.where) from None
            check_nesting(self.where, value)
            self.move(end)
            if self._repeated_key is not None:
                return Repeated(value, self._repeated_key)
            return value


def values(head: str, stream: TextIO, path: str, whole: bool, has_chats: bool) -> Iterator[tuple[str, Any]]:
    """Each with its place. A faulty one is a `ValueError`, but after a fault in an array nothing can be read.

    `head` is the start of the file, which may be the `whole` of it.
    If it `has_chats`, an array of messages is one value.
    """
    window = Window(head, stream, path)
    try:
        yield from _items(window) if _is_array(head, whole, has_chats) else _sequence(window)
    except OverflowError as error:
        raise ValueError(str(error)) from None


def _is_array(head: str, whole: bool, has_chats: bool) -> bool:
    if not (head := head.lstrip()).startswith("["):
        return False
    try:
        first, end = DECODER.raw_decode(head)
    except (ValueError, RecursionError) as error:
        return not whole and is_cut_short(error, head)
    return not head[end:].strip() and not (has_chats and is_one_prompt(first))


def _items(window: Window) -> Iterator[tuple[str, Any]]:
    window.find(r"\[")
    window.move(window.at + 1)
    while window.find(r"[^\s,]") != "]":
        yield window.where, window.take()
    window.move(window.at + 1)
    if window.find(r"\S"):
        raise ValueError(f"{window.where}: there is more after the array of prompts")


def _sequence(window: Window) -> Iterator[tuple[str, Any]]:
    while first := window.find(r"\S"):
        where = window.where
        try:
            value = window.take()
        except ValueError as error:
            spread = re.compile(r"[\[{][ \t]*\n").match(window.text, window.at)  # over lines, which are indented
            if first == "[" and spread:
                raise
            value = error
            window.find(r"\n[^\s\]}]" if spread else r"\n")
        yield where, value
