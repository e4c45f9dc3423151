"""How the server's routes reach the model."""

from collections import abc
from typing import Any

from jspec.interface.options import Options
from jspec.interface.requests import Request
from jspec.llm import LLM


class Dispatcher:
    """Hands requests to the engine of one process, which steps in the background. Any thread may call it."""

    leads = True  # whether this process serves. One that does not runs `follow`

    def __init__(self, llm: LLM) -> None:
        self.llm = llm

    def submit(self, prompts: list[Any], options: Options) -> list[Request]:
        """Starts `n` requests for each prompt. A bad prompt or option raises ValueError, and starts none."""
        requests = self.llm.requests(prompts, options)
        for request in requests:
            request.sequence.streamed = True
        self.llm.engine.submit(request.sequence for request in requests)
        self.llm.engine.work_in_background()
        return requests

    def cancel(self, requests: abc.Iterable[Request]) -> None:
        """Frees the rows of those that are unfinished. It returns at once."""
        self.llm.engine.cancel(request.sequence for request in requests)

    def warm_up(self, prompts: list[Any], options: Options) -> None:
        """Compiles what such requests would need."""
        self.llm.warm_up(prompts, **options)

    def close(self) -> None:
        """Cancels what is unfinished, and waits for the engine to come to rest."""
        engine = self.llm.engine
        engine.cancel_all()
        engine.wait(lambda: not engine.busy)

    def follow(self) -> None:
        """Does what the process that serves does, until that one closes."""
        raise ValueError("this process serves, so it has none to follow: call follow only where `leads` is false")


def dispatcher_for(llm: LLM) -> Dispatcher:
    return Dispatcher(llm)
