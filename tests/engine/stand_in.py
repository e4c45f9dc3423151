"""A stand-in for the programs, in NumPy. Its model reads the whole cache through the page tables."""

import zlib
from collections import Counter
from dataclasses import dataclass

import numpy as np

from jspec.engine.device import Limits, Outcome, Readiness
from jspec.engine.pages import Paging
from jspec.engine.sequence import Progress
from jspec.engine.sizes import DoesNotFit, Sizes

VOCAB, PAGE, WINDOW, SLOTS = 50, 8, 12, 256


def entry(tokens, position):
    """What a cache holds for a position, which depends on all the text up to it."""
    return zlib.crc32(np.array(tokens[: position + 1], np.int32).tobytes())


def next_token(entries_seen, key):
    return zlib.crc32(np.array([*entries_seen, *key], np.int64).tobytes()) % VOCAB


def solo(sequence, windows=(None,)):
    """The answer of the stand-in's model, with no cache."""
    tokens = sequence.prompt
    entries = [entry(tokens, position) for position in range(len(tokens))]
    while len(tokens) < sequence.max_length and not set(tokens[sequence.prompt_length :]) & {*sequence.stop_tokens}:
        seen = [x for window in windows for x in entries[-(window or SLOTS) :]]
        tokens.append(next_token(seen, sequence.key))
        entries.append(entry(tokens, len(tokens) - 1))
    return tokens[sequence.prompt_length :]


@dataclass
class Row:
    tokens: list
    max_length: int
    stop_tokens: list
    key: tuple
    state: int  # stands for a recurrent state: how many positions it has taken in
    done: bool = False


