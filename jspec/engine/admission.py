"""Which sequences have rows and pages, and what the next step holds."""

import itertools
from collections import deque
from typing import NamedTuple

import numpy as np

from jspec.decoding.guides import Guide
from jspec.decoding.pass_sizes import PassSizes
from jspec.engine.answers import Answers
from jspec.engine.device import Beginning, Device, PromptChunk, RecurrentState
from jspec.engine.large_pass import must_await_large_pass, passes_of
from jspec.engine.pages import PageTable, Pool, reusable_length
from jspec.engine.sequence import Sequence, Status
from jspec.engine.sizes import Sizes
from jspec.engine.snapshots import Snapshots

WORTH_WAITING = 16  # tokens that a row in prefill is about to cache, for which a prompt that shares them waits
TEMPLATE_TAIL = 8  # a prompt's last tokens, which a chat template may write otherwise in the next turn


class Match(NamedTuple):
    """What a shard has cached of a sequence."""

    shard: int
    table: PageTable
    cached: int  # the positions that it can skip
    pages: np.ndarray
    in_pages: int  # more than `cached`, if recurrent layers have no state for them
    recurrent_state: RecurrentState | None


class Refusal(NamedTuple):
    """A sequence that found too few pages. Matching a long prompt takes time, so it is not tried again in vain."""

    sequence: Sequence
    shards: list[int]
    available_pages: int


