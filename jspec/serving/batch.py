"""The rows on the devices: which job each has, its pages, and the two kinds of work that advance it."""

import itertools
import time
from collections import Counter, deque
from typing import Any

import jax
import numpy as np

from jspec.decoding.prefill import chunk_size
from jspec.parallel import hosts
from jspec.serving import programs
from jspec.serving.answers import Answers
from jspec.serving.compiled import Compiled
from jspec.serving.constraints import Constraints
from jspec.serving.costs import Curves
from jspec.serving.jobs import IDLE, Job, Report, Sizes
from jspec.serving.pages import Lease, Pool, reusable_length
from jspec.serving.programs import Lanes
from jspec.serving.rows import Match, Row
from jspec.serving.snapshots import Snapshots
from pallas_kernels.backend import round_up

WORTH_WAITING = 16  # tokens that a row in prefill is about to cache, for which a prompt that shares them waits
TEMPLATE_TAIL = 8  # a prompt's last tokens, which a chat template may write otherwise in the next turn


class Batch:
    """A row that loses its place goes back to the front of `waiting`, and later goes on from the same token."""

    def __init__(
        self,
        compiled: Compiled,
        sizes: Sizes,
        resumes: bool,
        waiting: deque[Job],
        totals: Counter,
        answers: Answers,
        old: "Batch | None",
    ) -> None:
        """It takes over the cache of an `old` batch with the same pages."""
        self.compiled, self.sizes, self.resumes, self.waiting, self.totals = compiled, sizes, resumes, waiting, totals
        self.placement, self._answers = compiled.target.placement, answers
        self._constraints = Constraints(sizes.tables, self.placement)
        self.rows: dict[int, Row] = {}  # from the oldest to the youngest
        self._refused: tuple = ()  # the job that last found too few pages, on which shards, and how many there were
        self._shards, self._multiple = self.placement.row_shards, self.placement.size("context")
        self._each, self._chunk = sizes.rows // self._shards, chunk_size(compiled.target)

        # The loop compiles during the first prefill.
        reserve, allocate, self._begin, self._prefill = compiled.get(sizes, programs.NAMES[:-1], programs.NAMES[-1:])
        idle = self._to_devices(sizes.prompts([IDLE] * sizes.rows))
        self._state = allocate(compiled.models, idle, compiled.blank_scheduler(sizes), self._constraints.automata)
        self._entries: programs.Pools = old._entries if old else reserve(compiled.models, idle)
        self.pools: list[list[Pool]] = (
            old.pools if old else [[Pool(size) for size in sizes.paging.pages] for _ in range(self._shards)]
        )
        self._snapshots: Snapshots = old._snapshots if old else Snapshots(self.placement, sizes.paging.snapshots)

    def free(self) -> None:
        """A traceback may outlive this, and should not keep the device's memory."""
        del self._state, self._entries, self._snapshots

    def remove(self, index: int) -> None:
        job = (row := self.rows.pop(index)).job
        if job.done:
            self._answers.add(job)
        else:
            self.waiting.appendleft(job)
        row.lease.release()
        self._refused = ()
        near = *(other.job for other in self.rows.values()), *itertools.islice(self.waiting, self.sizes.rows)
        if job.private and all(other.salt != job.salt for other in near):
            for pool in itertools.chain(*self.pools):
                pool.forget(job.salt)

    def prefill(self) -> list[Job]:
        """One pass over the prompts that have begun, and as many waiting ones as fit. Returns their jobs."""
        lanes = Lanes.idle(self.sizes, self.placement)
        if not (rows := self._fill(lanes)):
            return []
        began, models, state = time.perf_counter(), self.compiled.models, self._state.replace(draft=None)
        if any(row.new for row in rows.values()):
            jobs = [row.job if (row := rows.get(lane)) and row.new else IDLE for lane in range(len(lanes.rows))]
            only_new = lanes._replace(rows=np.where([job is IDLE for job in jobs], self._each, lanes.rows))
            given = self._to_devices((only_new, self.sizes.prompts(jobs)))
            state, self._entries = self._begin(models, state, self._entries, *given)
        for index, row in self.rows.items():
            if row.snapshot is not None and row in rows.values():
                state, row.snapshot = (
                    state.replace(cache=self._snapshots.restore(state.cache, index, row.snapshot)),
                    None,
                )
        given = self._to_devices(lanes), self._constraints.automata
        state, self._entries, report = self._prefill(models, state, self._entries, *given)
        self._state, report = state.replace(draft=self._state.draft), hosts.to_host(report)

        seconds, self._refused = time.perf_counter() - began, ()
        self._count(prefill_seconds=seconds, prefilled=int(lanes.counts[~lanes.cached].sum()))
        for lane, row in rows.items():
            row.job.prefill_seconds += seconds
            row.position, row.new = row.position + int(lanes.counts[lane]), False
            self._take_in(row, report, lane)
            row.lease.publish(min(row.position, report.drafter_length[lane]))
            if row.position in row.pauses:
                self._snapshots.take(self._state.cache, row.shard * self._each + lanes.rows[lane], row.key)
        return [row.job for row in rows.values()]

    def decode(self, rounds: int, curves: Curves) -> tuple[list[Job], int, float]:
        """Runs the loop for at most `rounds`. Returns the jobs that it advanced, its rounds and its seconds."""
        [advance], most = self.compiled.get(self.sizes, ["advance"]), self.compiled.drafter.draft_tokens + 1

        def span(row: Row, rounds: int) -> tuple[int, int]:
            length = len(row.lease.tokens)
            return length - 1, min(length - 1 + rounds * most, row.job.max_length)

        def all_covered(rounds: int) -> bool:
            return not sum(not row.lease.cover(*span(row, rounds)) for row in self.rows.values() if row.decoding)

        rounds = min(rounds, programs.REPORTED // most)
        if not all_covered(rounds) and not all_covered(rounds := 1):
            for index, row in list(self.rows.items()):
                if row.decoding:
                    self._make_room(index, *span(row, 1))
        if not (live := {index: row for index, row in self.rows.items() if row.decoding}):
            return [], 0, 0.0
        tables = np.full((self.sizes.rows, len(self.pools[0]), self.sizes.columns), -1, np.int32)
        tables[list(live)] = [row.lease.table for row in live.values()]
        given = self._to_devices((tables, np.isin(np.arange(self.sizes.rows), list(live))))

        jobs, began = [row.job for row in live.values()], time.perf_counter()
        scheduler, rounds = curves.scheduler(self.sizes, jobs, rounds)
        # While prompts wait, the loop returns as soon as a row is free.
        limits = np.int32(rounds), np.int32(len(live) if self.waiting else 1), scheduler
        self._state, self._entries, report, after = advance(
            self.compiled.models, self._state, self._entries, *given, limits, self._constraints.automata
        )
        report = hosts.to_host(jax.block_until_ready(report))
        seconds, ran = time.perf_counter() - began, int(report.record.rounds.max())
        drafting = 0.0 if after is None else curves.learn(self.sizes, jobs, after, seconds)
        self._count(decode_seconds=seconds, draft_seconds=drafting, rounds=ran)
        for index, row in live.items():
            row.job.decode_seconds += seconds
            row.position = len(row.lease.tokens) + int(report.count[index]) - 1
            self._take_in(row, report, index)
            row.lease.publish(min(row.position, report.drafter_length[index]))
            if self._is_worth_keeping(row, report.drafter_length[index]):
                self._snapshots.take(self._state.cache, index, row.key, replacing=row.latest)
                row.latest = row.key
        return jobs, ran, seconds

    def _take_in(self, row: Row, report: Report, place: int) -> None:
        row.job.take_in(report, place)
        row.lease.tokens.extend(report.tokens[place, : report.count[place]].tolist())
        self._count(tokens=int(report.count[place]))

    def _is_worth_keeping(self, row: Row, drafter_length: int) -> bool:
        """A decoding row's state, once a page and at its end. It is of use only if the drafter's pages get that far."""
        if not self._snapshots.most or row.job.private or row.position % self._multiple:
            return False
        if row.job.done:
            return drafter_length >= row.position
        return row.position >= (row.latest[1] if row.latest else row.goal) + self.sizes.paging.page

    def _count(self, **figures: Any) -> None:
        self.totals.update(figures)

    def _fill(self, lanes: Lanes) -> dict[int, Row]:
        """Chooses the row and the chunk of each lane."""
        each, rows = len(lanes.rows) // self._shards, {}
        used, room = [0] * self._shards, [self._chunk] * self._shards

        def with_room() -> list[int]:
            return [shard for shard in range(self._shards) if room[shard] and used[shard] < each]

        begun = deque(index for index, row in self.rows.items() if not row.decoding)
        while (index := begun.popleft() if begun else self._admit(with_room())) is not None:
            if (row := self.rows.get(index)) is None or row.shard not in with_room():
                continue
            replay = row.position < row.cached  # for the drafter alone
            count = min(room[row.shard], self._end_of_chunk(row) - row.position)
            if replay or self._make_room(index, row.position, row.position + count):
                rows[lane := row.shard * each + used[row.shard]] = row
                given = index % self._each, row.lease.table, row.position, count, replay, row.copy if row.new else -1
                for column, value in zip(lanes, given, strict=True):
                    column[lane] = value
                used[row.shard] += 1
                room[row.shard] -= round_up(count, self._multiple)
        return rows

    def _end_of_chunk(self, row: Row) -> int:
        """The position at which a row's next chunk must end, if not sooner."""
        ends = [row.cached, row.goal, *row.pauses]
        if row.job.repeatable:
            # The same call will later find all but the last token cached, and that token must round as it does now.
            ends.append((row.goal - 1) // self._multiple * self._multiple)
        return min(end for end in ends if end > row.position)

    def _make_room(self, index: int, start: int, end: int) -> bool:
        """Takes the pages of the shard's youngest rows if it must. That may end with this row."""
        while (row := self.rows.get(index)) is not None and not row.lease.cover(start, end, row.goal):
            self.remove(next(other for other in reversed(self.rows) if self.rows[other].shard == row.shard))
        return row is not None

    def _admit(self, shards: list[int]) -> int | None:
        """Gives the first waiting job a row on the shard that has most of it cached, unless it does better to wait."""
        others = {shard: [row for row in self.rows.values() if row.shard == shard] for shard in shards}
        if not self.waiting or not (shards := [shard for shard in shards if len(others[shard]) < self._each]):
            return None
        job, sizes, available = self.waiting[0], self.sizes, sum(x.available for x in itertools.chain(*self.pools))
        if self._refused[:2] == (job, shards) and available <= self._refused[2]:  # matching a long prompt takes time
            return None
        if not self._constraints.admit(job, [row.job for row in self.rows.values()]):
            return None
        job.earlier = self._answers.to(job)
        goal = len(job.prompt) + len(job.tokens) - bool(job.tokens)  # a job that goes on needs no first token
        # The last token is always read. A drafter that must see the features of all leaves none to skip.
        limit = goal - 1 if self.resumes or not self.compiled.drafter.feature_layers else 0
        leases = {
            shard: Lease(self.pools[shard], sizes.paging, sizes.columns, job.prompt, job.tokens, job.salt)
            for shard in shards
        }
        matches = {shard: self._match(shard, lease, limit) for shard, lease in leases.items()}
        for shard in sorted(shards, key=lambda shard: (-matches[shard].cached, len(others[shard]))):
            lease, (cached, pages, in_pages, snapshot) = leases[shard], matches[shard]
            prefilling = [row.job for row in others[shard] if not row.decoding]
            shared = min(limit, max((self._reusable(job, other) for other in prefilling), default=0))
            if self._is_worth_sharing(shared, cached, limit):
                return None
            lease.share(cached, pages)
            # Each of the others may soon need a page, and should not have to take it from this one.
            if lease.cover(cached, min(goal, cached + self._chunk), goal, spare=len(others[shard])):
                column, part = divmod(cached, sizes.paging.page)
                copy = np.stack([pages[:, column], lease.table[:, column]]) if part else -1
                index = min(set(range(shard * self._each, (shard + 1) * self._each)) - set(self.rows))
                row = Row(self.waiting.popleft(), lease, shard, cached, cached * self.resumes, goal, copy)
                self.rows[index], row.snapshot, row.pauses = row, snapshot, self._pauses(row, in_pages, limit)
                if not job.prefill_seconds:  # not when it comes back
                    job.cached_tokens = cached
                return index
            lease.release()
        self._refused = job, shards, available
        return None

    def _reusable(self, job: Job, earlier: Job) -> int:
        """How many positions of a job's prompt can be reused once an earlier job's prompt is cached."""
        if job.salt != earlier.salt:
            return 0
        return reusable_length(job.prompt, earlier.prompt, self.sizes.paging.page)

    def _is_worth_sharing(self, shared: int, cached: int, limit: int) -> bool:
        return shared - cached >= (self._multiple if shared == limit else WORTH_WAITING)

    def _match(self, shard: int, lease: Lease, limit: int) -> Match:
        in_pages, pages = lease.match(limit, self._multiple)
        if not self._snapshots.most:
            return Match(in_pages, pages, in_pages, None)
        cached, snapshot = self._snapshots.find(shard, lease, in_pages)
        if lease.match(cached, self._multiple)[0] < cached:  # a window's pages may have gone
            cached, snapshot = 0, None
        return Match(cached, pages, in_pages, snapshot)

    def _pauses(self, row: Row, in_pages: int, limit: int) -> set[int]:
        """Where other prompts are likely to part from this one: as an earlier one did, the next one, or a next turn."""
        if not self._snapshots.most:
            return set()
        forks = [in_pages]
        if self.waiting:
            forks.append(min(limit, self._reusable(self.waiting[0], row.job)))
        if not row.job.private:
            page = self.sizes.paging.page
            forks.append(min(limit, row.goal - TEMPLATE_TAIL) // page * page)
        return {x - x % self._multiple for x in forks if self._is_worth_sharing(x, row.cached, limit)}

    def _to_devices(self, tree: Any) -> Any:
        return hosts.to_devices(tree, self.placement.sharding(("rows",)))
