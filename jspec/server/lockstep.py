"""Serving on several processes. Process 0 hears the clients, and all take the same steps.

Before each step, process 0 tells the others what has arrived and what has been cancelled, as JSON. Each process then
checks and starts the same requests. One thread of each does all this, since collectives must come in one order.
"""

import json
import logging
import signal
import threading
import zlib
from collections import abc
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jspec.engine.sequence import Sequence
from jspec.interface.options import Options
from jspec.interface.requests import Request
from jspec.llm import LLM
from jspec.parallel import hosts
from jspec.runtime.threads import in_thread
from jspec.runtime.validation import first_line

log = logging.getLogger("jspec")

Action = Literal["submit", "warm_up"]


class OutOfStep(OSError):
    """The processes cannot do something together. It is no fault of a request."""


class Order(NamedTuple):
    """A call that waits on process 0 for the end of a step."""

    action: Action
    arguments: str  # the prompts and the options, as JSON
    outcome: Future[list[Request]]


@dataclass
class Bulletin:
    """What process 0 tells the others between two steps."""

    calls: list[tuple[Action, str]] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)  # places among the engine's unfinished sequences
    closing: bool = False


class Lockstep:
    """The `Dispatcher` of several processes. From now on, nothing else may give work to the LLM."""

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self.leads = jax.process_index() == 0
        self._doorbell = hosts.Doorbell()

        # What the threads of process 0 leave for the next bulletin.
        self._changed = threading.Condition()
        self._orders: list[Order] = []
        self._cancelled: set[Sequence] = set()
        self._closing = False
        self._failure: OutOfStep | None = None

        self._thread = threading.Thread(target=self._lead, name="jspec-lockstep", daemon=True)
        if self.leads:
            self._thread.start()

    @property
    def can_serve(self) -> bool:
        return self._failure is None

    def submit(self, prompts: list[Any], options: Options) -> list[Request]:
        return self._order("submit", prompts, options)

    def cancel(self, requests: abc.Iterable[Request]) -> None:
        self.llm.engine.cancel(request.sequence for request in requests)

    def warm_up(self, prompts: list[Any], options: Options) -> None:
        self._order("warm_up", prompts, options)

    def close(self) -> None:
        if not self.leads:
            return
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()
        if self._failure is not None:
            raise self._failure

    def follow(self) -> None:
        """From here on SIGTERM and Ctrl-C do not end this process, since the running requests need it."""
        if self.leads:
            raise ValueError("process 0 serves, so it has none to follow: call follow only where `leads` is false")
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, _keep_following)
        in_thread(self._run, "jspec-lockstep").result()  # Python handles no signal in a thread that waits inside jax

    def _order(self, action: Action, prompts: list[Any], options: Options) -> list[Request]:
        if not self.leads:
            raise ValueError(f"only process 0 may call {action}: the others call follow")
        try:
            arguments = json.dumps([prompts, options])
        except (TypeError, RecursionError) as error:
            raise ValueError(f"several processes take only prompts and options that JSON can hold: {error}") from error
        order = Order(action, arguments, Future())
        with self._changed:
            if self._closing:
                raise OutOfStep(str(self._failure or "the server has closed"))
            self._orders.append(order)
            self._changed.notify()
        return order.outcome.result()

    def _note_cancelled(self, sequences: list[Sequence]) -> None:
        with self._changed:
            self._cancelled.update(sequences)

    def _lead(self) -> None:
        """Whatever ends the loop, no caller is left waiting."""
        try:
            self._run()
        except Exception as error:
            self._failure = OutOfStep(f"the devices failed, or another process has ended ({first_line(error)})")
            log.error("No more requests can be served: %s", self._failure)
            self.llm.engine.abandon(self._failure)
        finally:
            with self._changed:
                self._closing = True
            for order in self._orders:
                order.outcome.set_exception(self._failure or OutOfStep("the server has closed"))

    def _run(self) -> None:
        engine = self.llm.engine
        engine.take_over(self._note_cancelled)
        while True:
            bulletin = self._exchange(self._next_bulletin())
            if bulletin.cancelled:
                unfinished = list(engine.sequences)
                engine.cancel([unfinished[place] for place in bulletin.cancelled])
            for action, arguments in bulletin.calls:
                self._call(action, arguments)
            if engine.busy:
                engine.step()
            elif bulletin.closing:
                return
            elif not bulletin.calls:  # all have just agreed that they are idle
                self._sleep()

    def _next_bulletin(self) -> Bulletin:
        """It is empty but on process 0."""
        with self._changed:
            closing = self._closing
            cancelled = self._cancelled
            self._cancelled = set()
            calls = [(order.action, order.arguments) for order in self._orders]
        unfinished = self.llm.engine.sequences
        if closing:
            return Bulletin(cancelled=list(range(len(unfinished))), closing=True)
        return Bulletin(calls, [place for place, sequence in enumerate(unfinished) if sequence in cancelled])

    def _exchange(self, own: Bulletin) -> Bulletin:
        """Returns process 0's. With nothing to tell, one small collective only checks that all are in step."""
        message = b"" if own == Bulletin() else json.dumps(asdict(own)).encode()
        lengths = [len(sequence.tokens) for sequence in self.llm.engine.sequences]
        sizes, states = hosts.gather(np.array([len(message), _checksum(lengths)], np.int32)).T
        if (states != states[0]).any():
            raise OutOfStep("the processes have fallen out of step: restart them all")
        if not sizes[0]:
            return Bulletin()
        return Bulletin(**json.loads(hosts.agree_on_bytes(message, int(sizes[0]))))

    def _call(self, action: Action, arguments: str) -> None:
        """Starts a call's requests on every process or on none, and gives the caller its outcome."""
        requests: list[Request] = []
        refusal: Exception | None = None
        try:
            requests = self._prepare(action, arguments)
        except Exception as error:  # it is this call's alone
            refusal = error
        sequences = [request.sequence for request in requests]
        reading = [refusal is None, *((sequence.prompt, sequence.max_length) for sequence in sequences)]
        readings = hosts.gather(np.int32(_checksum(reading)))
        if (readings != readings[0]).any():
            refusal = OutOfStep(
                "the processes read this request differently: give them the same model files, flags and libraries, "
                "and the same time zone if the chat template writes the date"
            )
        if refusal is None:
            self.llm.engine.submit(sequences)
        if not self.leads:
            return
        with self._changed:
            order = self._orders.pop(0)
        if refusal is None:
            order.outcome.set_result(requests)
        else:
            order.outcome.set_exception(refusal)

    def _prepare(self, action: Action, arguments: str) -> list[Request]:
        """Process 0 too reads the JSON, so that all have the very same values."""
        prompts, options = json.loads(arguments)
        if action == "warm_up":
            self.llm.warm_up(prompts, **options)
            return []
        requests = self.llm.requests(prompts, options)
        for request in requests:
            request.sequence.streamed = True
        return requests

    def _sleep(self) -> None:
        if not self.leads:
            self._doorbell.wait()
            return
        with self._changed:
            self._changed.wait_for(lambda: self._orders or self._closing)
        self._doorbell.ring()


def _checksum(value: list[Any]) -> int:
    """It fits an int32."""
    return zlib.crc32(json.dumps(value).encode()) >> 1


def _keep_following(number: int, frame: object) -> None:
    log.warning("This process ends when process 0 does, which must get the %s.", signal.Signals(number).name)
