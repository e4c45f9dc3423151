"""`--prompts FILE --out FILE`: a line for each sample, in the order of the prompts, and resumed after a kill."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from jspec.cli import answers, openai_batch
from jspec.cli.questions import Question, Questioner, RecordError, requests_for
from jspec.cli.result_lines import Layout, Outcome, changed, located
from jspec.cli.results_file import Line, ResultsFile, Span, has_result_lines
from jspec.cli.totals import Totals
from jspec.interface.options import Options
from jspec.result import Result
from jspec.text.file_kinds import check_pyarrow, has_parquet_name
from jspec.text.prompts import PromptError

if TYPE_CHECKING:
    from jspec.interface.requests import Request
    from jspec.llm import LLM

BATCHES_AHEAD = 8  # so that rows stay busy while a long answer holds up the file


class Task(NamedTuple):
    """The samples of one record that have no result yet."""

    question: Question
    samples: list[int]
    replaces: Span | None = None  # the record's lines, unless the new ones only follow them


class Work(NamedTuple):
    """What one line waits for."""

    requests: list["Request"]  # several only for a batch file's line
    report: Callable[[list[Result]], dict[str, Any]]


class Pending(NamedTuple):
    task: Task
    sample: int
    work: Work | ValueError

    @property
    def requests(self) -> list["Request"]:
        return self.work.requests if isinstance(self.work, Work) else []


@dataclass
class Counts:
    """Of the whole file, with what earlier runs wrote."""

    total: int | None  # of the records, which a pipe does not tell
    done: int = 0
    errors: int = 0  # lines
    first_error: str = ""
    cut_earlier: int = 0
    version_1: int = 0  # results
    unapplied: dict[str, None] = field(default_factory=dict)  # the options that those were written without

    def add_error(self, error: str) -> None:
        self.errors += 1
        self.first_error = self.first_error or error

    def __str__(self) -> str:
        total = "" if self.total is None else f" of {self.total:,}"
        errors = f", error lines: {self.errors:,}" if self.errors else ""
        return f"{self.done:,}{total} prompts done{errors}"


class Bulk:
    """Every process makes one and does the same work. Only the one that calls `resume` reads and writes the file."""

    def __init__(self, prompts: str, encoding: str | None, out: str, questioner: Questioner) -> None:
        self._prompts = prompts
        self._questioner = questioner
        self._flags_checked = False
        self._model_name = ""
        self._batch_model: openai_batch.BatchModel | None = None
        prompts_path = Path(prompts).expanduser()
        out_path = Path(out).expanduser()
        is_file = prompts != "-" and prompts_path.is_file()  # a pipe can be read only once
        if is_file and out_path.exists() and out_path.samefile(prompts_path):
            raise ValueError(f"--out would overwrite the prompts in {prompts}: name another file")
        # An older jspec wrote its lines under any name, and such a run goes on as it began.
        if has_parquet_name(out) and not has_result_lines(out_path):
            self.file = _parquet_results(prompts, encoding, out, questioner, is_file)
        else:
            self.file = ResultsFile(out)
        total = None
        if is_file:
            # This also finds the fields that are options, and a fault that would end the run, before it starts.
            total = sum(1 for _ in questioner.read(prompts, encoding))
        self.counts = Counts(total)
        self._questions: Iterator[Question] = questioner.read(prompts, encoding)
        self._unfinished: list[Task] = []  # of records that have lines
        self._layout: Layout | None = None

    def resume(self, layout: Layout) -> None:
        """Checks the lines that are there, and finds those that are missing or hold an error."""
        self._layout = layout
        for _, group in itertools.groupby(self.file.lines(), lambda line: line.mark.get("record")):
            lines = list(group)
            question = next(self._questions, None)
            if question is None:
                raise changed(lines[0], f"for any prompt of {self._prompts}")
            for sample, line in enumerate(lines):
                layout.check(line, question, sample)
            self._take_stock(question, lines, layout)
        self.file.drop_cut_line()

    def share(self) -> None:
        """Tells the other processes what the first has found in the file."""
        from jspec.parallel import hosts  # it imports jax

        wanted = [(task.question.index, sample) for task in self._unfinished for sample in task.samples]
        figures = np.array([self.counts.done, self.counts.errors, len(self._unfinished), len(wanted)], np.int32)
        done, errors, unfinished, count = hosts.agree(figures).tolist()
        if count:
            wanted = hosts.agree(np.array(wanted or [(0, 0)] * count, np.int32)).tolist()
        if self._layout is not None:
            return
        self.counts.done = done
        self.counts.errors = errors
        samples: dict[int, list[int]] = {}
        for index, sample in wanted:
            samples.setdefault(index, []).append(sample)
        for question in itertools.islice(self._questions, done + unfinished):
            if question.index in samples:
                self._unfinished.append(Task(question, samples[question.index]))

    def has_work(self) -> bool:
        upcoming = list(itertools.islice(self._questions, 1))
        self._questions = itertools.chain(upcoming, self._questions)
        return bool(self._unfinished or upcoming)

    def run(self, llm: "LLM", model_name: str, totals: Totals, on_progress: Callable[[], None]) -> None:
        self._model_name = model_name
        fresh = (Task(question, list(range(question.samples))) for question in self._questions)
        for tasks in (self._unfinished, fresh):
            self._answer(llm, tasks, totals, on_progress)
            if self._layout is not None:
                self.file.merge()

    def _take_stock(self, question: Question, lines: list[Line], layout: Layout) -> None:
        answered = [line for line in lines if not line.is_error]
        self.counts.cut_earlier += sum(_was_cut_short(line, question) for line in answered)
        version_1 = sum(line.mark["version"] == 1 for line in answered)
        self.counts.version_1 += version_1
        if version_1:
            self.counts.unapplied |= dict.fromkeys(question.option_fields.values())

        answered_samples = {line.mark["sample"] for line in answered}
        missing = [sample for sample in range(question.samples) if sample not in answered_samples]
        if not missing or version_1 == self._questioner.flags.get("n", 1):  # version 1 took `n` from the flags alone
            self.counts.done += 1
            return
        if question.error:
            again = [layout.line(question, sample, RecordError(question.error)) for sample in range(question.samples)]
            if again == [line.content for line in lines]:  # so no model has to be loaded for it
                self.counts.done += 1
                for _ in lines:
                    self.counts.add_error(question.error)
                return
        # Replacing costs a copy of the whole file, so the record that a kill broke off has its lines appended.
        span = Span.of(lines)
        only_appends = len(answered) == len(lines) and self.file.ends_with(span)
        self._unfinished.append(Task(question, missing, None if only_appends else span))

    def _answer(self, llm: "LLM", tasks: Iterable[Task], totals: Totals, on_progress: Callable[[], None]) -> None:
        outcomes: dict[int, Outcome] = {}  # of the task under way
        for task, sample, work in self._submitted(llm, tasks):
            question = task.question
            outcome = outcomes[sample] = _outcome(work, question, totals)
            if isinstance(outcome, ValueError):
                self.counts.add_error(located(outcome, question))
            if self._layout is not None and task.replaces is None:
                self.file.append(self._layout.line(question, sample, outcome))
            if sample == task.samples[-1]:
                if self._layout is not None and task.replaces is not None:
                    self._replace(task.replaces, question, outcomes, self._layout)
                outcomes.clear()
                self.counts.done += 1
                on_progress()

    def _replace(self, span: Span, question: Question, outcomes: dict[int, Outcome], layout: Layout) -> None:
        """The record's results stay as they are."""
        old = self.file.read(span)
        lines = [
            layout.line(question, sample, outcomes[sample]) if sample in outcomes else old[sample]
            for sample in range(question.samples)
        ]
        self.file.replace(span, lines)

    def _submitted(self, llm: "LLM", tasks: Iterable[Task]) -> Iterator[Pending]:
        """In order. The engine already has some batches of those that follow."""
        coming = (pending for task in tasks for pending in self._pending(llm, task))
        ahead = deque[Pending]()
        while True:
            new = list(itertools.islice(coming, BATCHES_AHEAD * llm.batch_size - len(ahead)))
            sequences = [request.sequence for pending in new for request in pending.requests]
            llm.engine.submit(sequences, last=True)
            ahead += new
            if not ahead:
                return
            yield ahead.popleft()

    def _pending(self, llm: "LLM", task: Task) -> list[Pending]:
        question = task.question
        if question.error:
            return [Pending(task, sample, RecordError(question.error)) for sample in task.samples]
        if question.is_request:
            return [Pending(task, 0, self._batch_work(llm, question))]
        self._check_flags(llm)
        try:
            requests = list(requests_for(llm, [question]))
        except ValueError as error:
            return [Pending(task, sample, error) for sample in task.samples]

        def report(results: list[Result]) -> dict[str, Any]:
            return answers.stored(llm, question, results[0])

        return [Pending(task, sample, Work([requests[sample]], report)) for sample in task.samples]

    def _batch_work(self, llm: "LLM", question: Question) -> Work | ValueError:
        if self._batch_model is None:
            self._batch_model = openai_batch.BatchModel(llm, self._model_name)
        try:
            body = openai_batch.body_of(question.record)
            return Work(self._batch_model.requests(body), partial(self._batch_model.response, body))
        except ValueError as error:
            return error

    def _check_flags(self, llm: "LLM") -> None:
        """A mistake that is every record's ends the run. Where records have options, those may mend the flags."""
        if not self._flags_checked and not self._questioner.applied:
            self._flags_checked = True
            with contextlib.suppress(PromptError):
                llm.requests([[0]], cast(Options, self._questioner.flags))