class StandIn:
    """Sizes that `is_slow` picks stay compiling until `finish_compiling`, and those that `is_too_large` picks fail."""

    def __init__(self, rows=4, pages=16, windows=(None,), shards=1, snapshots=0, drafter_resumes=True, large_pass=0):
        self.limits = Limits(shards, 3, 16, 1, 3, drafter_resumes, False, 0, False, True)
        self.most_rows, self.paging = rows, Paging(PAGE, windows, (pages,) * len(windows), snapshots)
        self.is_slow = self.is_too_large = lambda sizes: False
        self.compiled, self.compiling, self.pools = [], {}, None
        self.events, self.log = Counter(), []
        self.large_pass = large_pass
        self.large_pass_readiness = Readiness.READY
        self.told_of_large_pass = []
        self.passes = []  # whether each was large, and its chunks

    def sizes_for(self, demand, sequences):
        rows = self.limits.shards if sequences <= self.limits.shards else self.most_rows
        extras = {"top": 20 * demand.has_extras, "biases": 64 * demand.has_extras, "constrained": demand.has_extras}
        return Sizes(rows, SLOTS, 4, paging=self.paging, large_pass=self.large_pass, **extras)

    def prepare(self, sizes, when_done):
        if sizes in self.compiled or self.is_too_large(sizes):
            return
        if self.is_slow(sizes):
            self.compiling[sizes] = when_done
        else:
            self.compiled.append(sizes)

    def prepare_large_pass(self, sizes, when_done):
        self.told_of_large_pass.append(when_done)
        return self.large_pass_readiness

    def finish_large_pass(self, readiness=Readiness.READY):
        self.large_pass_readiness = readiness
        for when_done in self.told_of_large_pass:
            when_done()

    def finish_compiling(self):
        self.is_slow = lambda sizes: False
        while self.compiling:
            sizes, when_done = self.compiling.popitem()
            self.compiled.append(sizes)
            when_done()

    def ready(self):
        return self.compiled

    def failure(self, sizes):
        return DoesNotFit("too large") if self.is_too_large(sizes) else None

    def use(self, sizes):
        assert sizes in self.compiled
        self.sizes, self.rows = sizes, {}
        if self.pools is None:
            self.pools = np.zeros((self.limits.shards, len(self.paging.pages), self.paging.pages[0], PAGE), np.int64)

    def clear(self):
        self.pools = None

    def restart(self):
        self.events["restarts"] += 1

    def rest(self):
        self.events["rests"] += 1

    def page_bytes(self):
        return np.ones((2, len(self.paging.pages)), int)

    def copy_state(self, row):
        return self.rows[row].state

    def prefill(self, chunks, large):
        gains = {}
        assert not large or self.large_pass_readiness is Readiness.READY
        assert all(chunk.tokens > 0 for chunk in chunks)
        for shard in range(self.limits.shards):
            tokens = sum(chunk.tokens for chunk in chunks if self._shard(chunk.sequence) == shard)
            assert tokens <= (self.large_pass if large else self.limits.pass_tokens)
        self.passes.append((large, chunks))
        self.events["large"] += large
        before = self.pools.copy()
        for sequence, _, _, _, _, beginning, _ in chunks:
            if beginning is None:
                continue
            settings = sequence.max_length, sequence.stop_tokens, sequence.key
            self.rows[sequence.row] = Row(list(sequence.tokens), *settings, beginning.recurrent_state or 0)
            self.events["resumed"] += sequence.answer_length > 0
            self.events["restored"] += beginning.recurrent_state is not None
            if beginning.copy is not None:
                shard, kinds = self._shard(sequence), np.arange(len(self.paging.pages))
                self.pools[shard, kinds, beginning.copy[1]] = before[shard, kinds, beginning.copy[0]]
                self.events["copied"] += 1
        for sequence, lane, start, count, drafter_only, _, _ in chunks:
            row, new = self.rows[sequence.row], []
            for position in () if drafter_only else range(start, start + count):
                self._write(sequence, position)
            if start + count == len(row.tokens):
                new.append(self._sample(sequence))
            gains[lane] = row, new, 0
        return self._pending("prefill", self.limits.lanes * self.limits.shards, gains)

    def decode(self, sequences, rounds, min_active):
        gains = {sequence.row: [self.rows[sequence.row], [], 0] for sequence in sequences}
        for _ in range(rounds):
            active = [sequence for sequence in sequences if not self.rows[sequence.row].done]
            if len(active) < min_active:
                break
            for sequence in active:
                row, new, _ = gain = gains[sequence.row]
                gain[2] += 1
                for _ in range(1 + row.tokens[-1] % self.limits.round_tokens):
                    if not row.done:
                        self._write(sequence, len(row.tokens) - 1)
                        new.append(self._sample(sequence))
        return self._pending("rounds", self.sizes.rows, gains)

    def _shard(self, sequence):
        return sequence.row // (self.sizes.rows // self.limits.shards)

    def _slots(self, sequence, kind, positions):
        pages = sequence.pages.table[kind, positions // PAGE]
        assert (pages >= 0).all(), "the row has no page there"
        return self._shard(sequence), kind, pages, positions % PAGE

    def _write(self, sequence, position):
        row = self.rows[sequence.row]
        assert not self.paging.snapshots or row.state == position, "the recurrent state is of another position"
        row.state = position + 1
        for kind in range(len(self.paging.pages)):
            self.pools[self._slots(sequence, kind, np.array(position))] = entry(row.tokens, position)

    def _sample(self, sequence):
        row, seen = self.rows[sequence.row], []
        for kind, window in enumerate(self.paging.windows):
            positions = np.arange(len(row.tokens))[-(window or SLOTS) :]
            seen += self.pools[self._slots(sequence, kind, positions)].tolist()
        row.tokens.append(next_token(seen, row.key))
        row.done = len(row.tokens) >= row.max_length or row.tokens[-1] in row.stop_tokens
        return row.tokens[-1]

    def _pending(self, kind, places, gains):
        counts, lists = np.zeros((8, places), int), np.zeros((places, SLOTS), int)
        tokens, rounds, done, stopped, drafter_length, no = counts[:6]
        for place, (row, new, ran) in gains.items():
            tokens[place], rounds[place], lists[place, : len(new)] = len(new), ran, new
            done[place], stopped[place] = row.done, row.done and row.tokens[-1] in row.stop_tokens
            drafter_length[place] = len(row.tokens)
        zeros = 0 * lists
        progress = Progress(tokens, lists, zeros, rounds, zeros, zeros, zeros, done, stopped, no, no, drafter_length)
        self.log.append(f"dispatch {kind}")

        def wait():
            self.log.append(f"read {kind}")
            return Outcome(progress, 0.05 * max(1, rounds.max()))

        return wait
