"""Work in other threads. The executors of `concurrent.futures` refuse it once the main thread has ended."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Value = TypeVar("Value")


def in_thread(work: Callable[[], Value], name: str) -> Future[Value]:
    """The process waits for it before it ends, but Ctrl-C does not."""
    future = Future[Value]()
    threading.Thread(target=_settle, args=(future, work), name=name).start()
    return future


class Worker:
    """One thread that does its work in order, and ends with this object or with the process."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue = queue.SimpleQueue()
        thread = threading.Thread(target=_serve, args=(self._queue,), name=name, daemon=True)
        thread.start()
        weakref.finalize(self, _stop, self._queue, thread)

    def submit(self, work: Callable[[], Value]) -> Future[Value]:
        future = Future[Value]()
        self._queue.put((future, work))
        return future


def _settle(future: Future[Value], work: Callable[[], Value]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def _serve(orders: queue.SimpleQueue) -> None:
    while order := orders.get():
        _settle(*order)
        del order  # it may hold the worker's owner


def _stop(orders: queue.SimpleQueue, thread: threading.Thread) -> None:
    orders.put(None)
    if not threading.main_thread().is_alive() and thread is not threading.current_thread():
        thread.join()  # a thread that is inside XLA while Python ends would abort the process
