"""`--prompts FILE --out FILE`: a line for each result, in the order of the prompts, and resumed after a kill."""

import contextlib
import hashlib
import itertools
import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from filelock import FileLock, Timeout

from jspec.result import Result
from jspec.runtime import progress
from jspec.text.prompt_files import Record, read_records
from jspec.text.prompts import PromptError

if TYPE_CHECKING:
    from jspec.llm import LLM
    from jspec.serving.requests import Request

MARK, VERSION = "jspec", 1  # the first key of every line
OURS = (MARK, "error", "text", "tokens", "finish_reason", "logprobs", "top_logprobs", "prompt_token_ids")
BATCHES_AHEAD = 8  # so that rows stay busy while a long answer holds up the file
LOG_SECONDS = 30


class Place(NamedTuple):
    """Of the next line to write."""

    record: int = 0
    sample: int = 0


class Bulk:
    def __init__(self, prompts: str, encoding: str | None, out: str, settings: Mapping[str, Any], n: int) -> None:
        """`settings` are those that shape the answers."""
        self.prompts, self.out, self.n = prompts, Path(out).expanduser(), n
        self._settings, self._records = _digest(settings), read_records(prompts, encoding=encoding)
        self.place, self.errors = Place(), 0
        self._begun: Record | None = None  # has some of its lines
        if prompts != "-" and self.out.exists() and self.out.samefile(Path(prompts).expanduser()):
            raise ValueError(f"--out would overwrite the prompts in {prompts}: name another file")
        # A pipe can be read only once. In a file, this also finds a fault that would end the run, before it starts.
        in_file = prompts != "-" and Path(prompts).expanduser().is_file()
        self.total = sum(1 for _ in read_records(prompts, encoding=encoding)) if in_file else None

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Keeps other runs out, and passes over the records that have their lines."""
        self.out.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.out.with_name(f".{self.out.name}.lock"), blocking=False).acquire()
        except Timeout:
            raise ValueError(f"another run is writing to {self.out}: wait for it, or name another file") from None
        with lock, self.out.open("a+b") as self._file:
            self._file.seek(end := 0)
            for number, line in enumerate(self._file, 1):
                if not line.endswith(b"\n") and f'{{"{MARK}": '.encode().startswith(line[: len(MARK) + 5]):
                    self._file.truncate(end)  # a kill cut it short
                    break
                self._pass_over(line, f"{self.out}, line {number}")
                end += len(line)
            self._file.seek(end)
            yield

    @property
    def finished(self) -> bool:
        return self.place.record == self.total

    @property
    def lines(self) -> int:
        return self.place.record * self.n + self.place.sample

    def follow(self, lines: int) -> None:
        """For a process that does not write, but must do the same work."""
        self.place = Place(*divmod(lines, self.n))
        self._records = itertools.islice(self._records, self.place.record, None)

    def run(self, llm: "LLM", options: Any, seen: Callable[[Result], None], writes: bool) -> None:
        with contextlib.suppress(PromptError):  # a mistake that is every record's should end the run
            llm.requests([[0]], options)
        coming, ahead, logged = self._requests(llm, options), deque[tuple](), time.monotonic()
        with progress.bar(self.status, self.total) as show:
            while True:
                new = list(itertools.islice(coming, BATCHES_AHEAD * llm.batch_size - len(ahead)))
                llm.engine.submit([work.job for _, work in new if not isinstance(work, str)], last=True)
                ahead += new
                if not ahead:
                    return
                record, work = ahead.popleft()
                outcome = work if isinstance(work, str) else _outcome(work, record)
                if isinstance(outcome, Result):
                    seen(outcome)
                if writes:
                    self._file.write(self._line(record, outcome))
                    self._file.flush()
                self._advance(failed=isinstance(outcome, str))
                show(completed=self.place.record, description=self.status)
                if writes and time.monotonic() - logged > LOG_SECONDS:
                    logged = time.monotonic()
                    os.fsync(self._file.fileno())
                    if not progress.is_watched():
                        print(self.status, file=sys.stderr, flush=True)

    @property
    def status(self) -> str:
        total = "" if self.total is None else f" of {self.total:,}"
        return f"{self.place.record:,}{total} prompts done" + f", error lines: {self.errors:,}" * bool(self.errors)

    def _requests(self, llm: "LLM", options: Any) -> Iterator[tuple[Record, "Request | str"]]:
        """`n` for every record, so that a line's number says whose it is. A string is an error."""
        skip, records = self.place.sample, itertools.chain([self._begun] if self._begun else [], self._records)
        for index, record in enumerate(records, self.place.record):
            try:
                each: list = [record.error] * self.n if record.error else llm.requests([record.prompt], options, index)
            except ValueError as error:
                each = [f"{record.where}: {error.cause if isinstance(error, PromptError) else error}"] * self.n
            yield from ((record, work) for work in each[skip:])
            skip = 0

    def _advance(self, failed: bool) -> None:
        self.place, self.errors = Place(*divmod(self.lines + 1, self.n)), self.errors + failed

    def _mark(self, record: Record) -> dict[str, Any]:
        return {"version": VERSION, **self.place._asdict(), "settings": self._settings, "input": _digest(record.fields)}

    def _line(self, record: Record, outcome: Result | str) -> bytes:
        fields = {}
        for name, value in record.fields.items():
            while name in OURS or name in fields:
                name = f"input_{name}"
            fields[name] = value
        if isinstance(outcome, str):
            own: dict[str, Any] = {"error": outcome}
        else:
            wanted = OURS[2:] if outcome.logprobs is not None else OURS[2:5]
            own = {name: value for name in wanted if (value := getattr(outcome, name)) is not None}
        return (json.dumps({MARK: self._mark(record), **fields, **own}) + "\n").encode()

    def _pass_over(self, line: bytes, where: str) -> None:
        try:
            mark = dict((written := json.loads(line))[MARK])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ValueError(f"{where}: this is no result of jspec's: name another --out") from None
        if mark.get("version") != VERSION:
            raise ValueError(f"{where}: this has version {mark.get('version')!r}, and this jspec writes {VERSION}")
        if mark.get("settings") != self._settings:
            raise ValueError(
                f"{where}: this is from another model or other settings: repeat those, or name another --out"
            )
        record = self._begun if self.place.sample else next(self._records, None)
        if record is None or mark != self._mark(record):
            now = f"the next line for {record.where}" if record else f"for any prompt of {self.prompts}"
            raise ValueError(f"{where}: this is not {now}, so one of the files has changed: name another --out")
        self._advance(failed="error" in written)
        self._begun = record if self.place.sample else None


def _outcome(request: "Request", record: Record) -> Result | str:
    try:
        return request.result()
    except ValueError as error:
        if request.job.error:  # the engine's, and not this prompt's
            raise
        return f"{record.where}: {error}"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
