"""A record of a prompt file with the options of `generate` that apply to it: the flags', and over those its own."""

import itertools
import json
import math
from argparse import ArgumentTypeError
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from jspec.cli import openai_batch
from jspec.cli.flags import spelling as flag_spelling
from jspec.interface.options import OPTIONS, PER_PROMPT, Options, is_listed, per_prompt
from jspec.runtime.validation import check_integer, did_you_mean
from jspec.text import textfile
from jspec.text.constraints import CONSTRAINTS
from jspec.text.prompt_files import Record, read_records
from jspec.text.prompt_template import PromptTemplate
from jspec.text.prompts import PromptError
from jspec.text.records import prompt_of, with_default_system

if TYPE_CHECKING:
    from jspec.interface.requests import Request
    from jspec.llm import LLM

MOST_SAMPLES = 4096  # that a record may ask for. A larger `n` is likelier a column of data, and would fill the memory
KIND_SEARCH_RECORDS = 100

# From a field's name to its option. `tools` is left out, since the reader makes it a part of the prompt.
OPTION_NAMES = {name: name for name in OPTIONS if name != "tools"} | {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "num_return_sequences": "n",
    "repeat_penalty": "repetition_penalty",
    "stop_strings": "stop",
    "stop_sequences": "stop",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
}
# Other tools' options, which must not pass for applied, and what to write for each.
FOREIGN_OPTIONS = {
    "response_format": "write json_schema",
    "sampling_params": "write each option as a field of the record",
    "generation_config": "write each option as a field of the record",
    "do_sample": "write a temperature, which is 0 for greedy",
    "enable_thinking": "put it inside chat_template_kwargs",
    "reasoning_effort": "put it inside chat_template_kwargs",
    **dict.fromkeys(["num_beams", "best_of", "typical_p", "no_repeat_ngram_size"], "leave it out"),
}
CHAT_FIELDS = ("system", "system_prompt", "tools", "functions")  # they become a part of the prompt
SETTABLE = {*OPTION_NAMES, *CHAT_FIELDS}


@dataclass(frozen=True)
class Question:
    """One record, as it is to be answered."""

    index: int  # among the records of its file, from 0
    record: Record
    options: Mapping[str, Any]
    option_fields: Mapping[str, str] = field(default_factory=dict)  # for each option of its own, the field that set it
    data_fields: Collection[str] = ()  # those that have an option's name, and are not applied
    error: str | None = None
    is_request: bool = False  # of one of OpenAI's batch files. Its body has the options, and one line all its answers

    @property
    def samples(self) -> int:
        return self.options.get("n") or 1


class RecordError(ValueError):
    """Its message says where the record is."""


def requests_for(llm: "LLM", questions: Sequence[Question]) -> Iterator["Request"]:
    """One for each sample of records that follow each other. Those with the same options share a call."""
    for _, group in itertools.groupby(questions, lambda question: (question.options, question.option_fields)):
        alike = list(group)
        first = alike[0]
        options = dict(first.options)
        if "seed" in first.option_fields:
            # In a list it is the prompt's own, and the answer does not depend on the record's place in the file.
            options["seed"] = [options["seed"]] * len(alike)
        try:
            yield from llm.requests([question.record.prompt for question in alike], cast(Options, options), first.index)
        except PromptError as error:
            raise RecordError(f"{alike[error.index].record.where}: {error.cause}") from error
        except ValueError as error:
            if not first.option_fields:
                raise
            raise RecordError(f"{first.record.where}: {error}{_if_data(first.option_fields.values())}") from error


