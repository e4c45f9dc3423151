"""The engine: submit, cancel and step. Any thread may call them, and whoever waits does the stepping for all."""

import contextlib
import threading
import time
from collections import Counter, abc, deque
from typing import NamedTuple

import numpy as np

from jspec.engine.admission import Admission
from jspec.engine.choice import Chooser
from jspec.engine.device import Device, PendingStep, PromptChunk, Readiness
from jspec.engine.inbox import Inbox
from jspec.engine.large_pass import cut_to_small_pass, suits_large_pass
from jspec.engine.pace import passes_between_rounds, step_seconds
from jspec.engine.pages import PageTable
from jspec.engine.sequence import Sequence, Status
from jspec.engine.turns import Turns
from jspec.result import Usage
from jspec.runtime import progress
from jspec.runtime.out_of_memory import explained


class Share(NamedTuple):
    """One sequence's part in a step."""

    sequence: Sequence
    place: int  # in the step's results
    pages: PageTable | None  # if the sequence has others when the step is read, it has lost its row meanwhile
    most_tokens: int
    chunk_end: int | None = None  # in a pass of prefill


class Step(NamedTuple):
    """Work that has been dispatched, and not yet read."""

    shares: list[Share]
    wait: PendingStep
    prefill_tokens: int | None  # None for rounds


class Driver(NamedTuple):
    """The one thread that may step."""

    thread: threading.Thread
    relay: abc.Callable[[list[Sequence]], None]  # is given what other threads cancel


