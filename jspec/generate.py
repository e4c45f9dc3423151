"""Generates text, faster with a drafter and otherwise the same.

  python -m jspec.generate "Why is the sky blue?"
  python -m jspec.generate --chat
  python -m jspec.generate --prompts FILE --out FILE --model M --drafter D
  python -m jspec.generate --prompts reviews.csv --template "Summarise: {review}" --out results.parquet

Without --model or --config, SmolLM2-1.7B-Instruct answers and SmolLM2-135M-Instruct drafts, after a lookup.
"""

import contextlib
import gc
import json
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from jspec.cli import answers, command, flags
from jspec.cli.bulk import Bulk, Counts
from jspec.cli.output import reporting
from jspec.cli.questions import Question, Questioner, read_questions, requests_for
from jspec.cli.result_lines import Layout
from jspec.cli.totals import Totals
from jspec.interface import options
from jspec.result import Result
from jspec.runtime import progress
from jspec.text.colours import LEGEND, as_ansi, printable
from jspec.text.prompt_files import Record
from jspec.text.prompt_template import PromptTemplate
from jspec.text.prompts import PromptError

if TYPE_CHECKING:
    from jspec.llm import LLM

SOME_RECORDS_FAILED = 1  # an exit status. That of a mistake which ends the run is 2
FOR_FILES = ("out", "template", "option_fields")
# A chat shows one reply as text, and has nobody to run a tool. Several hosts would each need the keyboard.
NOT_FOR_CHATS = (
    *("json", "color", "raw", "logprobs", "top_logprobs", "prompt_logprobs"),
    *("tools", "tool_choice", "parallel_tool_calls", "coordinator", "num_processes"),
)


def parser() -> command.Parser:
    parser = command.Parser("generate", __doc__)
    parser.usage = "%(prog)s (PROMPT | --prompts FILE | --chat) [options]"
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="its answer is streamed")
    parser.add_argument("--chat", **flags.switch("talk to the model in the terminal"))
    parser.add_argument("--system", metavar="TEXT", help="the system message, for each prompt that has none")
    parser.add_argument(
        "--prompts",
        metavar="FILE",
        help="JSON Lines, a JSON array, CSV, Parquet, one of OpenAI's batch files, or a prompt on each line",
    )
    parser.add_argument(
        "--out", metavar="FILE", help="JSON Lines or .parquet, for the results of --prompts; a run resumes there"
    )
    parser.add_argument(
        "--template", metavar="TEXT|FILE", help="makes each prompt from a record's fields, as in 'Summarise: {review}'"
    )
    parser.add_argument("--encoding", **flags.ENCODING)
    parser.add_argument(
        "--data-fields",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="fields of the records that only share an option's name, such as choices, and are not to be applied",
    )
    parser.add_argument(
        "--option-fields",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="with --template, the fields that are options, such as max_tokens or system; all others are data",
    )
    parser.add_argument("--json", **flags.switch("print each result as one line of JSON"))
    parser.add_argument("--color", **flags.switch("print each answer whole, coloured by where its tokens came from"))
    parser.add_argument(
        "--save-drafter", metavar="DIR", help="at the end, keep recycle's table there for --drafter DIR"
    )
    flags.add(parser, "model and drafter", flags.MODEL)
    flags.add(parser, "generation (defaults come from the model, else greedy)", flags.GENERATION)
    flags.add(parser, "several hosts (run the same command on each)", flags.HOSTS)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    values = parser().values(arguments)
    _check_combination(values)
    generation = flags.pick(values, flags.GENERATION)
    # A setting out of range should not have to wait for the model to load.
    options.per_prompt(generation, {}, 1)
    if values.get("chat"):
        return _chat(values, generation)
    questioner = Questioner(
        generation,
        values.get("data_fields", ()),
        template=PromptTemplate.from_flag(values["template"]) if "template" in values else None,
        option_fields=values.get("option_fields", ()),
        system=values.get("system") or None,
    )
    if "out" in values:
        return _to_file(values, questioner)
    _to_stdout(values, questioner)
    return 0


