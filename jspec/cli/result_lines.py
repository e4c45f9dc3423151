"""The lines of a bulk run: what each holds, and whether one that is in the file belongs to this run."""

import hashlib
import json
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from jspec.cli import openai_batch
from jspec.cli.questions import Question, Questioner, RecordError
from jspec.cli.results_file import MARK, Line

if TYPE_CHECKING:
    from jspec.cli.model_files import ModelFiles

VERSION = 3  # 2 had no message, choice_probabilities or template
ANSWER_KEYS = ("text", "tokens", "finish_reason", "message", "choice_probabilities")
LOGPROB_KEYS = ("logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs", "prompt_token_ids")
OUR_KEYS = (MARK, "error", *ANSWER_KEYS, *LOGPROB_KEYS)
# The arguments of `LLM` that shape the answers, beside those that name files.
SHAPING = ("dtype", "quantize", "max_length", "generation_config")
SHAPING_A_STUDENT = ("drafter_quantize", "drafter_vocab", "draft_tokens")


Outcome = dict[str, Any] | ValueError  # what is reported of an answer, or why there is none


class Layout:
    def __init__(self, model: "ModelFiles", questioner: Questioner, copies_fields: bool = True) -> None:
        self._model = model
        self._flags = questioner.flags
        self._system = questioner.system
        self._template_digest = digest(questioner.template.source) if questioner.template else None
        self._copies_fields = copies_fields

    def line(self, question: Question, sample: int, outcome: Outcome) -> bytes:
        """That of an error names no model or settings, since any may try again."""
        mark: dict[str, Any] = {"version": VERSION, "record": question.index, "sample": sample}
        if not isinstance(outcome, ValueError):
            mark |= {"model": self._model.digest(), "settings": self._settings_digest(question)}
            if self._template_digest:
                mark["template"] = self._template_digest
        mark["input"] = digest(question.record.fields)

        values: dict[str, Any] = {MARK: mark}
        if question.is_request:
            values |= openai_batch.output_line(question.record, outcome, f"{mark['input']}{question.index:08x}")
        else:
            if self._copies_fields:
                values |= _copied_fields(question)
            values |= {"error": located(outcome, question)} if isinstance(outcome, ValueError) else outcome
        return (json.dumps(values) + "\n").encode()

    def check(self, line: Line, question: Question, sample: int) -> None:
        """Refuses a line that this run would not have written at that place."""
        mark = line.mark
        version = mark.get("version")
        if version not in range(1, VERSION + 1):
            raise ValueError(f"{line.where}: this has version {version!r}, and this jspec reads 1 to {VERSION}")
        in_place = (mark.get("record"), mark.get("sample")) == (question.index, sample)
        is_same_record = line.is_error or mark.get("input") == digest(question.record.fields)  # one may be mended
        if not in_place or not is_same_record:
            raise changed(line, f"the next line for {question.record.where}")
        if line.is_error:
            return
        if mark.get("template") != self._template_digest:
            raise ValueError(f"{line.where}: this is from another --template: repeat that, or name another --out")
        if version == 1:
            is_newer = self._model.has_adapter or self._system is not None
            same_settings = mark.get("settings") == self._version_1_digest() and not is_newer
        else:
            same_settings = mark.get("settings") == self._settings_digest(question)
        if not same_settings:
            raise ValueError(
                f"{line.where}: this is from another model or other settings: repeat those, or name another --out"
            )
        if version != 1 and mark.get("model") != self._model.digest():
            raise ValueError(
                f"{line.where}: this is from another model than {self._model.settings['model']} is now, by its "
                "weights, adapter, config, tokenizer or chat template: name that model or its --revision, or "
                "another --out"
            )

    def _settings_digest(self, question: Question) -> str:
        settings = self._model.settings
        shaping: tuple[str, ...] = SHAPING
        if settings.get("verify") == "none":
            shaping += ("verify", *SHAPING_A_STUDENT)
        options = {name: value for name, value in question.options.items() if name != "cache_salt"}
        if self._system:
            options["system"] = self._system
        return digest(options | {name: settings[name] for name in shaping if name in settings})

    def _version_1_digest(self) -> str:
        """Version 1 knew a model only by its name, and applied no adapter and none of a record's options."""
        settings = self._model.settings
        shaping = {name: settings[name] for name in ("model", "revision", *SHAPING) if name in settings}
        if settings.get("verify") == "none":
            shaping["lossy"] = settings.get("drafter")
        return digest({**self._flags, **shaping})


def changed(line: Line, expected: str) -> ValueError:
    return ValueError(f"{line.where}: this is not {expected}, so one of the files has changed: name another --out")


def located(error: ValueError, question: Question) -> str:
    """The message of an error, with the place of its record."""
    if isinstance(error, RecordError):
        return str(error)
    return f"{question.record.where}: {error}"


def free_names(names: Iterable[str], taken: Collection[str]) -> dict[str, str]:
    """For each of the input's names, one that no result and no other field has."""
    renamed: dict[str, str] = {}
    used = set(taken)
    for name in names:
        free = name
        while free in used:
            free = f"input_{free}"
        used.add(free)
        renamed[name] = free
    return renamed


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _copied_fields(question: Question) -> dict[str, Any]:
    """A field is renamed if it would pass for a part of the result, or for an option that was applied."""
    fields = question.record.fields
    names = free_names(fields, [*OUR_KEYS, *question.data_fields])
    return {names[name]: value for name, value in fields.items()}