class Engine:
    """The next step is dispatched before the last is read, so the device does not wait for the host."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.awaited: set[object] = set()  # by asyncio tasks, for which the worker outlives the main thread

        # All that other threads touch while one is stepping.
        self._turns = Turns()
        self._inbox = Inbox(device.limits, self._turns.changed)
        self._has_worker = False
        self._driver: Driver | None = None

        self.admission = Admission(device)
        self.sequences: dict[Sequence, float] = {}  # the unfinished, with the total of compile_seconds before each
        self._chooser = Chooser(device, self._inbox.news.set)
        self._in_flight: Step | None = None
        self._must_choose = True
        self._rounds = 1  # in the next step of decoding
        self._passes = 0  # of prefill, since the last round
        self._totals = Counter[str]()
        self.expert_load: np.ndarray | int = 0  # the sum over all finished sequences

    @property
    def busy(self) -> bool:
        return bool(self._inbox.submitted or self.sequences)

    @property
    def running(self) -> int:
        """How many sequences have a row. Any thread may ask, and does not wait for a step."""
        return len(self.admission.running)

    @property
    def waiting(self) -> int:
        """How many unfinished sequences have no row."""
        return max(0, len(self._inbox.submitted) + len(self.sequences) - self.running)

    def submit(self, sequences: abc.Iterable[Sequence], *, last: bool = False) -> None:
        """Unless they go `last`, calls take turns at the front, so a short one does not wait for all of a long one."""
        self._inbox.submit(list(sequences), last)

    def cancel(self, sequences: abc.Iterable[Sequence]) -> None:
        """Each ends with the tokens that it has, in the next step."""
        unfinished = [sequence for sequence in sequences if not sequence.finished]
        if driver := self._other_driver():
            driver.relay(unfinished)
        else:
            self._inbox.cancel(unfinished)

    def cancel_all(self) -> None:
        with self._turns.changed:
            unfinished = [*self._inbox.submitted, *self.sequences]
        self.cancel(unfinished)

    def take_over(self, relay: abc.Callable[[list[Sequence]], None]) -> None:
        """From now on only this thread steps and cancels, so that it can keep several processes in step."""
        self._driver = Driver(threading.current_thread(), relay)

    def abandon(self, error: Exception) -> None:
        """Fails every unfinished sequence, with no further step."""
        with self._turns.take_first():
            self._take_orders()
            self._fail_all(error)

    def choose_again(self) -> None:
        """Tells the engine of a program that was compiled without its asking, and may suit its sequences better."""
        self._inbox.news.set()

    def step(self, unless: abc.Callable[[], bool] = lambda: False) -> None:
        """Dispatches one step, and reads the one before. It waits for its turn, `unless` that becomes needless."""
        with self._turns.take(unless) as has_turn:
            if has_turn:
                with self._recovering():
                    self._step()

    def wait(self, ready: abc.Callable[[], bool]) -> None:
        if self._other_driver():
            with self._turns.changed:
                self._turns.changed.wait_for(ready)
        while not ready():
            self.step(unless=ready)

    def work_in_background(self) -> bool:
        """Steps until nothing is left, or the program ends. Several processes cannot, as they must step alike."""
        if self._other_driver():
            return True
        with self._turns.changed:
            if not self._has_worker and self.device.limits.alone:
                threading.Thread(target=self._work, name="jspec").start()
                self._has_worker = True
            return self._has_worker

    @contextlib.contextmanager
    def changing_weights(self, *, of_target: bool) -> abc.Iterator[None]:
        """Holds the engine still and drops the cache. Unfinished sequences then read their text again, and go on."""
        with self._turns.take_first():
            with self._recovering():
                self._read_in_flight()
            self._drop_cache()
            yield
            if of_target:
                for sequence in self.sequences:
                    sequence.weights_changed_at.append(sequence.answer_length)

    @contextlib.contextmanager
    def paused(self) -> abc.Iterator[None]:
        """Holds the engine still, with nothing on the devices, and keeps the cache."""
        with self._turns.take_first():
            with self._recovering():
                self._read_in_flight()
            yield

    def usage(self) -> Usage:
        pages = self.admission.sizes.paging.pages
        target, drafter = self.device.page_bytes() @ pages if pages else (0, 0)
        share = float(drafter / max(1, target + drafter))
        return Usage(pool_bytes=int(target + drafter), drafter_cache_share=share, **self._totals)

    @contextlib.contextmanager
    def waiting_for_the_compiler(self) -> abc.Iterator[None]:
        began = time.perf_counter()
        try:
            with progress.step("Compiling"):
                yield
        finally:
            self._totals["compile_seconds"] += time.perf_counter() - began  # type: ignore[assignment]

    def _other_driver(self) -> Driver | None:
        if self._driver is None or self._driver.thread is threading.current_thread():
            return None
        return self._driver

    def _work(self) -> None:
        while True:
            with self._turns.changed:
                is_wanted = threading.main_thread().is_alive() or bool(self.awaited)
                self._has_worker = self.busy and is_wanted
                if not self._has_worker:
                    return
            self.step()

    def _step(self) -> None:
        if self._inbox.news.is_set():
            self._inbox.news.clear()
            self._take_orders()
            self._must_choose = True
        if not self.sequences:
            return
        if self._must_choose and not self._choose_program():
            return
        previous = self._in_flight
        step = self._dispatch()
        self._in_flight = step
        if previous is not None:
            self._read(previous)
        elif step is None:  # the rest need another program
            self._must_choose = True

    def _take_orders(self) -> None:
        with self._turns.changed:
            arrived = list(self._inbox.submitted)
            if arrived and not self.sequences:
                self._start_afresh()
            self.sequences |= dict.fromkeys(arrived, self._totals["compile_seconds"])
            self._inbox.submitted.clear()
            cancelled = self._inbox.take_cancelled()
        if arrived:
            queue = sorted([*self.admission.waiting, *arrived], key=lambda sequence: sequence.ticket)
            self.admission.waiting = deque(queue)
        needless = [sequence for sequence in arrived if _needs_no_step(sequence)]
        if needless or cancelled:
            self._end([*needless, *cancelled])

    def _start_afresh(self) -> None:
        self._in_flight = None  # it can only hold sequences that have ended
        self._rounds = 1
        self._passes = 0
        self.device.restart()

    def _choose_program(self) -> bool:
        """Returns whether any sequence can run. If none can, it first waits for news."""
        admission = self.admission
        running = admission.sizes if admission.running else None
        if self.device.limits.alone:
            choice = self._chooser.choose(self.sequences, running)
        else:
            with self.waiting_for_the_compiler():  # as several processes compile in step
                choice = self._chooser.choose(self.sequences, running)
        if choice.failures:
            failed = [sequence for sequence in self.sequences if sequence.demand in choice.failures]
            for sequence in failed:
                sequence.error = choice.failures[sequence.demand]
            self._end(failed)
            return False
        if choice.sizes is None:
            self._wait_for_news()
            return False
        if choice.sizes != admission.sizes:
            self._read_in_flight()
            admission.resize(choice.sizes)
            self.device.use(choice.sizes)
        admission.overtaking = choice.overtaking
        admission.large_pass_is_compiling = self._chooser.prepare_awaited_pass(admission.waiting, choice.sizes)
        if admission.large_pass_is_compiling and not admission.running and admission.next_waiting() is None:
            self._wait_for_news()
            return False
        self._must_choose = False
        return True

    def _wait_for_news(self) -> None:
        self._read_in_flight()
        with self.waiting_for_the_compiler():
            self._inbox.news.wait()

    def _dispatch(self) -> Step | None:
        """A pass of prefill or some rounds, or None if the next step depends on the one that is on the device."""
        in_flight = self._in_flight
        decoding = self.admission.decoding()
        if in_flight is not None and self._must_read_first(in_flight, decoding):
            return None
        if self._is_round_due(decoding):
            return self._dispatch_rounds(1)
        if step := self._dispatch_prefill():
            return step
        if in_flight is not None and in_flight.prefill_tokens is not None and self._may_prefill_more():
            return None  # a prompt may be waiting for the prefix that is being read
        return self._dispatch_rounds(1 if self._must_watch_for_stops(decoding) else self._rounds)

    def _must_read_first(self, in_flight: Step, decoding: list[Sequence]) -> bool:
        # A recurrent state can be copied only while the host knows how far it has got.
        keeps_states = in_flight.prefill_tokens is None and self.admission.sizes.paging.snapshots > 0
        return keeps_states or self._must_watch_for_stops(decoding)

    def _may_prefill_more(self) -> bool:
        admission = self.admission
        if any(sequence.status is Status.PREFILLING for sequence in admission.running.values()):
            return True
        return len(admission.running) < admission.sizes.rows and admission.next_waiting() is not None

    def _is_round_due(self, decoding: list[Sequence]) -> bool:
        """Whether the running rows have waited long enough for others' prefill."""
        if not decoding or not self._may_prefill_more():
            return False
        streams = _count_streams(decoding)
        if not streams and any(sequence.repeatable for sequence in decoding):
            return False  # the number of passes follows what is cached, and must not decide who shares a round
        return self._passes >= passes_between_rounds(streams)

    def _must_watch_for_stops(self, decoding: list[Sequence]) -> bool:
        """Whether a row that ran on past its stop string would change another's tokens, through the scheduler."""
        if len(self.sequences) == 1 or not self.device.limits.scheduled:
            return False
        return any(x.repeatable for x in decoding) and any(x.has_stop_strings for x in decoding)

    def _dispatch_prefill(self) -> Step | None:
        chunks = self.admission.plan_prefill(may_preempt=self._in_flight is None)
        if not chunks:
            return None
        large = self._takes_large_pass(chunks)
        if not large:
            chunks = cut_to_small_pass(chunks, self.device.limits)
        wait = self.device.prefill(chunks, large)
        self.admission.note_prefill(chunks)
        self._passes += 1
        shares = []
        for chunk in chunks:
            sequence = chunk.sequence
            end = chunk.start + chunk.tokens
            first_token = int(end == len(sequence.tokens))
            sequence.unread += first_token
            shares.append(Share(sequence, chunk.lane, sequence.pages, first_token, end))
        return Step(shares, wait, sum(chunk.tokens for chunk in chunks if not chunk.drafter_only))

    def _takes_large_pass(self, chunks: list[PromptChunk]) -> bool:
        """The first pass that would gain from that program starts its compilation."""
        if not suits_large_pass(chunks, self.admission.passes):
            return False
        return self.device.prepare_large_pass(self.admission.sizes, lambda: None) is Readiness.READY

    def _dispatch_rounds(self, rounds: int) -> Step | None:
        rounds = self.admission.plan_rounds(rounds, may_preempt=self._in_flight is None)
        decoding = self.admission.decoding()
        if not rounds or not decoding:
            return None
        # While prompts wait, the loop returns as soon as a row is free.
        min_active = 1 if self.admission.next_waiting() is None else len(decoding)
        wait = self.device.decode(decoding, rounds, min_active)
        self._passes = 0
        most_tokens = rounds * self.device.limits.round_tokens
        for sequence in decoding:
            sequence.unread += most_tokens
        return Step([Share(sequence, sequence.row, sequence.pages, most_tokens) for sequence in decoding], wait, None)

    def _read_in_flight(self) -> None:
        step = self._in_flight
        self._in_flight = None
        if step is not None:
            self._read(step)

    def _read(self, step: Step) -> None:
        gained, seconds, draft_seconds = step.wait()
        self._chooser.note_step(seconds)
        shares = [share for share in step.shares if share.sequence.pages is share.pages]
        for sequence, place, _, most_tokens, chunk_end in shares:
            sequence.extend(gained, place)
            sequence.unread -= most_tokens
            self._totals["tokens"] += int(gained.tokens[place])
            drafter_length = int(gained.drafter_length[place])
            if chunk_end is not None:
                sequence.prefill_seconds += seconds
                self.admission.note_cached(sequence, chunk_end, drafter_length)
            else:
                sequence.decode_seconds += seconds
                self.admission.note_cached(sequence, len(sequence.tokens) - 1, drafter_length)
                self.admission.keep_state_if_useful(sequence, drafter_length)

        advanced = [share.sequence for share in shares]
        if step.prefill_tokens is not None:
            self._totals.update({"prefill_seconds": seconds, "prefilled": step.prefill_tokens})  # type: ignore[dict-item]
        else:
            rounds = int(gained.rounds.max())
            self._totals.update({"decode_seconds": seconds, "draft_seconds": draft_seconds, "rounds": rounds})  # type: ignore[dict-item]
            self._pace(rounds, seconds, _count_streams(advanced))
        self._inbox.note_served(advanced)
        self._tell(advanced)

    def _pace(self, rounds: int, seconds: float, streams: int) -> None:
        """Goes by the rounds that ran. The loop may have returned early, so its limit says nothing of its pace."""
        if rounds:
            affordable = rounds * step_seconds(streams) / seconds
            self._rounds = int(np.clip(affordable, 1, min(2 * self._rounds, 1024)))

    def _end(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.finish()
        self.admission.waiting = deque(sequence for sequence in self.admission.waiting if not sequence.finished)
        self._tell([sequence for sequence in dict.fromkeys(sequences) if sequence in self.sequences])

    def _tell(self, sequences: list[Sequence]) -> None:
        """Calls their listeners, and then frees the rows of those that are finished."""
        self._count_pages()
        for sequence in sequences:
            sequence.compile_seconds = self._totals["compile_seconds"] - self.sequences[sequence]
            sequence.listener()
            if sequence.finished:
                del self.sequences[sequence]
                if sequence.expert_load is not None:
                    self.expert_load = self.expert_load + sequence.expert_load.astype(np.int64)
                if sequence.pages is not None:
                    self.admission.release(sequence)
        self._count_pages()
        if not self.sequences:
            self.device.rest()

    def _count_pages(self) -> None:
        held = [[len(pool.users) for pool in pools] for pools in self.admission.pools]
        size = int((held @ self.device.page_bytes().sum(0)).max()) if held else 0
        self._totals["cache_bytes"] = size
        self._totals["peak_cache_bytes"] = max(self._totals["peak_cache_bytes"], size)

    def _drop_cache(self) -> None:
        """Every unfinished sequence waits again. It trusts nothing that an interruption may have left half done."""
        self._in_flight = None
        self.device.clear()
        self.admission.clear()
        for sequence in self.sequences:
            sequence.pages = None
            if not sequence.finished:
                sequence.status = Status.WAITING
        self.admission.waiting = deque(sorted(self.sequences, key=lambda sequence: sequence.ticket))
        self._must_choose = True

    def _fail_all(self, error: Exception) -> None:
        self._drop_cache()
        for sequence in self.sequences:
            sequence.error = error
        self._end(list(self.sequences))

    @contextlib.contextmanager
    def _recovering(self) -> abc.Iterator[None]:
        """A step that is cut short may have consumed the arrays. An error fails every sequence, and Ctrl-C none."""
        try:
            with explained(
                "generating", "lower cache_tokens, batch_size or prefill_tokens, or free what else it holds"
            ):
                yield
        except Exception as error:
            self._fail_all(error)
        except BaseException:
            self._drop_cache()
            self._inbox.end_again([sequence for sequence in self.sequences if sequence.finished or sequence.cancelled])
            raise


def _count_streams(sequences: list[Sequence]) -> int:
    return sum(sequence.streamed for sequence in sequences)


def _needs_no_step(sequence: Sequence) -> bool:
    is_full = len(sequence.tokens) >= sequence.max_length
    return sequence.finished or sequence.cancelled or is_full
