"""Which pages of the cache each row has, and which text they hold. The host keeps this; the device gets only tables.

A page is named by a salt, a digest of the text before it, its own tokens, and the one after them, which a drafter
such as EAGLE has read too. Rows share a whole page, and copy one of which only the beginning suits them.
"""

import bisect
import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

SALT_BYTES, DIGEST_BYTES = 8, 16


@dataclass(frozen=True)
class Paging:
    """Layers that keep everything and layers that keep a window are kinds, and each kind has a pool of its own."""

    page: int  # positions
    windows: tuple[int | None, ...]
    pages: tuple[int, ...]
    snapshots: int = 0  # of recurrent states


def common_length(a: bytes | array, b: bytes | array) -> int:
    size = min(len(a), len(b))
    return int(np.append(np.asarray(memoryview(a))[:size] == np.asarray(memoryview(b))[:size], False).argmin())


class Pool:
    """A page is free, or in use, or kept for its name until it is the one that has been idle for longest."""

    def __init__(self, size: int) -> None:
        self.free = list(reversed(range(size)))  # a stack, so that no more memory is touched than is needed
        self.users = Counter[int]()
        self.kept = OrderedDict[int, None]()
        self._names: dict[int, bytes] = {}
        self._sorted: list[tuple[bytes, int]] = []

    @property
    def available(self) -> int:
        return len(self.free) + len(self.kept)

    def find(self, name: bytes) -> tuple[int, int]:
        """The longest beginning that any page's name has in common with this, and that page."""
        place = bisect.bisect(self._sorted, (name,))
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        return max(((common_length(name, other), page) for other, page in neighbours), default=(0, -1))

    def rename(self, page: int, name: bytes | None) -> None:
        if (old := self._names.pop(page, None)) is not None:
            del self._sorted[bisect.bisect_left(self._sorted, (old, page))]
        if name is not None:
            self._names[page] = name
            bisect.insort(self._sorted, (name, page))

    def take(self) -> int:
        page = self.free.pop() if self.free else next(iter(self.kept))
        self.rename(page, None)
        return self.hold(page)

    def hold(self, page: int) -> int:
        self.kept.pop(page, None)
        self.users[page] += 1
        return page

    def drop(self, page: int) -> None:
        self.users[page] -= 1
        if not self.users[page]:
            del self.users[page]
            name = self._names.get(page)
            self.rename(page, None)
            if name is not None and self.find(name)[0] < len(name):  # unless another holds the same
                self.rename(page, name)
                self.kept[page] = None
            else:
                self.free.append(page)

    def forget(self, salt: int) -> None:
        """Frees the pages of a salt that no row will have again."""
        first, last = (bisect.bisect(self._sorted, (x.to_bytes(SALT_BYTES),)) for x in (salt, salt + 1))
        for _, page in self._sorted[first:last]:
            self.rename(page, None)
            self.drop(self.hold(page))


class Lease:
    """The pages of one row. Only rows with the same `salt` find each other's."""

    def __init__(self, pools: list[Pool], paging: Paging, columns: int, tokens: Iterable[int], salt: int) -> None:
        self.pools, self.paging, self.tokens = pools, paging, array("i", tokens)
        self.table = np.full((len(pools), columns), -1, np.int32)
        self._digests = [bytes(DIGEST_BYTES)]
        self._salt, self._published, self._filled = salt.to_bytes(SALT_BYTES), 0, 0
        self._covered: list[tuple[int, int]] = []

    def match(self, limit: int, multiple: int) -> tuple[int, np.ndarray]:
        """The most positions that are cached, as a `multiple` up to `limit`, and the likest page for each column."""
        page, columns = self.paging.page, -(-limit // self.paging.page)
        found = [[pool.find(self._name(column, limit)) for column in range(columns)] for pool in self.pools]
        common, pages = np.moveaxis(np.array(found, int).reshape(len(found), columns, 2), 2, 0)
        good = (common - SALT_BYTES - DIGEST_BYTES) // self.tokens.itemsize - 1  # positions in each page
        for column in reversed(range(columns)):
            length = (column * page + int(good[:, column].min())) // multiple * multiple
            before = (good[kind, first:column] for kind, first in enumerate(self._first_columns(length)))
            if length > column * page and all((positions == page).all() for positions in before):
                return length, pages
        return 0, pages

    def share(self, length: int, pages: np.ndarray) -> None:
        """Holds the whole pages of a match."""
        for kind, first in enumerate(self._first_columns(length)):
            for column in range(first, length // self.paging.page):
                self.table[kind, column] = self.pools[kind].hold(int(pages[kind, column]))
        self._published = length

    def cover(self, start: int, end: int, goal: int = 0, spare: int = 0) -> bool:
        """Has just the pages that the tokens from `start` to `end` read and write, and up to `goal` those that stay.

        It takes none unless each pool has enough, with some to `spare`.
        """
        lasts = [-(-(end if window else max(end, goal)) // self.paging.page) for window in self.paging.windows]
        if (wanted := list(zip(self._first_columns(start), lasts, strict=True))) == self._covered:
            return True
        missing, self._covered = [], []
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

    def publish(self, length: int, *, whole_pages: bool = False) -> None:
        """Lets other rows find the first `length` positions, which every cache holds for good."""
        self._filled = length = min(length, len(self.tokens) - 1)
        if (length := length - whole_pages * (length % self.paging.page)) <= self._published:
            return
        for column in range(self._published // self.paging.page, -(-length // self.paging.page)):
            for pool, page in zip(self.pools, self.table[:, column].tolist(), strict=True):
                if page >= 0:
                    pool.rename(page, self._name(column, length))
        self._published = length

    def release(self) -> None:
        """From the end, since a page is of no use once an earlier one has gone."""
        self.publish(self._filled)
        for kind, pages in enumerate(self.table):
            self._drop(kind, np.flatnonzero(pages >= 0)[::-1])

    def name(self, length: int) -> bytes:
        """Of the first `length` positions."""
        return self._name((length - 1) // self.paging.page, length)

    def _drop(self, kind: int, columns: np.ndarray) -> None:
        for page in self.table[kind, columns].tolist():
            self.pools[kind].drop(page)
        self.table[kind, columns] = -1

    def _first_columns(self, position: int) -> list[int]:
        """Of each kind, the first that a token at this position sees."""
        return [max(0, position - window + 1) // self.paging.page if window else 0 for window in self.paging.windows]

    def _name(self, column: int, length: int) -> bytes:
        page = self.paging.page
        for known in range(len(self._digests) - 1, column):
            text = self._digests[-1] + self.tokens[known * page : (known + 1) * page].tobytes()
            self._digests.append(hashlib.blake2b(text, digest_size=DIGEST_BYTES).digest())
        own = self.tokens[column * page : min((column + 1) * page, length) + 1]
        return self._salt + self._digests[column] + own.tobytes()
