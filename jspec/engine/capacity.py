"""How many rows and pages the devices have room for, worked out from shapes before anything is allocated."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from rich.filesize import decimal

from jspec.decoding.drafter import Drafter
from jspec.decoding.needs import GREEDY, Needs
from jspec.decoding.prefill import chunk_size, pass_sizes, spare_slots
from jspec.decoding.state import LoopState
from jspec.engine.inputs import IDLE, prompts_of
from jspec.engine.pages import Paging
from jspec.engine.pass_memory import large_pass_within
from jspec.engine.programs import shared_outline, with_paging
from jspec.engine.sizes import REPORTED_TOKENS, Demand, DoesNotFit, Sizes, bucket
from jspec.models.cache import Pools, caches, is_cache
from jspec.models.recurrent import RecurrentState
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.parallel.mesh import Placement
from jspec.runtime import disk_cache, fingerprint, host_memory
from pallas_kernels.backend import round_up

LOGIT_COPIES = 4  # the target's and the drafter's, each before and after the row's settings

# Each size is a compilation, so sizes are few and generous.
ROW_BUCKETS = (1, 8, 64)  # on each shard. From 256 on they double
FEWEST_SLOTS = 256
ROOMY_SLOTS = 8192
ROOMY_BYTES = 1 << 20  # that a row may take for slots that it does not need
FEWEST_STOP_TOKENS = 16
FEWEST_BIASES = 64
TOP_BUCKETS = (20, 64)

POOL_SHARE = 0.7  # of the memory that the weights leave
CPU_POOL_SHARE = 0.3  # since a CPU's has other users
ROWS_SHARE = 0.5  # of what the pool leaves; the rest is for the compiler and for what this estimate leaves out
SNAPSHOT_SHARE = 0.25  # of the pages' bytes
FEWEST_SNAPSHOTS = 4
MOST_SNAPSHOTS = 256

Figure = TypeVar("Figure")


def free_bytes(placement: Placement) -> int | None:
    """On one device, if it can tell. Simulated devices share the host's."""
    devices = placement.mesh.local_devices
    if placement.traits.is_host:
        free = host_memory.free_bytes() // len(devices)
    else:
        reports = [device.memory_stats() or {} for device in devices]
        free = min(report.get("bytes_limit", 0) - report.get("bytes_in_use", 0) for report in reports)
    return _agreed(max(0, free)) or None


def drafter_resumes(target: Transformer, drafter: Drafter) -> bool:
    """Whether the drafter needs nothing of a cached prefix but its pages."""

    def has_only_caches(state: LoopState) -> bool:
        return all(map(is_cache, jax.tree.leaves(state.memory, is_leaf=is_cache)))

    return drafter.resumes or Outlines(target, drafter).figure(has_only_caches, FEWEST_SLOTS)


class Outlines:
    """Figures about the shapes of one row's state. Those take tracing, so the figures are kept on the disk."""

    def __init__(self, target: Transformer, drafter: Drafter) -> None:
        self._models = target, drafter
        self._fingerprint = fingerprint.of_value(jax.tree.flatten(self._models))
        self._states: dict[tuple[int, Paging | None], LoopState] = {}
        self._figures: dict[tuple[str, int, Paging | None], Any] = {}

    def figure(self, measure: Callable[[LoopState], Figure], slots: int, paging: Paging | None = None) -> Figure:
        """`measure` is known by its name, and must return JSON."""

        def traced() -> Figure:
            return measure(self._state(slots, paging))

        key = measure.__name__, slots, paging
        if key not in self._figures:
            on_disk = self._fingerprint is not None
            self._figures[key] = disk_cache.measured(f"{self._fingerprint} {key}", traced) if on_disk else traced()
        return self._figures[key]

    def _state(self, slots: int, paging: Paging | None) -> LoopState:
        def empty(target: Transformer, drafter: Drafter, prompts: Any) -> LoopState:
            state = LoopState.empty(target, drafter, prompts, REPORTED_TOKENS).replace(shared=None)
            return state if paging is None else with_paging(target, state, paging)

        if (slots, paging) not in self._states:
            self._states[slots, paging] = jax.eval_shape(empty, *self._models, prompts_of(Sizes(1, slots, 1), [IDLE]))
        return self._states[slots, paging]


