"""Copies of recurrent states. A hybrid model can go on from a cached prefix only where it has one."""

from collections import OrderedDict

from jspec.engine.device import RecurrentState
from jspec.engine.pages import Name, PageTable


class Snapshots:
    """Keeps the `most` that were used last. Each belongs to a shard of the rows, and to a text up to a position."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._kept = OrderedDict[tuple[int, Name], RecurrentState]()

    def find(self, shard: int, pages: PageTable, limit: int) -> tuple[int, RecurrentState | None]:
        """The last position of a row's text, up to `limit`, that has one."""
        positions = {name.tokens - 1 for _, name in self._kept if name.tokens - 1 <= limit}
        for position in sorted(positions, reverse=True):
            key = _key(shard, pages, position)
            if key in self._kept:
                self._kept.move_to_end(key)
                return position, self._kept[key]
        return 0, None

    def keep(self, shard: int, pages: PageTable, position: int, state: RecurrentState) -> None:
        self.drop(shard, pages, position)
        if len(self._kept) == self.most:
            self._kept.popitem(last=False)
        self._kept[_key(shard, pages, position)] = state

    def drop(self, shard: int, pages: PageTable, position: int) -> None:
        self._kept.pop(_key(shard, pages, position), None)


def _key(shard: int, pages: PageTable, position: int) -> tuple[int, Name]:
    return shard, pages.name(position + 1)
