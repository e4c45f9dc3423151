"""Packs documents into rows, and serves the rows in a fixed order with the frozen target's features."""

import functools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jspec.methods.shared.anchors import Batch, Rows
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.parallel.mapping import shard_map
from jspec.runtime import host_memory
from pallas_kernels.float16 import widened

OPEN_ROWS = 64  # how many rows packing tries to fill at once


class Document(NamedTuple):
    tokens: np.ndarray
    answers: list[tuple[int, int]]  # the half-open spans that are supervised

    @property
    def supervised(self) -> np.ndarray:
        mask = np.zeros(len(self.tokens), bool)
        for start, end in self.answers:
            mask[start:end] = True
        return mask


def pack(documents: Sequence[Document], length: int) -> Rows:
    """First fit. A longer document is cut, and each padding token is a document of its own."""
    rows: list[list[Document]] = []
    room: list[int] = []
    for document in documents:
        size = min(length, len(document.tokens))
        row = next((row for row in range(max(0, len(rows) - OPEN_ROWS), len(rows)) if room[row] >= size), len(rows))
        if row == len(rows):
            rows.append([])
            room.append(length)
        rows[row].append(document)
        room[row] -= size

    tokens, supervised = np.zeros((len(rows), length), np.int32), np.zeros((len(rows), length), bool)
    first = np.tile(np.arange(length, dtype=np.int32), (len(rows), 1))
    for row, members in enumerate(rows):
        start = 0
        for document in members:
            span = row, slice(start, start + len(document.tokens))
            tokens[span], supervised[span], first[span] = document.tokens[:length], document.supervised[:length], start
            start += len(document.tokens)
    return Rows(tokens, supervised, first)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnames="layers")
def with_features(target: Transformer, rows: Rows, layers: tuple[int, ...]) -> Batch:
    def on_device(target: Transformer, rows: Rows) -> Batch:
        out = target(rows.tokens, rows.block(), feature_layers=layers)
        dtype = widened(target.dtype)
        return Batch(rows, out.features.astype(dtype), out.hidden.astype(dtype))

    mesh, by_row = target.placement.mesh, target.placement.spec(("rows",))
    mapped = shard_map(on_device, mesh, (target.specs(), by_row), by_row)
    return mapped(target, rows)


@jax.jit
def feature_gains(features: jax.Array, supervised: jax.Array) -> jax.Array:
    """One over each channel's size. Channels can differ a thousandfold, which no one learning rate suits."""
    squares = jnp.where(supervised[..., None], jnp.square(features.astype(jnp.float32)), 0)
    mean_squares = squares.sum((0, 1)) / jnp.maximum(supervised.sum(), 1)
    return jax.lax.rsqrt(mean_squares + 1e-3 * jnp.median(mean_squares) + 1e-12)


class Batches:
    """Batch n depends on n and the seed alone. Features stay in memory, as many rows' as half of it holds."""

    def __init__(self, target: Transformer, rows: Rows, layers: tuple[int, ...] | None, size: int, seed: int) -> None:
        """With `layers=None` the target is not run, and a batch is its rows alone."""
        self.target, self.rows, self.layers, self.size = target, rows, layers, size
        self.count, length = rows.tokens.shape
        row_bytes = length * (len(layers or ()) + 1) * target.config.layer.width * widened(target.dtype).itemsize
        self._room = host_memory.free_bytes() // 2 // row_bytes if jax.process_count() == 1 else 0
        self._kept: dict[int, Batch] = {}
        self._arriving: deque[tuple[list[int], Batch]] = deque()  # on their way to the host, to be kept
        self._ahead: dict[int, Batch] = {}
        self._order = functools.lru_cache(2)(lambda epoch: np.random.default_rng([seed, epoch]).permutation(self.count))

    def __getitem__(self, number: int) -> Batch:
        return self._ahead.pop(number) if number in self._ahead else self._make(number)

    def prefetch(self, number: int) -> None:
        """Starts on a batch, behind the devices' present work. From a thread, hosts would disagree on that order."""
        self._ahead = {number: self[number]}

    def _make(self, number: int) -> Batch:
        places = (divmod(place, self.count) for place in range(number * self.size, (number + 1) * self.size))
        chosen = [int(self._order(epoch)[index]) for epoch, index in places]
        sharding = self.target.placement.sharding(("rows",))
        # The newest is left to arrive unless it is needed, as waiting for it would let the devices run out of work.
        while len(self._arriving) > 1 or (self._arriving and set(chosen) & set(self._arriving[0][0])):
            self._keep(*self._arriving.popleft())
        if all(row in self._kept for row in chosen):
            return hosts.to_devices(jax.tree.map(lambda *x: np.stack(x), *(self._kept[r] for r in chosen)), sharding)
        rows = hosts.to_devices(jax.tree.map(lambda x: x[chosen], self.rows), sharding)
        if self.layers is None:
            return Batch(rows, None, None)  # type: ignore[arg-type]
        batch = with_features(self.target, rows, self.layers)
        if len(self._kept) + self.size * len(self._arriving) < self._room:
            self._arriving.append((chosen, jax.copy_to_host_async(batch)))
        return batch

    def _keep(self, chosen: list[int], batch: Batch) -> None:
        on_host = jax.device_get(batch)
        self._kept |= {row: jax.tree.map(lambda x, i=index: x[i], on_host) for index, row in enumerate(chosen)}
