"""How many rows and pages the devices have room for, worked out from shapes before anything is allocated."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from rich.filesize import decimal

from jspec.decoding.control import Needs
from jspec.decoding.drafter import Drafter
from jspec.decoding.prefill import chunk_size, spare_slots
from jspec.decoding.state import State
from jspec.models.cache import caches, map_caches
from jspec.models.states import States
from jspec.models.transformer import Transformer
from jspec.models.unlike import parts_of
from jspec.parallel import hosts
from jspec.parallel.mesh import Placement
from jspec.runtime import host_memory
from jspec.serving import programs
from jspec.serving.constraints import tables_for
from jspec.serving.jobs import IDLE, Job, Sizes, bucket, needs_of
from jspec.serving.pages import Paging

PAGE = {"cpu": 64, "gpu": 64, "tpu": 256}  # positions on each context shard: a tile of the attention kernel
LOGIT_COPIES = 4  # the target's and the drafter's, each before and after the row's settings
SMALLEST_BUCKET, ROOMY_SLOTS, ROOMY_BYTES = 256, 8192, 1 << 20
EXACT_ROWS = 16  # on each shard; more are rounded up, so that few sizes are compiled
POOL_SHARE, CPU_POOL_SHARE = 0.7, 0.3  # of the memory that the weights leave, which on a CPU has other users
ROWS_SHARE = 0.5  # of what the pool leaves; the rest is for the compiler and for what this estimate leaves out
SNAPSHOT_SHARE, FEWEST_SNAPSHOTS, MOST_SNAPSHOTS = 0.25, 4, 256  # the share is of the pages' bytes


class DoesNotFit(ValueError):
    """A request needs more memory than a device has."""


def free_bytes(placement: Placement) -> int | None:
    """On one device, if it can tell. Simulated devices share the host's."""
    devices = placement.mesh.local_devices
    if devices[0].platform == "cpu":
        free = host_memory.free_bytes() // len(devices)
    else:
        reports = [device.memory_stats() or {} for device in devices]
        free = min(report.get("bytes_limit", 0) - report.get("bytes_in_use", 0) for report in reports)
    return _agreed(max(0, free)) or None


def _agreed(size: int) -> int:
    """In whole megabytes, which an int32 holds."""
    return int(hosts.agree(np.int32(size >> 20))) << 20


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))