def _parquet_results(
    prompts: str, encoding: str | None, out: str, questioner: Questioner, is_file: bool
) -> ResultsFile:
    check_pyarrow(out)
    from jspec.cli.parquet_results import ParquetResults
    from jspec.cli.typed_records import TypedRecords

    if not is_file and (prompts == "-" or Path(prompts).expanduser().exists()):
        raise ValueError(f"--out {out} gets the columns of --prompts at the end, so those must be a file, and no pipe")
    with contextlib.closing(questioner.read(prompts, encoding)) as questions:
        if next(questions).is_request:
            raise ValueError(
                f"{prompts} is one of OpenAI's batch files, whose output is JSON Lines: name a .jsonl file"
            )
    return ParquetResults(out, TypedRecords(prompts, encoding, questioner.columns))


def _was_cut_short(line: Line, question: Question) -> bool:
    if question.is_request:
        return openai_batch.was_cut_short(line.values)
    return line.values.get("finish_reason") == "length"


def _outcome(work: Work | ValueError, question: Question, totals: Totals) -> Outcome:
    """Waits for the results, and adds them to the totals."""
    if isinstance(work, ValueError):
        return work
    try:
        results = [request.result() for request in work.requests]
        values = work.report(results)
    except ValueError as error:
        if any(request.sequence.error for request in work.requests):  # the engine's, and not this prompt's
            raise
        return error
    for result in results:
        totals.add(result, question.record.where, max(question.samples, len(results)))
    return values
