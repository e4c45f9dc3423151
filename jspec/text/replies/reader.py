"""From the tokens of an answer to its message."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jspec.text.chats import tool_schema
from jspec.text.detokenizer import Detokenizer
from jspec.text.messages import is_message
from jspec.text.prompts import template_options
from jspec.text.replies.forms import ReplyForm, form_of
from jspec.text.replies.parser import AssistantMessage, Parsed, ReplyParser
from jspec.text.transcript import PRECEDING_TOKENS, Transcript


@dataclass(frozen=True)
class ReplyRules:
    """All that decides how the replies to one chat are read."""

    form: ReplyForm
    detokenizer: Detokenizer  # which keeps the markers, whatever the caller's `skip_special_tokens`
    stops: Sequence[str]
    tools: Sequence[Any]  # those that may be called
    constrained: bool

    def message(self, prompt: list[int], answer: list[int]) -> AssistantMessage:
        return ReplyReader(self, prompt).read(answer, final=True).message()


def reply_rules(
    prompt: Any, options: Mapping[str, Any], detokenizer: Detokenizer | None, stops: Sequence[str], constrained: bool
) -> ReplyRules | None:
    """None for a prompt that skips the chat template, whose reply is only text. `options` are that prompt's."""
    if detokenizer is None or options.get("raw") or not detokenizer.tokenizer.chat_template:
        return None
    if not isinstance(prompt, str) and not is_message(prompt[0]):
        return None
    for_template = template_options(prompt, options.get("chat_template_kwargs"), options.get("tools"))
    tools = for_template.get("tools") or for_template.get("xml_tools") or ()
    # A pattern or a choice is the whole answer, even if it spells out a call.
    if options.get("tool_choice") == "none" or options.get("regex") is not None or options.get("choices") is not None:
        tools = ()
    tools = tuple(tool for tool in tools if isinstance(tool, Mapping) or callable(tool))
    return ReplyRules(form_of(detokenizer.tokenizer) or ReplyForm(), detokenizer, stops, tools, constrained)


class ReplyReader:
    """Reads one reply, as its tokens come."""

    def __init__(self, rules: ReplyRules, prompt: list[int]) -> None:
        detokenizer = rules.detokenizer
        hidden = detokenizer.hidden_in(rules.stops)
        self._transcript = Transcript(detokenizer, rules.stops, prompt[-PRECEDING_TOKENS:], hidden)
        prompt_text = ""
        if rules.form.turn or rules.form.thinking or rules.tools:
            prompt_text = detokenizer.tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
        tools = [tool_schema(tool) for tool in rules.tools]
        self._parser = ReplyParser(rules.form, prompt_text, tools, rules.constrained)

    def read(self, tokens: list[int], final: bool) -> Parsed:
        """What these tokens add. They do not include a stop token."""
        self._transcript.extend(tokens)
        return self._parser.feed(self._transcript.take(final), final)