class Capacity:
    """Chooses `Sizes`. Every count of bytes is for one device, and every count of pages for one shard of the rows."""

    def __init__(
        self, target: Transformer, drafter: Drafter, batch_size: int | None = None, cache_tokens: int | None = None
    ) -> None:
        self.target, self.drafter, self.batch_size, self.cache_tokens = target, drafter, batch_size, cache_tokens
        self.placement = placement = target.placement
        self.page = PAGE[placement.device.platform] * placement.size("context")
        self._outlines: dict[tuple, State] = {}
        self._tokens = 0  # of the pool
        self._free: int | None = None  # beside it

    @property
    def most_rows(self) -> int:
        """Beyond the default a pass is bound by arithmetic, and more rows only leave more of them idle at the end."""
        default = 16 if self.placement.device.platform == "cpu" else 256
        return -(-self.batch_size // self.placement.row_shards) if self.batch_size else default

    @functools.cached_property
    def windows(self) -> tuple[int | None, ...]:
        windows = self.target.config.windows
        whole = None in windows or bool(caches(self._state(self.page).memory))
        return (None,) * whole + (max(filter(None, windows)),) if any(windows) else (None,)

    @functools.cached_property
    def resumes(self) -> bool:
        """Whether the drafter needs nothing of a cached prefix but its pages."""
        return self.drafter.resumes or not jax.tree.leaves(map_caches(lambda _: None, self._state(self.page).memory))  # type: ignore[arg-type, return-value]

    @functools.cached_property
    def page_bytes(self) -> np.ndarray:
        """For the target and the drafter, of a page of each kind."""

        def of_kind(kind: int) -> list[int]:
            paging = Paging(self.page, self.windows, tuple(int(x == kind) for x in range(len(self.windows))))
            state = self._state(self.page, paging)
            return [
                _bytes([x.entries for x in caches(part) if kind in x.kinds]) for part in (state.cache, state.memory)
            ]

        return np.transpose([of_kind(kind) for kind in range(len(self.windows))])

    @functools.cached_property
    def state_bytes(self) -> int:
        """Of one row's recurrent layers."""
        return _bytes([part for part in parts_of(self._state(self.page).cache) if isinstance(part, States)])

    def paging(self, tokens: int) -> Paging:
        """Room for `tokens`, and for the ragged ends of one row. Windows need no more than all rows can see."""
        ends = -(-spare_slots(self.target, self.drafter) // self.page) + 1
        ahead = max(chunk_size(self.target), programs.REPORTED) + 2 * self.page
        most = [tokens if window is None else min(tokens, self.most_rows * (window + ahead)) for window in self.windows]
        pages = tuple(-(-count // self.page) + ends for count in most)
        if not self.target.config.recurrent or not self.state_bytes:
            return Paging(self.page, self.windows, pages)
        snapshots = int(SNAPSHOT_SHARE * self.page_bytes.sum(0) @ pages) // self.state_bytes
        return Paging(self.page, self.windows, pages, max(FEWEST_SNAPSHOTS, min(snapshots, MOST_SNAPSHOTS)))

    def pool_bytes(self, tokens: int) -> int:
        paging = self.paging(tokens)
        return int(self.page_bytes.sum(0) @ paging.pages) + paging.snapshots * self.state_bytes

    def row_bytes(self, slots: int) -> int:
        own = _bytes(map_caches(lambda cache: cache.length, self._state(slots)))  # type: ignore[arg-type, return-value]
        return own + LOGIT_COPIES * 4 * self.drafter.nodes * self.target.config.vocab

    def sizes(self, jobs: Collection[Job], *, growing: bool = False, refuse: bool = False) -> Sizes:
        """For decoding these together, and more like them if the batch is `growing`.

        A row that cannot fit is an error. Too many are cut down, unless it should `refuse` a `batch_size` for that.
        """
        shards, longest = self.placement.row_shards, max(job.max_length for job in jobs)
        paging, spare = self.paging(self._pool_tokens(longest)), spare_slots(self.target, self.drafter)
        # Room for much longer rows, which then compile nothing, unless a drafter's own arrays make that dear.
        slots, roomy = bucket(longest, SMALLEST_BUCKET), bucket(min(self.target.config.max_positions, ROOMY_SLOTS), 1)
        if roomy > slots and self.row_bytes(roomy + spare) - self.row_bytes(slots + spare) < ROOMY_BYTES:
            slots = roomy
        each = -(-len(jobs) // shards)
        exact = each <= EXACT_ROWS and not growing and not self.placement.backend.is_native
        each = self._rows_that_fit(min(self.most_rows, each if exact else bucket(each, 1)), slots + spare, refuse)
        stops, biases = max(len(job.stop_tokens) for job in jobs), max(len(job.biases) for job in jobs)
        lists = bucket(stops, 16), biases and bucket(biases, 16)
        top = max(job.top or job.reports_sampled for job in jobs)
        top, needs = top and min(bucket(top, 1), self.target.config.vocab), self.provided(needs_of(jobs))
        return Sizes(each * shards, slots + spare, *lists, paging, needs, top, tables_for(jobs), self.drafter.recalls)

    def provided(self, needs: Needs) -> Needs:
        """A branch skips what no row asks for, so one program serves all. A TPU still saves a draft's logits."""
        if not self.placement.branching:
            return needs
        return Needs(
            rejection=needs.rejection or not self.drafter.draft_tokens or self.placement.device.platform == "cpu"
        )

    def _state(self, *sizes: Any) -> State:
        if sizes not in self._outlines:
            self._outlines[sizes] = _outline(self.target, self.drafter, *sizes)
        return self._outlines[sizes]

    def _pool_tokens(self, longest: int) -> int:
        """It is chosen once, and again only for a row that it cannot hold."""
        needed = min(longest, self.windows[0] or longest)
        if self.cache_tokens is not None and needed > self.cache_tokens:
            raise DoesNotFit(
                f"a prompt and its answer may take {needed} tokens, over cache_tokens={self.cache_tokens}: "
                "raise that, or lower max_new_tokens"
            )
        if self._tokens and needed <= self._tokens:
            return self._tokens
        free, placement = free_bytes(self.placement), self.placement
        eager = not placement.backend.is_native  # natively, a page takes memory only once it is written
        if free and self._tokens and eager:  # the old pool will go
            free += self.pool_bytes(self._tokens)
        budget = POOL_SHARE * (free or np.inf)
        tokens = bucket(self.most_rows * min(self.target.config.max_positions, ROOMY_SLOTS), 1)
        if placement.device.platform == "cpu":  # not by what is free, which would vary, and with it the programs
            left = host_memory.total_bytes() - _bytes((self.target, self.drafter))
            budget = CPU_POOL_SHARE * _agreed(left // len(placement.mesh.local_devices))
            tokens = min(tokens, ROOMY_SLOTS) if eager else tokens
        while tokens > needed and self.pool_bytes(tokens) > budget:
            tokens //= 2
        tokens = self.cache_tokens or max(tokens, bucket(needed, SMALLEST_BUCKET))
        size = self.pool_bytes(tokens if eager or self.cache_tokens else needed)
        if free is not None and size > free:
            option = "cache_tokens" if self.cache_tokens else "max_new_tokens or max_length"
            raise DoesNotFit(
                f"a cache of {self.cache_tokens or needed} tokens takes {decimal(size)} on each device, and "
                f"{decimal(free)} is free: lower {option}"
            )
        self._tokens, self._free = tokens, free and free - size
        return tokens

    def _rows_that_fit(self, wanted: int, slots: int, refuse: bool) -> int:
        free, each = self._free, self.row_bytes(slots)
        if free is None:
            return wanted
        room = int(free * (1 if self.batch_size else ROWS_SHARE)) // each
        if room < wanted and not (refuse and self.batch_size):
            wanted = 1 << max(1, room).bit_length() - 1  # a power of two, so that few sizes are compiled
        if wanted * each > free:
            rows, room = wanted * self.placement.row_shards, free // each * self.placement.row_shards
            raise DoesNotFit(
                f"decoding {rows} {'row' if rows == 1 else 'rows'} takes {decimal(wanted * each)} on each device, and "
                f"{decimal(free)} is free: lower {f'batch_size to {room}' if room else 'max_new_tokens or max_length'}"
            )
        return wanted


def _outline(target: Transformer, drafter: Drafter, slots: int, paging: Paging | None = None) -> State:
    """The shapes of one row's state."""
    empty = State.empty if paging is None else functools.partial(programs.empty_state, paging=paging)
    return jax.eval_shape(lambda idle: empty(target, drafter, idle), Sizes(1, slots, 1).prompts([IDLE]))