class Admission:
    """Gives waiting sequences rows and pages, and takes them back when pages run out."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.limits = device.limits
        self._answers = Answers(self.limits.recalls)
        self.clear()

    def clear(self) -> None:
        """Forgets every sequence and every page. Earlier answers stay."""
        self.waiting = deque[Sequence]()
        self.running: dict[int, Sequence] = {}  # by row, from the oldest to the youngest
        self.sizes = Sizes(0, 0, 0, longest=0)
        self.pools: list[list[Pool]] = []  # for each shard, one of each kind
        self.overtaking = True  # whether a sequence may pass one that these sizes cannot serve
        self.large_pass_is_compiling = False
        self._snapshots = Snapshots(0)
        self._refusal: Refusal | None = None

    def resize(self, sizes: Sizes) -> None:
        """Running sequences wait again, and will find their pages unless the paging changes."""
        for sequence in reversed(list(self.running.values())):
            self.release(sequence)
        if sizes.paging != self.sizes.paging:
            self.pools = [[Pool(pages) for pages in sizes.paging.pages] for _ in range(self.limits.shards)]
            self._snapshots = Snapshots(sizes.paging.snapshots)
        self.sizes = sizes

    def release(self, sequence: Sequence) -> None:
        """Frees a sequence's row and pages. Unless it is finished, it goes to the front of the queue."""
        del self.running[sequence.row]
        _pages(sequence).release()
        sequence.pages = None
        sequence.guide = None
        self._refusal = None
        if sequence.finished:
            self._answers.add(sequence)
        else:
            sequence.status = Status.WAITING
            self.waiting.appendleft(sequence)
        if sequence.private and not self._has_sibling(sequence):
            for pool in itertools.chain(*self.pools):
                pool.forget(sequence.salt)

    @property
    def passes(self) -> PassSizes:
        return passes_of(self.sizes, self.limits)

    def decoding(self) -> list[Sequence]:
        return [sequence for sequence in self.running.values() if sequence.status is Status.DECODING]

    def next_waiting(self) -> Sequence | None:
        """The first in the queue that can run at these sizes."""
        for sequence in self.waiting:
            if self.large_pass_is_compiling and must_await_large_pass(sequence, self.passes):
                continue
            if self.sizes.serves(sequence.demand):
                return sequence
            if not self.overtaking:
                break
        return None

    def plan_prefill(self, may_preempt: bool) -> list[PromptChunk]:
        """Fills the largest pass: first with the prompts that have begun, then with as many waiting ones as fit."""
        limits = self.limits
        lanes = min(limits.lanes, self._rows_per_shard)
        used_lanes = [0] * limits.shards
        room = [self.passes.large] * limits.shards
        begun = deque(sequence for sequence in self.running.values() if sequence.status is Status.PREFILLING)
        chunks: list[PromptChunk] = []
        while True:
            open_shards = [shard for shard in range(limits.shards) if room[shard] and used_lanes[shard] < lanes]
            if begun:
                sequence, beginning = begun.popleft(), None
                if sequence.status is not Status.PREFILLING or self._shard(sequence) not in open_shards:
                    continue
            elif admitted := self._admit(open_shards):
                sequence, beginning = admitted
            else:
                return chunks

            shard = self._shard(sequence)
            start = sequence.prefilled
            count = min(room[shard], self._end_of_chunk(sequence) - start)
            drafter_only = start < sequence.cached
            # Admission has reserved the pages of the first chunk.
            if not drafter_only and beginning is None and not self._reserve(sequence, start + count, may_preempt):
                continue
            lane = shard * lanes + used_lanes[shard]
            chunks.append(PromptChunk(sequence, lane, start, count, drafter_only, beginning, shard))
            used_lanes[shard] += 1
            room[shard] -= limits.places(count)

    def note_prefill(self, chunks: list[PromptChunk]) -> None:
        """Follows the dispatch of a pass, which the host need not read to know how far it gets."""
        self._refusal = None
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.prefilled = chunk.start + chunk.tokens
            if sequence.prefilled in sequence.pauses:
                self._take_snapshot(sequence, sequence.prefilled)
            if sequence.prefilled == sequence.prefill_end:
                sequence.status = Status.DECODING

    def plan_rounds(self, rounds: int, may_preempt: bool) -> int:
        """Reserves the pages of the rows that decode. Returns for how many rounds, which may be fewer, or none."""
        rounds = min(rounds, self.sizes.reported_tokens // self.limits.round_tokens)
        for count in (rounds, 1):
            if all(self._reserve(sequence, self._reach(sequence, count), False) for sequence in self.decoding()):
                return count
        if not may_preempt:
            return 0
        for sequence in self.decoding():
            if sequence.status is Status.DECODING:  # an older one may have taken its pages
                self._reserve(sequence, self._reach(sequence, 1), True)
        return 1

    def note_cached(self, sequence: Sequence, positions: int, drafter_length: int) -> None:
        """Follows the reading of a step, after which the target has this many positions of a sequence."""
        sequence.settled = max(positions, sequence.cached)
        _pages(sequence).publish(min(positions, drafter_length))

    def keep_state_if_useful(self, sequence: Sequence, drafter_length: int) -> None:
        """Keeps a decoding row's recurrent state once a page, and at its end if the drafter's pages get that far."""
        position = sequence.settled
        if not self._snapshots.most or sequence.private or position % self.limits.multiple:
            return
        if sequence.finished:
            useful = drafter_length >= position
        else:
            useful = position >= (sequence.last_snapshot or sequence.prefill_end) + self.sizes.paging.page
        if not useful:
            return
        if sequence.last_snapshot:
            self._snapshots.drop(self._shard(sequence), _pages(sequence), sequence.last_snapshot)
        self._take_snapshot(sequence, position)
        sequence.last_snapshot = position

    @property
    def _rows_per_shard(self) -> int:
        return self.sizes.rows // self.limits.shards

    def _shard(self, sequence: Sequence) -> int:
        return sequence.row // self._rows_per_shard

    def _running_on(self, shard: int) -> list[Sequence]:
        return [sequence for sequence in self.running.values() if self._shard(sequence) == shard]

    def _has_sibling(self, sequence: Sequence) -> bool:
        near = itertools.chain(self.running.values(), itertools.islice(self.waiting, self.sizes.rows))
        return any(other.salt == sequence.salt for other in near)

    def _take_snapshot(self, sequence: Sequence, position: int) -> None:
        state = self.device.copy_state(sequence.row)
        self._snapshots.keep(self._shard(sequence), _pages(sequence), position, state)

    def _end_of_chunk(self, sequence: Sequence) -> int:
        """The position at which a sequence's next chunk must end, if not sooner."""
        ends = [sequence.cached, sequence.prefill_end, *sequence.pauses]
        if sequence.repeatable:
            # The same call will later find all but the last token cached, and that token must round as it does now.
            ends.append((sequence.prefill_end - 1) // self.limits.multiple * self.limits.multiple)
        return min(end for end in ends if end > sequence.prefilled)

    def _reach(self, sequence: Sequence, rounds: int) -> int:
        """The most positions that a sequence's cache can hold after the steps on the device and these rounds."""
        gained = sequence.unread + rounds * self.limits.round_tokens
        return min(len(sequence.tokens) - 1 + gained, sequence.max_length)

    def _reserve(self, sequence: Sequence, end: int, may_preempt: bool) -> bool:
        """Gives a sequence pages up to `end`. To preempt, it takes those of its shard's youngest, even itself."""
        while not _pages(sequence).cover(sequence.settled, end, sequence.prefill_end):
            if not may_preempt:
                return False
            youngest = self._running_on(self._shard(sequence))[-1]
            self.release(youngest)
            if youngest is sequence:
                return False
        return True

    def _admit(self, shards: list[int]) -> tuple[Sequence, Beginning] | None:
        """Gives the next sequence a row on the shard that has most of it cached, unless it does better to wait."""
        shards = [shard for shard in shards if len(self._running_on(shard)) < self._rows_per_shard]
        sequence = self.next_waiting() if shards else None
        if sequence is None or self._was_refused(sequence, shards):
            return None
        # A sequence that goes on needs no first token, so its last token is left to the next round.
        end = len(sequence.tokens) - bool(sequence.answer_length)
        # The last position is always read. A drafter that must see the features of all leaves none to skip.
        can_skip = self.limits.drafter_resumes or not self.limits.drafter_reads_features
        limit = end - 1 if can_skip else 0

        matches = [self._match(sequence, shard, limit) for shard in shards]
        matches.sort(key=lambda match: (-match.cached, len(self._running_on(match.shard))))
        for match in matches:
            others = self._running_on(match.shard)
            if any(self._is_worth_waiting(sequence, other, match.cached, limit) for other in others):
                return None
            match.table.share(match.cached, match.pages)
            first_chunk_end = min(end, match.cached + self.passes.large)
            # Each of the others may soon need a page, and should not have to take it from this one.
            if match.table.cover(match.cached, first_chunk_end, end, spare=len(others)):
                return sequence, self._start(sequence, match, end, limit)
            match.table.release()
        self._refusal = Refusal(sequence, shards, self._available_pages())
        return None

    def _start(self, sequence: Sequence, match: Match, end: int, limit: int) -> Beginning:
        self.waiting.remove(sequence)
        first_row = match.shard * self._rows_per_shard
        sequence.row = next(row for row in itertools.count(first_row) if row not in self.running)
        self.running[sequence.row] = sequence
        sequence.status = Status.PREFILLING
        sequence.pages = match.table
        sequence.cached = match.cached
        sequence.settled = match.cached
        sequence.prefilled = match.cached if self.limits.drafter_resumes else 0
        sequence.prefill_end = end
        sequence.unread = 0
        sequence.pauses = self._pauses(sequence, match.in_pages, limit)
        sequence.last_snapshot = 0
        sequence.earlier = self._answers.to(sequence)
        if sequence.constraint is not None:  # a new one, as a step that was abandoned may still be asking the last
            sequence.guide = Guide(sequence.constraint, sequence.answer, sequence.stop_tokens)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = match.cached

        column, part = divmod(match.cached, self.sizes.paging.page)
        copy = np.stack([match.pages[:, column], match.table.table[:, column]]) if part else None
        return Beginning(copy, match.recurrent_state)

    def _available_pages(self) -> int:
        return sum(pool.available for pool in itertools.chain(*self.pools))

    def _was_refused(self, sequence: Sequence, shards: list[int]) -> bool:
        refusal = self._refusal
        if refusal is None or refusal.sequence is not sequence or refusal.shards != shards:
            return False
        return self._available_pages() <= refusal.available_pages

    def _match(self, sequence: Sequence, shard: int, limit: int) -> Match:
        sizes = self.sizes
        table = PageTable(
            self.pools[shard], sizes.paging, sizes.columns, sequence.tokens, sequence.prompt_length, sequence.salt
        )
        in_pages, pages = table.match(limit, self.limits.multiple)
        if not self._snapshots.most:
            return Match(shard, table, in_pages, pages, in_pages, None)
        cached, state = self._snapshots.find(shard, table, in_pages)
        if table.match(cached, self.limits.multiple)[0] < cached:  # a window's pages may have gone
            return Match(shard, table, 0, pages, in_pages, None)
        return Match(shard, table, cached, pages, in_pages, state)

    def _is_worth_waiting(self, sequence: Sequence, other: Sequence, cached: int, limit: int) -> bool:
        """Whether another prompt that is being read will soon let this one skip more than `cached`."""
        if other.settled >= other.prefill_end:
            return False
        shared = min(limit, self._reusable(sequence, other))
        if other.prefilled >= shared:  # it is on the device already
            return shared - cached >= self.limits.multiple
        return self._is_worth_sharing(shared, cached, limit)

    def _reusable(self, sequence: Sequence, earlier: Sequence) -> int:
        if sequence.salt != earlier.salt:
            return 0
        return reusable_length(sequence.tokens, earlier.tokens[: earlier.prompt_length], self.sizes.paging.page)

    def _is_worth_sharing(self, shared: int, cached: int, limit: int) -> bool:
        least = self.limits.multiple if shared == limit else WORTH_WAITING
        return shared - cached >= least

    def _pauses(self, sequence: Sequence, in_pages: int, limit: int) -> frozenset[int]:
        """Where other prompts may diverge from this one: as an earlier one did, the next one, or a next turn."""
        if not self._snapshots.most:
            return frozenset()
        forks = [in_pages]
        if self.waiting:
            forks.append(min(limit, self._reusable(self.waiting[0], sequence)))
        if not sequence.private:
            page = self.sizes.paging.page
            forks.append(min(limit, sequence.prefill_end - TEMPLATE_TAIL) // page * page)
        useful = [fork for fork in forks if self._is_worth_sharing(fork, sequence.cached, limit)]
        return frozenset(fork - fork % self.limits.multiple for fork in useful)


def _pages(sequence: Sequence) -> PageTable:
    assert sequence.pages is not None, "only a running sequence has pages"
    return sequence.pages