class Questioner:
    """Makes questions of records, and remembers which fields it has taken for options."""

    def __init__(
        self,
        flags: Mapping[str, Any],
        data_fields: Collection[str] = (),
        *,
        template: PromptTemplate | None = None,
        option_fields: Collection[str] = (),
        system: str | None = None,
    ) -> None:
        """With a `template`, every field is data but the `option_fields`. `system` is for prompts that have none."""
        self.flags = flags
        self.template = template
        self.system = system
        self.applied: dict[str, None] = {}  # the names, in the order that they were met
        self.passed_over: dict[str, None] = {}  # those with an option's name, which a template made data
        self.first_empty: dict[str, str] = {}  # for each field of the template, the first record where it is blank
        self._data_fields = _known_names("--data-fields", data_fields, {*OPTION_NAMES, *FOREIGN_OPTIONS})
        self._option_fields = _known_names("--option-fields", option_fields, SETTABLE)

    @property
    def columns(self) -> Sequence[str]:
        """The fields that the template needs."""
        return self.template.names if self.template else ()

    def read(self, path: str, encoding: str | None) -> Generator[Question, None, None]:
        """One by one, from a file of any size. Its first prompt or request says whether it is a batch file."""
        records = read_records(path, encoding, self.columns)
        first_records = []
        for record in itertools.islice(records, KIND_SEARCH_RECORDS):
            first_records.append(record)
            if record.error is None or openai_batch.is_request(record):
                break
        records = itertools.chain(first_records, records)
        if openai_batch.is_request(first_records[-1]):
            yield from self._requests(path, records)
            return
        for index, record in enumerate(records):
            yield self.question(index, record)

    def question(self, index: int, record: Record) -> Question:
        if not record.error:
            record = self._with_prompt(record)
        if record.error:
            return Question(index, record, self.flags, error=record.error)
        options = dict(self.flags)
        option_fields: dict[str, str] = {}
        data_fields = []
        for name, value in record.fields.items():
            spelling = _spelling(name)
            if self.template and spelling not in self._option_fields:
                if spelling in SETTABLE and not self.template.uses(name):
                    self.passed_over[name] = None
                continue
            if spelling not in OPTION_NAMES and spelling not in FOREIGN_OPTIONS:
                continue
            if spelling in self._data_fields or _is_plainly_data(spelling, value):
                data_fields.append(name)
            elif not _is_unset(spelling, value, self.flags):
                try:
                    self._apply(name, value, options, option_fields)
                except (ValueError, OverflowError) as error:
                    return Question(index, record, self.flags, error=f"{record.where}: {error}{_if_data([name])}")
        self.applied |= dict.fromkeys(option_fields.values())
        return Question(index, record, options, option_fields, data_fields)

    def _with_prompt(self, record: Record) -> Record:
        """A field that the template lacks is raised, since it is more often the template's fault than the record's."""
        prompt = record.prompt
        text = None
        if self.template:
            text = self.template.fill(record.fields, record.where)
            for name in self.template.empty_fields(record.fields):
                self.first_empty.setdefault(name, record.where)
        try:
            if text is not None:
                chat_names = self._option_fields.intersection(CHAT_FIELDS)
                chat_fields = {name: value for name, value in record.fields.items() if _spelling(name) in chat_names}
                prompt = prompt_of({"prompt": text, **chat_fields}, record.where, ["prompt"])
            if self.system:
                prompt = with_default_system(prompt, self.system, record.where)
        except ValueError as error:
            return record._replace(error=str(error))
        return record._replace(prompt=prompt)

    def _requests(self, path: str, records: Iterator[Record]) -> Iterator[Question]:
        ignored = [*self.flags, *(["system"] if self.system else [])]
        if ignored:
            flag = flag_spelling(ignored[0])
            raise ValueError(f"{path} is one of OpenAI's batch files, whose bodies have the options: leave out {flag}")
        for index, record in enumerate(openai_batch.checked_requests(records)):
            yield Question(index, record, {}, error=record.error, is_request=True)

    def _apply(self, field_name: str, written: Any, options: dict[str, Any], option_fields: dict[str, str]) -> None:
        """Puts one field among a record's `options`, and notes it in `option_fields`."""
        spelling = _spelling(field_name)
        if spelling not in OPTION_NAMES:
            raise ValueError(f"{field_name} is not an option of a record: {FOREIGN_OPTIONS[spelling]}")
        name = OPTION_NAMES[spelling]
        value = _checked(name, written)
        if name in option_fields and options[name] != value:
            raise ValueError(f"the record has both {option_fields[name]} and {field_name}: keep one")
        if name in CONSTRAINTS:
            _drop_constraint_of_flags(name, value, options, option_fields)
        if isinstance(value, Mapping) and isinstance(options.get(name), Mapping):
            value = {**options[name], **value}
        options[name] = value
        option_fields[name] = field_name