def _check_combination(values: command.Values) -> None:
    if ["prompt" in values, "prompts" in values, bool(values.get("chat"))].count(True) != 1:
        raise ValueError('give either a prompt, as in `python -m jspec.generate "Hello"`, or --prompts FILE, or --chat')
    if values.get("prompt") == "":
        raise ValueError("the prompt is empty")
    if values.get("json") and values.get("color"):
        raise ValueError("--json has no colours: leave out one of --json and --color")
    if "out" in values and values.get("color"):
        raise ValueError("--out has no colours: leave out --color")
    if values.get("system") and values.get("raw"):
        raise ValueError("--system goes into the chat template, which --raw skips: leave out one of them")
    for name in FOR_FILES:
        if name in values and "prompts" not in values:
            raise ValueError(f"{flags.spelling(name)} is for --prompts FILE: leave it out")
    if "option_fields" in values and "template" not in values:
        raise ValueError("--option-fields is for --template. Without one, a field with an option's name is applied")
    if both := set(values.get("option_fields", ())) & set(values.get("data_fields", ())):
        raise ValueError(f"{min(both)} is in both --option-fields and --data-fields: keep one")
    if values.get("chat"):
        for name in NOT_FOR_CHATS:
            if values.get(name, False) is not False:
                raise ValueError(f"--chat cannot be used with {flags.spelling(name)}: leave out one of them")
        if values.get("n", 1) > 1:
            raise ValueError("--chat gives one reply in each turn: leave out --n")


def _chat(values: command.Values, generation: command.Values) -> int:
    from jspec.cli.terminal_chat import TerminalChat
    from jspec.llm import LLM

    llm = LLM(**flags.pick(values, flags.MODEL))
    with _saving_table(llm, values):
        chat = TerminalChat(llm, generation, values.get("system"))
        return 0 if chat.run(values.get("encoding")) else SOME_RECORDS_FAILED


@contextlib.contextmanager
def _saving_table(llm: "LLM", values: command.Values) -> Iterator[None]:
    folder = values.get("save_drafter")
    if folder is not None and not (llm.runner.limits.drafter_shares and llm.settings["prefix_cache"]):
        raise ValueError("--save-drafter needs a table that lasts: use --drafter recycle, with the prefix cache on")
    yield
    if folder is not None:
        llm.save_drafter(folder)


def _to_file(values: command.Values, questioner: Questioner) -> int:
    bulk = Bulk(values["prompts"], values.get("encoding"), values["out"], questioner)
    counts = bulk.counts
    with command.joined(values) as first, bulk.file.locked() if first else contextlib.nullcontext():
        from jspec.cli.model_files import ModelFiles
        from jspec.llm import LLM

        model = ModelFiles(flags.pick(values, flags.MODEL))
        if first:
            bulk.resume(Layout(model, questioner, bulk.file.has_fields))
        bulk.share()
        figures = []
        announced: set[str] = set()
        if bulk.has_work():
            if first:
                _say(_resuming(counts))
                _say_applied(questioner, announced)
            with model.unchanged() if first else contextlib.nullcontext():
                llm = LLM(**model.settings)
            totals = Totals(llm)
            with _saving_table(llm, values), _progress(counts, first) as on_progress:
                bulk.run(llm, str(values["model"]), totals, on_progress)
            figures = totals.lines()
    if first:
        _say_applied(questioner, announced)  # those of a pipe are known only now
        _say([*_shortfalls(counts), *figures, str(counts)])
    return SOME_RECORDS_FAILED if counts.errors else 0


@contextlib.contextmanager
def _progress(counts: Counts, first: bool) -> Iterator[Callable[[], None]]:
    """Yields a function to call when the counts have changed."""
    if progress.is_watched():
        with progress.bar(str(counts), counts.total) as show:
            yield lambda: show(completed=counts.done, description=str(counts))
    else:
        with reporting(lambda: str(counts)) if first else contextlib.nullcontext():
            yield lambda: None


