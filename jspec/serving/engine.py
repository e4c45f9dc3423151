"""The engine: submit, cancel and step. Any thread may call them, and whoever waits does the stepping for all."""

import contextlib
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from jspec.decoding.drafter import Drafter
from jspec.models.transformer import Transformer
from jspec.parallel import hosts
from jspec.result import Usage
from jspec.serving.answers import Answers
from jspec.serving.batch import Batch
from jspec.serving.capacity import Capacity, DoesNotFit
from jspec.serving.compiled import Compiled
from jspec.serving.costs import Curves
from jspec.serving.jobs import BATCH_SECONDS, STREAM_SECONDS, Job, Sizes
from jspec.serving.programs import Models

PASSES_BETWEEN_ROUNDS = 8  # of prefill. While a stream runs, it is one


class Engine:
    def __init__(self, compiled: Compiled, capacity: Capacity) -> None:
        self.compiled, self.capacity, self.curves = compiled, capacity, Curves(compiled)
        # All that other threads touch while one is stepping.
        self._turn = threading.Condition()
        self._submitted, self._cancelled = deque[Job](), deque[Job]()
        self._stepper: int | None = None
        self._has_worker, self._serving, self._last_ticket = False, 0, 0
        self._swapping = 0  # threads that wait to replace the weights, which go before those that would step
        self.awaited: set[object] = set()

        self.batch: Batch | None = None
        self.jobs: dict[Job, float] = {}  # all that are unfinished, with the seconds of compilation before each
        self._waiting = deque[Job]()
        self._wanted: Sizes | None = None
        self._answers = Answers(compiled.drafter.recalls)
        self._totals, self._rounds, self._passes = Counter[str](), 1, 0

    @property
    def busy(self) -> bool:
        return bool(self._submitted or self.jobs)

    def submit(self, jobs: Iterable[Job], *, last: bool = False) -> None:
        """Unless they go `last`, calls take turns at the front, so a short one does not wait for all of a long one."""
        with self._turn:
            for ticket, job in enumerate(jobs, (self._last_ticket if last else self._serving) + 1):
                job.ticket, self._last_ticket = ticket, max(ticket, self._last_ticket)
                self._submitted.append(job)

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Each ends with the tokens that it has, in the next step."""
        for job in jobs:
            if not job.done:
                job.cancelled = True
                self._cancelled.append(job)

    def step(self, unless: Callable[[], bool] = lambda: False) -> None:
        """One pass of prefill, or one call of the loop. It waits for its turn, `unless` that becomes needless."""
        try:
            with self._turn:
                self._turn.wait_for(lambda: (self._stepper is None and not self._swapping) or unless())
                if unless():
                    return
                self._stepper = threading.get_ident()
            self._step()
        except BaseException as error:
            if self._stepper == threading.get_ident():
                self._recover(error)
            if not isinstance(error, Exception):
                raise
        finally:
            with self._turn:
                if self._stepper == threading.get_ident():
                    self._stepper = None
                    self._turn.notify_all()

    def swap(self, target: Transformer | None = None, drafter: Drafter | None = None) -> None:
        """For weights of the same shapes. The cache goes, and unfinished jobs read their text again and go on."""
        with self._between_steps():
            if (batch := self.batch) is not None:
                while batch.rows:
                    batch.remove(next(reversed(batch.rows)))
                batch.free()
            if target is not None:
                for job in self.jobs:
                    job.weights_changed_at.append(len(job.tokens))
            self.batch = None
            both = (target or self.compiled.target, drafter or self.compiled.drafter)
            self.compiled.target, self.compiled.drafter = self.capacity.target, self.capacity.drafter = both
            self.compiled.models = Models(*both)

    @contextlib.contextmanager
    def _between_steps(self) -> Iterator[None]:
        with self._turn:
            self._swapping += 1
            try:
                self._turn.wait_for(lambda: self._stepper is None)
                yield
            finally:
                self._swapping -= 1
                self._turn.notify_all()

    def wait(self, ready: Callable[[], bool]) -> None:
        while not ready():
            self.step(unless=ready)

    def work_in_background(self) -> bool:
        """Until no job is left, or the program ends. Several processes cannot, as they must step alike."""

        def work() -> None:
            while True:
                with self._turn:
                    self._has_worker = self.busy and (threading.main_thread().is_alive() or bool(self.awaited))
                    if not self._has_worker:
                        return
                self.step()

        with self._turn:
            if not self._has_worker and jax.process_count() == 1:
                threading.Thread(target=work, name="jspec").start()
                self._has_worker = True
            return self._has_worker

    def usage(self) -> Usage:
        page_bytes, paging = self.capacity.page_bytes, (batch := self.batch) and batch.sizes.paging
        pool = page_bytes @ (paging.pages if paging else np.zeros(page_bytes.shape[1], int))
        share = float(pool[1] / max(1, pool.sum()))
        return Usage(self.compiled.waited, pool_bytes=int(pool.sum()), drafter_cache_share=share, **self._totals)

    def _step(self) -> None:
        self._take_orders()
        if not self.jobs:
            return
        batch = self._fitting_batch()
        decoding = [row.job for row in batch.rows.values() if row.decoding]
        streamed = any(job.streamed for job in decoding)
        # Waiting for the loop to compile is no reason to stop prefilling. But processes must not differ in that.
        can_decode = bool(decoding) and (self.compiled.has(batch.sizes) or jax.process_count() > 1)
        overdue = can_decode and self._is_round_due(decoding)
        if not overdue and (advanced := batch.prefill()):
            self._passes += 1
        else:
            rounds = 1 if overdue or self._must_watch_for_stops(decoding) else self._rounds
            advanced, ran, seconds = batch.decode(rounds, self.curves)
            self._passes = 0
            if ran:  # the loop may have returned early, so its limit says nothing of its pace
                paced = ran * (STREAM_SECONDS if streamed else BATCH_SECONDS) / seconds
                self._rounds = int(hosts.agree(np.clip(paced, 1, min(2 * self._rounds, 1024))))
        self._serving = max([self._serving, *(job.ticket for job in advanced)])
        self._tell(advanced)

    def _is_round_due(self, decoding: list[Job]) -> bool:
        """Whether the running rows have waited long enough for others' prefill."""
        if any(job.streamed for job in decoding):
            return self._passes >= 1
        if any(job.repeatable for job in decoding):
            return False  # the number of passes follows what is cached, and must not decide who shares a round
        return self._passes >= PASSES_BETWEEN_ROUNDS

    def _must_watch_for_stops(self, decoding: list[Job]) -> bool:
        """Whether a row that ran on past its stop string would change another's tokens, through the scheduler."""
        if len(self.jobs) == 1 or not self.compiled.scheduled:
            return False
        return any(job.repeatable for job in decoding) and any(job.has_stop_strings for job in decoding)

    def _take_orders(self) -> None:
        with self._turn:
            arrived = list(self._submitted)
            self.jobs |= dict.fromkeys(arrived, self.compiled.waited)
            self._submitted.clear()
            cancelled = [self._cancelled.popleft() for _ in range(len(self._cancelled))]
        if arrived:
            self._queue(sorted([*self._waiting, *arrived], key=lambda job: job.ticket))
        if ended := [x for x in (*arrived, *cancelled) if x.done or x.cancelled or len(x.prompt) >= x.max_length]:
            self._end(ended)
        if arrived and self.jobs:
            running = self.batch.sizes if self.batch is not None and self.batch.rows else None
            self._wanted = self.capacity.sizes(self.jobs, growing=running is not None)
            if running is None:
                self._rounds, self._passes = 1, 0
                self.curves.restart()
            elif running.suits(self._wanted) and running.rows >= min(self._wanted.rows, len(self.jobs)):
                self._wanted = running
            if self._spare_sizes(self._wanted):
                self.compiled.in_background(self._wanted)

    def _spare_sizes(self, wanted: Sizes) -> Sizes | None:
        """Others that can start at once. Only the native kernels give the same logits in any."""
        if self.compiled.has(wanted) or not self.capacity.placement.backend.is_native or jax.process_count() > 1:
            return None
        if any(job.repeatable for job in self.jobs):
            return None
        able = [x for x in self.compiled.ready() if x.suits(wanted)]
        return min(able, key=lambda x: (x.rows < wanted.rows, abs(x.rows - wanted.rows)), default=None)

    def _fitting_batch(self) -> Batch:
        """To change sizes, the rows go back to waiting, and find their pages again."""
        assert self._wanted is not None
        sizes, old = self._spare_sizes(self._wanted) or self._wanted, self.batch
        if old is not None and old.sizes == sizes:
            return old
        if old is not None and old.rows and old.sizes.suits(sizes):
            try:
                self.compiled.get(sizes)
            except DoesNotFit:  # those that run should not fail because more have come
                self._wanted = old.sizes
                return old
        while old is not None and old.rows:
            old.remove(next(reversed(old.rows)))
        self.batch = old = old if old is not None and old.sizes.paging == sizes.paging else None  # frees its pools
        self.batch = Batch(self.compiled, sizes, self.capacity.resumes, self._waiting, self._totals, self._answers, old)
        return self.batch

    def _queue(self, jobs: list[Job]) -> None:
        self._waiting.clear()
        self._waiting.extend(jobs)

    def _end(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.done = True
        self._queue([job for job in self._waiting if not job.done])
        self._tell([job for job in dict.fromkeys(jobs) if job in self.jobs])

    def _tell(self, jobs: list[Job]) -> None:
        """Then frees the rows of those that are done."""
        self._count_pages()
        for job in jobs:
            job.compile_seconds = self.compiled.waited - self.jobs[job]
            job.listener()
            if job.done:
                del self.jobs[job]
        if self.batch is not None:
            for index in [index for index, row in self.batch.rows.items() if row.job.done]:
                self.batch.remove(index)
        self._count_pages()
        if not self.jobs:
            self.curves.store()

    def _count_pages(self) -> None:
        held = [[len(pool.users) for pool in pools] for pools in self.batch.pools] if self.batch else None
        self._totals["cache_bytes"] = int((held @ self.capacity.page_bytes.sum(0)).max()) if held else 0
        self._totals["peak_cache_bytes"] = max(self._totals["peak_cache_bytes"], self._totals["cache_bytes"])

    def _recover(self, error: BaseException) -> None:
        """A call that was cut short may have consumed the arrays. After Ctrl-C, the jobs of others are recomputed."""
        if self.batch is not None:
            self.batch.free()
        self.batch = None
        self._waiting.clear()
        if isinstance(error, Exception):
            for job in self.jobs:
                job.error = error
            return self._end(list(self.jobs))
        with self._turn:
            self._submitted = deque(dict.fromkeys([*self.jobs, *self._submitted]))