def read_questions(path: str, encoding: str | None, questioner: Questioner) -> list[Question]:
    """All at once. The first faulty record is an error."""
    limit = textfile.MAX_BYTES
    too_large = ValueError(f"{path} is over the limit of {limit >> 20:,} MiB: add --out, which takes any size")
    if (file := Path(path).expanduser()).is_file() and file.stat().st_size > limit:
        raise too_large
    questions = []
    size = 0  # a pipe has none to ask for
    for question in questioner.read(path, encoding):
        if question.is_request:
            raise ValueError(f"{path} is one of OpenAI's batch files, whose responses go to a file: add --out FILE")
        if question.error:
            raise ValueError(question.error)
        size += sum(len(str(value)) for value in question.record.fields.values())
        if size > limit:
            raise too_large
        questions.append(question)
    return questions


def _drop_constraint_of_flags(name: str, value: Any, options: dict[str, Any], option_fields: Collection[str]) -> None:
    """An answer keeps to one constraint, so a record's takes the place of the flags'."""
    for other in CONSTRAINTS:
        if other not in options or (other, options[other]) == (name, value):
            continue
        if other in option_fields:
            raise ValueError(f"the record has both {other} and {name}: keep one")
        if name == "choices":
            # With `--choices A B C D`, a multiple-choice data set's own `choices` are the texts behind those letters.
            flag = flag_spelling(other)
            raise ValueError(f"the record has choices, and the command has {flag}: leave out one of them")
        del options[other]


def _known_names(flag: str, names: Collection[str], known: Collection[str]) -> set[str]:
    spellings = {_spelling(name) for name in names}
    for name in sorted(spellings.difference(known)):
        raise ValueError(f"{flag} takes names of options, not {name}: {did_you_mean(name, known)}")
    return spellings


def _spelling(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def _if_data(names: Collection[str]) -> str:
    flag = " ".join(map(_spelling, names))
    return f" (if the record's {' or '.join(names)} is data and no option, name it, as in --data-fields {flag})"


def _is_unset(name: str, value: Any, flags: Mapping[str, Any]) -> bool:
    """Tables and data frames have several ways to write a missing value."""
    if isinstance(value, float):
        return math.isnan(value)
    if (name, value) == ("tool_choice", "auto"):
        return "tool_choice" not in flags
    return value in (None, "") or (name, value) == ("choices", [])


def _is_plainly_data(name: str, value: Any) -> bool:
    """Whether a field shares an option's name, and has a form that data sets use and that the option never has."""
    match name, value:
        case "choices", dict() | [dict(), *_]:  # labelled answers, or a reply from OpenAI's API
            return True
        case "logprobs" | "top_logprobs", list() | dict():  # an earlier result
            return True
        case "seed", str():  # the text that a synthetic prompt grew from
            return any(map(str.isalpha, value)) and not isinstance(_from_json(value), float)
        case "raw", str():  # a text before it was cleaned
            return value.strip().lower() not in ("", "true", "false", "0", "1")
    return False


def _checked(name: str, written: Any) -> Any:
    """The value that a field gives the option."""
    value = _from_text(name, written) if isinstance(written, str) else written
    option = OPTIONS[name]
    if option.parse is int and isinstance(value, float) and value.is_integer():
        value = int(value)  # a data frame makes floats of a column that has gaps
    if option.parse is bool and value in (0, 1):
        value = bool(value)
    if option.parse is bool and not isinstance(value, bool) and value != option.word:
        raise ValueError(f"{name}={value!r} must be true or false")
    if name == "n":
        check_integer(name, value, 1, MOST_SAMPLES)
    if name in PER_PROMPT:  # whose list would pass for one value for each prompt
        option.check(name, value)
    if is_listed(name, value):
        raise ValueError(f"{name} has a list of values, as if for several prompts: a record takes one")
    per_prompt({name: value}, {}, 1)
    return value


def _from_text(name: str, text: str) -> Any:
    """Every cell of a table is text, and many data sets keep JSON inside a string."""
    option = OPTIONS[name]
    if option.many:
        items = _from_json(text)
        if isinstance(items, list) or option.parse is int:
            return items
        return text
    if option.parse is bool:
        return _from_json(text.strip().lower())
    try:
        if option.parse is int and not text.strip().lstrip("+-").isdecimal():
            return float(text)
        return option.parse(text)
    except ArgumentTypeError as error:
        raise ValueError(f"{name}: {error}") from None
    except ValueError:
        return text  # the option's own check says what it takes


def _from_json(text: str) -> Any:
    """Returns the text itself if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
