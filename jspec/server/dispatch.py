"""How the server's routes reach the model."""

from collections import abc
from typing import Any, Protocol

from jspec.interface.options import Options
from jspec.interface.requests import Request
from jspec.llm import LLM
from jspec.server.lockstep import Lockstep


class Dispatcher(Protocol):
    """Hands requests to an engine that steps in the background. Any thread may call it."""

    llm: LLM
    leads: bool  # whether this process serves. One that does not runs `follow`

    @property
    def can_serve(self) -> bool:
        """False once a failure has put an end to all requests."""

    def submit(self, prompts: list[Any], options: Options) -> list[Request]:
        """Starts `n` requests for each prompt. A bad prompt or option raises ValueError, and starts none."""

    def cancel(self, requests: abc.Iterable[Request]) -> None:
        """Frees the rows of those that are unfinished. It returns at once."""

    def warm_up(self, prompts: list[Any], options: Options) -> None:
        """Compiles what such requests would need."""

    def close(self) -> None:
        """Cancels what is unfinished, waits for the engine to come to rest, and lets the other processes go."""

    def follow(self) -> None:
        """Does what the process that serves does, until that one closes."""


class OneProcess:
    """The `Dispatcher` of a process that has the whole mesh."""

    can_serve = True

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self.leads = True

    def submit(self, prompts: list[Any], options: Options) -> list[Request]:
        return self.llm.submit_all(prompts, **options)

    def cancel(self, requests: abc.Iterable[Request]) -> None:
        self.llm.engine.cancel(request.sequence for request in requests)

    def warm_up(self, prompts: list[Any], options: Options) -> None:
        self.llm.warm_up(prompts, **options)

    def close(self) -> None:
        engine = self.llm.engine
        engine.cancel_all()
        engine.wait(lambda: not engine.busy)

    def follow(self) -> None:
        raise ValueError("this process serves, so it has none to follow: call follow only where `leads` is false")


def dispatcher_for(llm: LLM) -> Dispatcher:
    """Every process must call it."""
    return OneProcess(llm) if llm.engine.device.limits.alone else Lockstep(llm)