class Capacity:
    """Chooses `Sizes`. Every count of bytes is for one device, and every count of pages for one shard of the rows."""

    def __init__(
        self,
        target: Transformer,
        drafter: Drafter,
        batch_size: int | None = None,
        cache_tokens: int | None = None,
        prefill_tokens: int | None = None,
    ) -> None:
        self.target = target
        self.drafter = drafter
        self.batch_size = batch_size
        self.cache_tokens = cache_tokens
        self.passes = pass_sizes(target, prefill_tokens)
        self.placement = target.placement
        self.page = self.placement.traits.page * self.placement.size("context")
        self._outlines = Outlines(target, drafter)
        self._lock = threading.Lock()  # callers check their requests while the engine steps
        self._pool_tokens = 0
        self._free_beside_pool: int | None = None

    @property
    def most_rows(self) -> int:
        """On each shard."""
        if self.batch_size:
            return -(-self.batch_size // self.placement.row_shards)
        return self.placement.traits.rows * self.placement.size("pipeline")  # each stage has a group of its own

    @functools.cached_property
    def windows(self) -> tuple[int | None, ...]:
        """Of each kind of page. None is for layers that keep everything, as a drafter's do."""

        def drafter_has_caches(state: LoopState) -> bool:
            return bool(caches(state.memory))

        windows = self.target.config.windows
        if not any(windows):
            return (None,)
        widest = max(filter(None, windows))
        if None in windows or self._outlines.figure(drafter_has_caches, FEWEST_SLOTS):
            return None, widest
        return (widest,)

    @functools.cached_property
    def page_bytes(self) -> np.ndarray:
        """For the target and the drafter, of a page of each kind, with the padding that the device adds."""
        lanes = self.placement.traits.lanes

        def of_kind(kind: int) -> list[int]:
            def bytes_of_pools(state: LoopState) -> list[int]:
                return [
                    _padded_bytes([cache.entries for cache in caches(owner) if kind in cache.kinds], lanes)
                    for owner in (state.cache, state.memory)
                ]

            one_page = tuple(int(other == kind) for other in range(len(self.windows)))
            return self._outlines.figure(bytes_of_pools, self.page, Paging(self.page, self.windows, one_page))

        return np.transpose([of_kind(kind) for kind in range(len(self.windows))])

    @functools.cached_property
    def state_bytes(self) -> int:
        """Of one row's recurrent layers."""

        def bytes_of_states(state: LoopState) -> int:
            return _bytes([part for part in state.cache.parts if isinstance(part, RecurrentState)])

        return self._outlines.figure(bytes_of_states, FEWEST_SLOTS) if self.target.config.recurrent else 0

    @functools.cached_property
    def shared_bytes(self) -> int:
        """Of the drafter's shared state."""
        return _bytes(shared_outline(self.target, self.drafter))

    def paging(self, tokens: int) -> Paging:
        """Room for `tokens`, and for the ragged ends of one row. Windows need no more than all rows can see."""
        ends = -(-spare_slots(self.target, self.drafter) // self.page) + 1
        ahead = 2 * max(chunk_size(self.target), REPORTED_TOKENS) + 2 * self.page  # two steps are on the device
        large_pass = self.passes.large if self.passes.large > self.passes.small else 0  # which the rows share
        if self.windows[0] is not None:  # a row may then be longer than the pool, and needs a pass beside its window
            tokens += large_pass
        most = [
            tokens if window is None else min(tokens, self.most_rows * (window + ahead) + 2 * large_pass)
            for window in self.windows
        ]
        pages = tuple(-(-count // self.page) + ends for count in most)
        if not self.state_bytes:
            return Paging(self.page, self.windows, pages)
        snapshots = int(SNAPSHOT_SHARE * self.page_bytes.sum(0) @ pages) // self.state_bytes
        return Paging(self.page, self.windows, pages, max(FEWEST_SNAPSHOTS, min(snapshots, MOST_SNAPSHOTS)))

    def pool_bytes(self, tokens: int) -> int:
        paging = self.paging(tokens)
        return int(self.page_bytes.sum(0) @ paging.pages) + paging.snapshots * self.state_bytes

    def row_bytes(self, slots: int) -> int:
        def bytes_beside_caches(state: LoopState) -> int:
            return _bytes([node for node in jax.tree.leaves(state, is_leaf=is_cache) if not is_cache(node)])

        logits = LOGIT_COPIES * 4 * self.drafter.nodes * self.target.config.vocab
        return self._outlines.figure(bytes_beside_caches, slots) + logits

    def sizes(self, demand: Demand, sequences: int, *, refuse: bool = False) -> Sizes:
        """For decoding this many sequences together.

        A row that cannot fit is an error. Too many are cut down, unless it should `refuse` a `batch_size` for that.
        """
        shards = self.placement.row_shards
        spare = spare_slots(self.target, self.drafter)
        with self._lock:
            self._make_pool_hold(demand.length)
            slots = self._slots(demand.length, spare)
            rows = self._rows(-(-sequences // shards), slots + spare, refuse)
            pool_tokens = self._pool_tokens
            large_pass = self._large_pass(rows, slots + spare)
        has_room_for_any = self.windows[0] is not None and self.windows[0] <= pool_tokens
        return Sizes(
            rows=rows * shards,
            slots=slots + spare,
            stop_tokens=bucket(demand.stop_tokens, FEWEST_STOP_TOKENS),
            paging=self.paging(pool_tokens),
            needs=self.provided(demand.needs),
            recalls=self.drafter.recalls,
            large_pass=large_pass,
            longest=slots if has_room_for_any else min(slots, pool_tokens),
            **self._extras(demand),
        )

    def longest_without_growing(self) -> int:
        """The longest row that the pool holds as it is. A larger pool would need other programs."""
        with self._lock:
            self._make_pool_hold(1)
            if self.windows[0] is not None and self.windows[0] <= self._pool_tokens:
                return self.target.config.max_positions
            return self._pool_tokens

    def provided(self, needs: Needs) -> Needs:
        """A branch skips what no row asks for, so one program serves all. A GPU has another for greedy rows."""
        if not self.placement.branching:
            return GREEDY if needs == GREEDY else Needs(rejection=needs.rejection)
        # A TPU saves a draft's logits while no row faces rejection.
        is_free = not self.drafter.draft_tokens or self.placement.traits.is_host
        return Needs(rejection=needs.rejection or is_free)

    def _extras(self, demand: Demand) -> dict[str, Any]:
        """Biases, top log-probabilities and constraints come together, in one fuller program.

        Without the native kernels, a program that can ask the host cannot be stored, so only constraints get that one.
        """
        if not demand.has_extras:
            return {}
        return {
            "biases": bucket(demand.biases, FEWEST_BIASES),
            "top": next(top for top in TOP_BUCKETS if top >= demand.top),
            "constrained": demand.constrained or self.placement.backend.is_native,
        }

    def _large_pass(self, rows: int, slots: int) -> int:
        """It gets the memory that the pool and the rows leave."""
        room = self._free_beside_pool
        if room is not None:
            room -= rows * self.row_bytes(slots)
        return large_pass_within(room, self.target, self.drafter, self.passes)

    def _slots(self, length: int, spare: int) -> int:
        """Room for much longer rows, which then compile nothing, unless a drafter's own arrays make that dear."""
        needed = bucket(length, FEWEST_SLOTS)
        roomy = bucket(min(self.target.config.max_positions, ROOMY_SLOTS), 1)
        if roomy > needed and self.row_bytes(roomy + spare) - self.row_bytes(needed + spare) < ROOMY_BYTES:
            return roomy
        return needed

    def _make_pool_hold(self, length: int) -> None:
        """The pool's size is chosen once, and again only for a row that it cannot hold."""
        needed = min(length, self.windows[0] or length)
        if self.cache_tokens is not None and needed > self.cache_tokens:
            raise DoesNotFit(
                f"a prompt and its answer may take {needed} tokens, over cache_tokens={self.cache_tokens}: "
                "raise that, or lower max_new_tokens"
            )
        if self._pool_tokens and needed <= self._pool_tokens:
            return
        free = free_bytes(self.placement)
        if free and not self._pool_tokens:  # the lasting state and a passing one are yet to be made
            free = max(1, free - 2 * self.shared_bytes)
        is_lazy = self.placement.backend.is_native  # a page then takes memory only once it is written
        if free and self._pool_tokens and not is_lazy:  # the old pool will go
            free += self.pool_bytes(self._pool_tokens)
        tokens = self.cache_tokens or max(self._default_pool_tokens(needed, free), bucket(needed, FEWEST_SLOTS))
        size = self.pool_bytes(needed if is_lazy and not self.cache_tokens else tokens)
        if free is not None and size > free:
            option = "cache_tokens" if self.cache_tokens else "max_new_tokens or max_length"
            raise DoesNotFit(
                f"a cache of {self.cache_tokens or needed} tokens takes {decimal(size)} on each device, and "
                f"{decimal(free)} is free: lower {option}"
            )
        self._pool_tokens = tokens
        self._free_beside_pool = None if free is None else free - size

    def _default_pool_tokens(self, needed: int, free: int | None) -> int:
        placement = self.placement
        tokens = bucket(self.most_rows * min(self.target.config.max_positions, ROOMY_SLOTS), 1)
        budget = POOL_SHARE * (free or np.inf)
        if placement.traits.is_host:  # not by what is free, which would vary, and with it the programs
            left = host_memory.total_bytes() - _bytes((self.target, self.drafter))
            budget = CPU_POOL_SHARE * _agreed(left // len(placement.mesh.local_devices))
            if not placement.backend.is_native:
                tokens = min(tokens, ROOMY_SLOTS)
        while tokens > needed and self.pool_bytes(tokens) > budget:
            tokens //= 2
        return tokens

    def _rows(self, sequences: int, slots: int, refuse: bool) -> int:
        """On each shard."""
        needed = min(sequences, self.most_rows)
        rows = next((rows for rows in ROW_BUCKETS if rows >= needed), bucket(needed, 256))
        if rows > 1:
            rows += -rows % self.placement.size("pipeline")  # so that the stages get equal groups
        rows = min(self.most_rows, rows)
        free = self._free_beside_pool
        if free is None:
            return rows
        each = self.row_bytes(slots)
        room = int(free * (1 if self.batch_size else ROWS_SHARE)) // each
        if room < needed and refuse and self.batch_size:
            rows = needed
        elif room < rows:
            rows = 1 << max(1, room).bit_length() - 1  # a power of two, so that few sizes are compiled
        if rows * each > free:
            shards = self.placement.row_shards
            fitting = free // each * shards
            way_out = f"batch_size to {fitting}" if fitting else "max_new_tokens or max_length"
            raise DoesNotFit(
                f"decoding {rows * shards} {'row' if rows * shards == 1 else 'rows'} takes {decimal(rows * each)} on "
                f"each device, and {decimal(free)} is free: lower {way_out}"
            )
        return rows


def _agreed(size: int) -> int:
    """In whole megabytes, which an int32 holds."""
    return int(hosts.agree(np.int32(size >> 20))) << 20


def _padded_bytes(pools: list[Pools], lanes: int) -> int:
    return sum(
        math.prod(x.shape[:-1]) * round_up(x.shape[-1], lanes) * x.dtype.itemsize for x in jax.tree.leaves(pools)
    )


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))
