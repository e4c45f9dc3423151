"""A tokenizer's chat template: what it reads, and what it writes."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import jinja2
import jinja2.meta

from jspec.runtime.validation import did_you_mean
from jspec.text.messages import Message

# transformers itself reads these, or a check of their own covers them.
NOT_VARIABLES = ("add_generation_prompt", "continue_final_message", "chat_template", "tools")
GIVEN_BY_TRANSFORMERS = ("messages", "raise_exception", "strftime_now")


class Template:
    """The template that a tokenizer uses under some options. It refuses an option that would have no effect."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self.options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        self.source: str = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        self.words = _quoted_words(self.source)
        for name in options:
            if name not in NOT_VARIABLES:
                self._check_reads(name)

    def apply(self, chat: list[Message], **changes: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(chat, tokenize=False, **self.options | changes)
        except Exception as error:  # templates raise what they like
            raise ValueError(f"the chat template refused it: {error}") from error

    def attempt(self, chat: list[Message], **changes: Any) -> str:
        """As `apply`, but a chat that the template refuses gives no text."""
        try:
            return self.apply(chat, **changes)
        except ValueError:
            return ""

    def _may_think(self) -> bool:
        return any(word in self.source.lower() for word in ("think", "reasoning", "thought"))

    def _check_reads(self, name: str) -> None:
        variables = _variables(self.source)
        if name in variables:
            return
        if name == "enable_thinking" and not self.options[name] and not self._may_think():
            return  # the caller has what was asked for
        way_out = "leave it out"
        if choices := sorted(variables - {*NOT_VARIABLES, *GIVEN_BY_TRANSFORMERS, "bos_token", "eos_token"}):
            way_out += f", or {did_you_mean(name, choices)}"
        raise ValueError(f"chat_template_kwargs has {name!r}, which this model's chat template never reads: {way_out}")


@functools.lru_cache
def _quoted_words(source: str) -> frozenset[str]:
    return frozenset(re.findall(r"""['"](\w+)(?=['"])""", source))


@functools.lru_cache
def _variables(source: str) -> frozenset[str]:
    """The names that a template takes from its caller."""
    source = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source)  # a tag that only transformers has
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        return frozenset(jinja2.meta.find_undeclared_variables(environment.parse(source)))
    except jinja2.TemplateError:  # transformers may have a further tag or filter
        return frozenset(re.findall(r"\w+", source))
