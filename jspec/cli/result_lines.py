"""The lines of a bulk run: what each holds, and whether one that is in the file belongs to this run."""

import hashlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jspec.cli.questions import Question
from jspec.cli.results_file import MARK, Line
from jspec.result import Result

if TYPE_CHECKING:
    from jspec.cli.model_files import ModelFiles

VERSION = 2
ANSWER_KEYS = ("text", "tokens", "finish_reason")
LOGPROB_KEYS = ("logprobs", "top_logprobs", "prompt_token_ids")
OUR_KEYS = (MARK, "error", *ANSWER_KEYS, *LOGPROB_KEYS)
# The arguments of `LLM` that shape the answers, beside those that name files.
SHAPING = ("dtype", "quantize", "max_length", "generation_config")
SHAPING_A_STUDENT = ("drafter_quantize", "drafter_vocab", "draft_tokens")


class Layout:
    def __init__(self, model: "ModelFiles", flags: Mapping[str, Any]) -> None:
        """`flags` are the command's options for `generate`."""
        self._model = model
        self._flags = flags

    def line(self, question: Question, sample: int, outcome: Result | str) -> bytes:
        """A string is an error. Its line names no model or settings, since any may try again."""
        mark: dict[str, Any] = {"version": VERSION, "record": question.index, "sample": sample}
        if isinstance(outcome, str):
            ours: dict[str, Any] = {"error": outcome}
        else:
            mark |= {"model": self._model.digest(), "settings": self._settings_digest(question)}
            keys = ANSWER_KEYS if outcome.logprobs is None else ANSWER_KEYS + LOGPROB_KEYS
            ours = {key: getattr(outcome, key) for key in keys if getattr(outcome, key) is not None}
        mark["input"] = _digest(question.record.fields)
        return (json.dumps({MARK: mark, **_copied_fields(question), **ours}) + "\n").encode()

    def check(self, line: Line, question: Question, sample: int) -> None:
        """Refuses a line that this run would not have written at that place."""
        mark = line.mark
        version = mark.get("version")
        if version not in range(1, VERSION + 1):
            raise ValueError(f"{line.where}: this has version {version!r}, and this jspec reads 1 to {VERSION}")
        in_place = (mark.get("record"), mark.get("sample")) == (question.index, sample)
        is_error = "error" in line.values  # its record may have been mended since
        if not in_place or not (is_error or mark.get("input") == _digest(question.record.fields)):
            raise changed(line, f"the next line for {question.record.where}")
        if is_error:
            return
        if version == 1:
            same_settings = mark.get("settings") == self._version_1_digest() and not self._model.has_adapter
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
        return _digest(options | {name: settings[name] for name in shaping if name in settings})

    def _version_1_digest(self) -> str:
        """Version 1 knew a model only by its name, and applied no adapter and none of a record's options."""
        settings = self._model.settings
        shaping = {name: settings[name] for name in ("model", "revision", *SHAPING) if name in settings}
        if settings.get("verify") == "none":
            shaping["lossy"] = settings.get("drafter")
        return _digest({**self._flags, **shaping})


def changed(line: Line, expected: str) -> ValueError:
    return ValueError(f"{line.where}: this is not {expected}, so one of the files has changed: name another --out")


def _copied_fields(question: Question) -> dict[str, Any]:
    """A field is renamed if it would pass for a part of the result, or for an option that was applied."""
    fields = {}
    for name, value in question.record.fields.items():
        if name in question.data_fields:
            name = f"input_{name}"
        while name in OUR_KEYS or name in fields:
            name = f"input_{name}"
        fields[name] = value
    return fields


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