def _resuming(counts: Counts) -> Iterator[str]:
    if counts.done:
        yield f"Resuming with {counts}"
    if counts.version_1:
        yield f"{counts.version_1:,} results are from an older jspec, which recorded only the name of their model"
    if counts.unapplied:
        yield f"It did not apply their records' {', '.join(counts.unapplied)}. Another --out answers them again"


def _shortfalls(counts: Counts) -> Iterator[str]:
    if counts.errors:
        yield f"The same command tries the error lines again. The first: {counts.first_error}"
    if counts.cut_earlier:
        yield f"Answers of earlier runs that were cut short at --max-new-tokens or the context: {counts.cut_earlier:,}"


def _say_applied(questioner: Questioner, announced: set[str]) -> None:
    """Says what was made of the fields, unless that is among the notes already `announced`, and adds it to those."""
    notes = [f"The template's {name!r} is empty, first in {where}" for name, where in questioner.first_empty.items()]
    if questioner.applied:
        names = ", ".join(questioner.applied)
        notes.append(f"Fields taken as options: {names}. --data-fields names any that are only data")
    if questioner.passed_over:
        names = ", ".join(questioner.passed_over)
        notes.append(f"Fields taken as data: {names}. --option-fields names any that are options")
    _say(note for note in notes if note not in announced)
    announced.update(notes)


def _to_stdout(values: command.Values, questioner: Questioner) -> None:
    if "prompts" in values:
        questions = read_questions(values["prompts"], values.get("encoding"), questioner)
    else:
        questions = [questioner.question(0, Record("the prompt", {}, values["prompt"]))]
    with command.joined(values) as first:
        from jspec.llm import LLM

        if first:
            _say_applied(questioner, set())
        llm = LLM(**flags.pick(values, flags.MODEL))
        totals = Totals(llm)
        total = sum(question.samples for question in questions)
        streams = "prompt" in values and total == 1 and not (values.get("json") or values.get("color"))
        status = reporting(lambda: f"{totals.results:,} of {total:,} answers done")
        with _saving_table(llm, values), status if first and not sys.stdout.isatty() else contextlib.nullcontext():
            if streams:
                _stream(llm, questions[0], totals)
            else:
                _print_answers(llm, questions, values, totals)
        if first:
            if values.get("color"):
                print(as_ansi(LEGEND), file=sys.stderr)
            _say(totals.lines())


def _stream(llm: "LLM", question: Question, totals: Totals) -> None:
    try:
        stream = llm.stream(question.record.prompt, **question.options)
    except PromptError as error:
        raise ValueError(f"{question.record.where}: {error.cause}") from error
    for piece in stream:
        print(_shown(piece), end="", flush=True)
    print(flush=True)
    assert stream.result is not None
    totals.add(stream.result, question.record.where)


def _print_answers(llm: "LLM", questions: Sequence[Question], values: command.Values, totals: Totals) -> None:
    # Every prompt is checked before the first is answered. A request is freed once its answer is printed.
    requests = deque(requests_for(llm, questions))
    llm.engine.submit([request.sequence for request in requests])
    has_samples = any(question.samples > 1 for question in questions)
    for question in questions:
        for sample in range(question.samples):
            result = requests.popleft().result()
            if has_samples and not values.get("json"):  # stdout is for results alone
                _say([f"--- prompt {question.index + 1}, sample {sample + 1} of {question.samples}"])
            print(_formatted(result, question, llm, values), flush=True)
            totals.add(result, question.record.where, question.samples)


def _formatted(result: Result, question: Question, llm: "LLM", values: command.Values) -> str:
    if values.get("json"):
        return json.dumps(answers.printed(llm, question, result))
    if values.get("color"):
        return result.coloured()
    if llm.tokenizer is None:
        return " ".join(map(str, result.tokens))
    return _shown(result.text)


def _shown(text: str) -> str:
    return printable(text) if sys.stdout.isatty() else text


def _say(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)


if __name__ == "__main__":
    gc.set_threshold(1_000_000)  # importing and tracing make many objects, and few cycles
    command.run(main)
