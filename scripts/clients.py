"""Streaming clients that are light enough to share a few cores with the server that they load."""

import asyncio
import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

PATIENCE_SECONDS = 600
TOKEN_IDS = re.compile(rb'"token_ids": ?(\[[\d, ]*\])')
COMPLETION_TOKENS = re.compile(rb'"completion_tokens": ?(\d+)')


class Job(NamedTuple):
    route: str
    body: dict[str, Any]
    leaves_after: int | None = None  # tokens, after which the client disconnects


@dataclass
class Tally:
    finished: int = 0
    disconnected: int = 0
    tokens: int = 0  # that clients received
    seconds: float = 0.0
    failures: list[str] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


async def load(port: int, jobs: Iterator[Job], clients: int) -> Tally:
    """Each client takes the next job as soon as it has done its last."""
    tally = Tally()

    async def client() -> None:
        for job in jobs:
            try:
                tokens = await asyncio.wait_for(stream(port, job), PATIENCE_SECONDS)
            except (OSError, ValueError) as error:
                tally.failures.append(repr(error))
                await asyncio.sleep(1)
                continue
            tally.tokens += tokens
            if job.leaves_after is None:
                tally.finished += 1
            else:
                tally.disconnected += 1

    began = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    tally.seconds = time.perf_counter() - began
    return tally


async def stream(port: int, job: Job) -> int:
    """Returns the tokens that came. Raises ValueError unless they are all that were asked for."""
    body = job.body | {"stream": True, "stream_options": {"include_usage": True}}
    if job.leaves_after is not None:
        body["return_token_ids"] = True
    content = json.dumps(body).encode()
    head = f"POST {job.route} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(head.encode() + content)
        if job.leaves_after is not None:
            return await read_some(reader, job.leaves_after)
        response = await reader.read()
    finally:
        writer.close()
    counts = COMPLETION_TOKENS.findall(response)
    if b"data: [DONE]" not in response or not counts or int(counts[-1]) != body["max_tokens"]:
        raise ValueError(f"not {body['max_tokens']} tokens: {response[:20]!r} ... {response[-300:]!r}")
    return int(counts[-1])


async def read_some(reader: asyncio.StreamReader, wanted: int) -> int:
    tokens = 0
    last_line = b""
    async for line in reader:
        if found := TOKEN_IDS.search(line):
            tokens += len(json.loads(found[1]))
        if tokens >= wanted:
            return tokens
        last_line = line
    raise ValueError(f"the stream ended after {tokens} tokens, with {last_line[-300:]!r}")
