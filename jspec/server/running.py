"""Runs the application on uvicorn, until a signal ends it."""

import os
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from jspec.server.listener import BACKLOG

# Longer than clients and proxies keep an idle connection, or they would now and then send on one that is closing.
KEEP_ALIVE_SECONDS = 75
INTERRUPTED = 130  # an exit status


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, when_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._when_ready = when_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._when_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """On a second Ctrl-C, uvicorn would print a traceback for each request that it abandons."""
        if self.should_exit and sig == signal.SIGINT:
            os._exit(INTERRUPTED)
        super().handle_exit(sig, frame)

    def run_until_signalled(self, listener: socket.socket) -> None:
        """After SIGTERM or Ctrl-C it takes no new request, and returns when those that it has are answered."""
        # uvicorn raises the signal again when it has finished. By default, that would kill the process.
        previous = signal.signal(signal.SIGTERM, self.handle_exit)
        try:
            self.run([listener])
        finally:
            signal.signal(signal.SIGTERM, previous)
