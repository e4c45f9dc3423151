"""Puts a reply's constraint together: its thinking, its calls and its answer, from where the prompt leaves off."""

import contextlib
import functools
import json
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from jspec.text.constraints import lark
from jspec.text.constraints.answers import AnyAnswer, Either
from jspec.text.constraints.calls import ANY_ARGUMENTS, CallWriter, Tool, marker_tokens, text_without_calls
from jspec.text.constraints.grammar import Grammar
from jspec.text.constraints.matcher import Answer, Constraint
from jspec.text.constraints.requirements import Requirements
from jspec.text.constraints.thinking import ThinkingFirst
from jspec.text.constraints.vocabulary import vocabulary_of
from jspec.text.replies.forms import GEMMA_THINKING, Calls, ReplyForm, Start, form_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

GEMMA_THINKING_ON = "<|think|>"  # in the system turn


def reply_constraint(
    requirements: Requirements, prompt: str, tokenizer: "PreTrainedTokenizerFast", vocab: int, stops: frozenset[int]
) -> Constraint | None:
    """None if the reply is free. `prompt` is the prompt's text, with its special tokens."""
    form = form_of(tokenizer) or ReplyForm()
    if requirements.thinking_budget is not None and form.thinking is None:
        raise ValueError("thinking_budget needs a model that thinks, and this one's chat template has no thinking")
    if requirements.tools and form.calls is None:
        if requirements.option != "json_schema":
            raise ValueError(
                f"{requirements.option} needs the form in which the model calls tools, and its chat template shows "
                "none that jspec knows: leave it out, and describe the call with json_schema or regex"
            )
        requirements = replace(requirements, tools=())
    return _compiled(Reply(requirements, form, _start(form, prompt, requirements), tokenizer, vocab, stops))


def _start(form: ReplyForm, prompt: str, requirements: Requirements) -> Start:
    start = form.start(prompt)
    if start is not Start.IN_THINKING and form.turn and not re.search(form.turn, prompt):
        return Start.PAST_THINKING  # a plain text goes on with no header and no thinking
    if start is Start.BEFORE_THINKING and form.thinking == GEMMA_THINKING and GEMMA_THINKING_ON not in prompt:
        # Thinking is off. A constraint then leaves no room for it, but a budget alone still bounds it.
        return start if requirements.option == "thinking_budget" else Start.PAST_THINKING
    return start


@functools.lru_cache(32)
def _compiled(reply: "Reply") -> Constraint | None:
    return reply.constraint()


@dataclass(frozen=True)
class Reply:
    """All that a constraint follows from, so that like requests share one."""

    requirements: Requirements
    form: ReplyForm
    start: Start
    tokenizer: "PreTrainedTokenizerFast"
    vocab: int
    stops: frozenset[int]

    def constraint(self) -> Constraint | None:
        thinking = self.form.thinking
        if thinking is None or self.start is Start.PAST_THINKING:
            return self._answer(lead="", header="")

        header = self.form.answer_header
        budget = self.requirements.thinking_budget
        vocabulary = vocabulary_of(self.tokenizer, self.vocab)
        before_close, close, lead = thinking.closing.partition(thinking.close)
        after = self._answer(lead, header)
        if after is not None:
            ending = before_close + close  # the grammar has the rest
        elif budget is not None:
            # With no tool to call, only the answer's channel is left, and the model cannot open a second thinking.
            ending = thinking.closing + ("" if self.requirements.has_tools else header)
        else:
            return None
        at_once = None
        if self.start is not Start.IN_THINKING:
            at_once = self._answer("", header) or AnyAnswer(vocabulary)
        return ThinkingFirst(
            vocabulary,
            thinking,
            at_once=at_once,
            after=after or AnyAnswer(vocabulary),
            barred=frozenset() if after is None else self.stops,
            budget=budget,
            ending=ending,
        )

    def _answer(self, lead: str, header: str) -> Answer | None:
        """All that follows the thinking, or None if that is free. It begins with `lead`, and content with `header`."""
        wanted = self.requirements
        calls = self.form.calls
        if calls is None or not wanted.tools:
            return self._content(lead + header) if wanted.kind else None
        if wanted.tool_mode == "required":
            return self._calls(lead, calls, wanted.tools)
        if wanted.tool_mode == "none":
            return self._content(lead + header)
        if wanted.kind:
            return Either((self._content(lead + header), self._optional_calls(lead, calls)))
        if calls.separator is None:  # the form itself has one call at most
            return None
        return self._optional_calls(lead, calls)

    def _content(self, lead: str) -> Grammar:
        wanted = self.requirements
        rules = self._rules()
        try:
            if wanted.kind == "json_schema":
                content = rules.rule(lark.json_of(wanted.text))
            elif wanted.kind == "regex":
                content = lark.regex(wanted.text)
            elif wanted.kind == "choices":
                content = lark.one_of(json.loads(wanted.text))
            else:
                assert self.form.calls is not None
                content = rules.terminal(text_without_calls(self.form.calls))
        except ValueError as error:
            raise ValueError(f"{wanted.kind}: {error}") from None
        return self._grammar(rules, lead, content)

    def _optional_calls(self, lead: str, form: Calls) -> Grammar:
        """A call that nobody forces need not keep to its schema, so a tool that cannot be kept to is no error."""
        with contextlib.suppress(ValueError):
            return self._calls(lead, form, self.requirements.tools)
        loose = tuple(Tool(tool.name, json.dumps(ANY_ARGUMENTS)) for tool in self.requirements.tools)
        return self._calls(lead, form, loose)

    def _calls(self, lead: str, form: Calls, tools: tuple[Tool, ...]) -> Grammar:
        wanted = self.requirements
        rules = self._rules()
        writer = CallWriter(rules, form, tools, several=wanted.several_calls)
        if wanted.tool_mode == "required":
            return self._grammar(rules, lead, writer.calls())
        if wanted.kind:
            return self._grammar(rules, lead, writer.calls_in_any_spelling())
        return self._grammar(rules, lead, writer.text_and_then_any_calls())

    def _rules(self) -> lark.Rules:
        return lark.Rules(vocabulary_of(self.tokenizer, self.vocab))

    def _grammar(self, rules: lark.Rules, lead: str, body: str) -> Grammar:
        vocabulary = vocabulary_of(self.tokenizer, self.vocab)
        # llguidance can take back a token that a grammar names by its id only if that token is special.
        reserved = {piece for piece in vocabulary.pieces(lead) if isinstance(piece, int)}
        if self.form.calls is not None and self.requirements.tools:
            reserved |= marker_tokens(self.form.calls, vocabulary)
        if reserved:
            vocabulary = vocabulary_of(self.tokenizer, self.vocab, frozenset(reserved))
        text = rules.grammar(f"{rules.text(lead)} {body}")
        return Grammar(str(self.requirements.option), text, vocabulary, self.stops)
