"""Which pages of the cache each row has, and which text they hold. The host keeps this; the device gets only tables.

A row reuses what another has cached in three cases: for a whole page, for the whole of the other's prompt, and for the
whole of its prompt and answer. If any common prefix were reused, `cached_tokens` and the delay would tell a caller
whether it had guessed the next token of another caller's text.

A text is named by a salt and a digest of its tokens. A text of n tokens vouches for only n - 1 positions, because a
drafter such as EAGLE reads one token ahead. Rows share a whole page, and copy one that they can use only in part.
"""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

DIGEST_BYTES = 16


@dataclass(frozen=True)
class Paging:
    """Layers that keep everything and layers that keep a window are kinds, and each kind has a pool of its own."""

    page: int  # positions
    windows: tuple[int | None, ...]
    pages: tuple[int, ...]
    snapshots: int = 0  # of recurrent states


class Name(NamedTuple):
    """Identifies the first `tokens` tokens of a text. Rows with different salts never find each other's."""

    salt: bytes
    tokens: int
    digest: bytes


class Prefix(NamedTuple):
    """A text's first `length` positions are cached, and `page` holds the last of them."""

    length: int
    page: int


def reusable_length(tokens: Sequence[int], earlier_prompt: Sequence[int], page: int) -> int:
    """How many positions of `tokens` can be reused once `earlier_prompt` is cached."""
    size = min(len(tokens), len(earlier_prompt))
    differences = np.flatnonzero(np.asarray(tokens[:size]) != np.asarray(earlier_prompt[:size]))
    common = int(differences[0]) if len(differences) else size
    if common == len(earlier_prompt):
        return common - 1
    return max(0, common - 1) // page * page


class Pool:
    """A page is free, or in use, or kept for its names until it is the one that has been idle for longest."""

    def __init__(self, size: int) -> None:
        self.free = list(reversed(range(size)))  # a stack, so that no more memory is touched than is needed
        self.users = Counter[int]()
        self.kept = OrderedDict[int, None]()
        self.prefixes: dict[Name, Prefix] = {}
        self.text_lengths = Counter[int]()  # of the names, so that a lookup tries no others
        self._names: dict[int, set[Name]] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.kept)

    def publish(self, name: Name, prefix: Prefix) -> None:
        """Lets rows find a page by a name. It takes the name over from a page that holds no more of the text."""
        if (old := self.prefixes.get(name)) is not None:
            if old.length > prefix.length:
                return
            self._withdraw(name)
        self.prefixes[name] = prefix
        self.text_lengths[name.tokens] += 1
        self._names.setdefault(prefix.page, set()).add(name)

    def take(self) -> int:
        """Holds a page that nobody uses, and evicts one if none is free."""
        if not self.free:
            self._evict(next(iter(self.kept)))
        return self.hold(self.free.pop())

    def hold(self, page: int) -> int:
        self.kept.pop(page, None)
        self.users[page] += 1
        return page

    def drop(self, page: int) -> None:
        self.users[page] -= 1
        if self.users[page]:
            return
        del self.users[page]
        if page in self._names:
            self.kept[page] = None
        else:
            self.free.append(page)

    def forget(self, salt: bytes) -> None:
        """Frees the pages of a salt that no row will have again."""
        for name in [name for name in self.prefixes if name.salt == salt]:
            self._withdraw(name)

    def _evict(self, page: int) -> None:
        for name in list(self._names[page]):
            self._withdraw(name)

    def _withdraw(self, name: Name) -> None:
        """Removes a name. An idle page becomes free when it loses its last."""
        page = self.prefixes.pop(name).page
        self.text_lengths[name.tokens] -= 1
        if not self.text_lengths[name.tokens]:
            del self.text_lengths[name.tokens]
        self._names[page].remove(name)
        if self._names[page]:
            return
        del self._names[page]
        if page in self.kept:
            del self.kept[page]
            self.free.append(page)


class PageTable:
    """The pages of one row. `tokens` is its sequence's own array, which grows with the answer."""

    def __init__(
        self, pools: list[Pool], paging: Paging, columns: int, tokens: array, prompt_length: int, salt: bytes
    ) -> None:
        self.pools = pools
        self.paging = paging
        self.tokens = tokens
        self.table = np.full((len(pools), columns), -1, np.int32)
        self._prompt_tokens = prompt_length
        self._salt = salt
        self._page_digests = [b""]  # of the text before each page
        self._cached = 0  # positions that every cache holds for good
        self._published_pages = 0
        self._published_prompt = False
        self._covered: list[tuple[int, int]] = []

    def match(self, limit: int, multiple: int) -> tuple[int, np.ndarray]:
        """The most positions that can be reused, as a `multiple` up to `limit`, and a page for each kind and column."""
        page = self.paging.page
        ends, pages = self._cached_columns()
        whole = ends == page * np.arange(1, ends.shape[1] + 1)
        for column in reversed(range(-(-limit // page))):
            length = min(int(ends[:, column].min()), limit) // multiple * multiple
            if length <= column * page:
                continue
            if all(whole[kind, first:column].all() for kind, first in enumerate(self._first_columns(length))):
                return length, pages
        return 0, pages

    def share(self, length: int, pages: np.ndarray) -> None:
        """Holds the whole pages of a match."""
        self._published_pages = length // self.paging.page
        for kind, first in enumerate(self._first_columns(length)):
            for column in range(first, self._published_pages):
                self.table[kind, column] = self.pools[kind].hold(int(pages[kind, column]))

    def cover(self, start: int, end: int, goal: int = 0, spare: int = 0) -> bool:
        """Has just the pages that the tokens from `start` to `end` read and write, and up to `goal` those that stay.

        It takes none unless each pool has enough, with some to `spare`.
        """
        lasts = [-(-(end if window else max(end, goal)) // self.paging.page) for window in self.paging.windows]
        wanted = list(zip(self._first_columns(start), lasts, strict=True))
        if wanted == self._covered:
            return True
        self._covered = []
        missing = []
        for kind, (first, last) in enumerate(wanted):
            held = np.flatnonzero(self.table[kind] >= 0)
            self._drop(kind, held[(held < first) | (held >= last)])
            missing.append(first + np.flatnonzero(self.table[kind, first:last] < 0))
        if any(len(columns) + spare > pool.available for pool, columns in zip(self.pools, missing, strict=True)):
            return False
        for kind, columns in enumerate(missing):
            self.table[kind, columns] = [self.pools[kind].take() for _ in columns]
        self._covered = wanted
        return True

    def publish(self, length: int) -> None:
        """Notes that every cache holds `length` positions for good, and lets other rows find what they may reuse."""
        page = self.paging.page
        self._cached = min(int(length), len(self.tokens) - 1)
        while (end := (self._published_pages + 1) * page) <= self._cached:
            self._publish_text(end + 1, end)
            self._published_pages += 1
        if not self._published_prompt and self._cached >= self._prompt_tokens - 1:
            self._publish_text(self._prompt_tokens, self._prompt_tokens - 1)
            self._published_prompt = True

    def release(self) -> None:
        """Publishes the whole conversation, and gives up the pages."""
        if self._cached > self._published_pages * self.paging.page:
            self._publish_text(len(self.tokens), self._cached)
        for kind, pages in enumerate(self.table):
            # From the end, since a page is of no use once an earlier one has been evicted.
            self._drop(kind, np.flatnonzero(pages >= 0)[::-1])

    def name(self, tokens: int) -> Name:
        """The name of the first `tokens` tokens."""
        page = self.paging.page
        column = (tokens - 1) // page
        for known in range(len(self._page_digests) - 1, column):
            self._page_digests.append(self._digest(known, (known + 1) * page))
        return Name(self._salt, tokens, self._digest(column, tokens))

    def _digest(self, column: int, end: int) -> bytes:
        own = self.tokens[column * self.paging.page : end]
        return hashlib.blake2b(self._page_digests[column] + own.tobytes(), digest_size=DIGEST_BYTES).digest()

    def _cached_columns(self) -> tuple[np.ndarray, np.ndarray]:
        """For each kind and column: the position up to which a published page holds this row's text, and that page."""
        shape = len(self.pools), -(-len(self.tokens) // self.paging.page)
        ends = np.zeros(shape, int)
        pages = np.full(shape, -1)
        for kind, pool in enumerate(self.pools):
            names = [self.name(tokens) for tokens in pool.text_lengths if tokens <= len(self.tokens)]
            found = [pool.prefixes[name] for name in names if name in pool.prefixes]
            for length, page in sorted(found):  # so that the longest in a column comes last
                column = (length - 1) // self.paging.page
                ends[kind, column] = length
                pages[kind, column] = page
        return ends, pages

    def _publish_text(self, tokens: int, length: int) -> None:
        """Says that the first `length` positions are cached to whoever has the same first `tokens` tokens."""
        if not length:
            return
        name = self.name(tokens)
        pages = self.table[:, (length - 1) // self.paging.page].tolist()
        for pool, page in zip(self.pools, pages, strict=True):
            if page >= 0:  # a window may have left it behind
                pool.publish(name, Prefix(length, page))

    def _drop(self, kind: int, columns: np.ndarray) -> None:
        for page in self.table[kind, columns].tolist():
            self.pools[kind].drop(page)
        self.table[kind, columns] = -1

    def _first_columns(self, position: int) -> list[int]:
        """Of each kind, the first that a token at this position sees."""
        return [max(0, position - window + 1) // self.paging.page if window else 0 for window in self.paging.windows]
