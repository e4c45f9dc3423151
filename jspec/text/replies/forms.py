"""How each family of models writes its thinking and its calls of tools.

A form says it twice: as texts, from which a grammar can write a reply, and as the fields of a response template,
by which transformers' parser reads one.
"""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Field = Mapping[str, Any]  # of a response template, in transformers' format

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")


class Start(enum.Enum):
    """Where a prompt leaves the model."""

    BEFORE_THINKING = enum.auto()  # it may open a thinking, or answer at once
    IN_THINKING = enum.auto()
    PAST_THINKING = enum.auto()  # in the answer, as always for a family that does not think
    IN_HEADER = enum.auto()  # it has yet to name a channel: the thinking's, the answer's or a call's


@dataclass(frozen=True)
class Thinking:
    """`open` and `close` are the markers. `opening` and `closing` have them with all that the family writes around."""

    open: str
    close: str
    opening: str
    closing: str


@dataclass(frozen=True)
class Calls:
    """One call is `before_name + NAME + after_name + ARGUMENTS + after_arguments`.

    A reply's calls are `before_all + separator.join(calls) + after_all`, and then comes a stop token.
    """

    marker: str  # with which the calls begin, or "" if a call is bare JSON
    before_name: str
    after_name: str
    after_arguments: str
    # "json" is an object. "parameters" is `<parameter=KEY>\nVALUE\n</parameter>\n` for each, with a string as it is and
    # any other value as JSON. "gemma" is an object with sorted bare keys, no spaces, and strings between two `<|"|>`.
    arguments: Literal["json", "parameters", "gemma"]
    field: Field = field(compare=False, repr=False)
    separator: str | None = None  # None if a reply can have only one call
    before_all: str = ""
    after_all: str = ""


@dataclass(frozen=True)
class ReplyForm:
    thinking: Thinking | None = None
    calls: Calls | None = None
    answer_header: str = ""  # what must come before the content, in a family whose replies have headers
    turn: str = ""  # a pattern for the text after which the assistant's turn starts
    response_template: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)  # the tokenizer's own

    def written(self, prompt: str) -> str:
        """The part of the reply that the prompt already holds, such as an opening `<think>`."""
        turns = list(re.finditer(self.turn, prompt, re.DOTALL)) if self.turn else []
        if turns:
            return prompt[turns[-1].end() :]
        # In an unknown template, only the very end of the prompt is surely not a user's text.
        if self.thinking is not None:
            opened = re.escape(self.thinking.open)
            closed = re.escape(self.thinking.close)
            if ending := re.search(rf"{opened}\s*({closed}\s*)?\Z", prompt):
                return ending[0]
        return ""

    def start(self, prompt: str) -> Start:
        """Where the reply starts. `prompt` is the text of a chat, with its special tokens."""
        written = self.written(prompt).lstrip()
        if self.answer_header and not written:
            return Start.IN_HEADER
        if self.thinking is None:
            return Start.PAST_THINKING
        if not written:
            return Start.BEFORE_THINKING
        if written.startswith(self.thinking.open) and self.thinking.close not in written:
            return Start.IN_THINKING
        return Start.PAST_THINKING


THINK_TAGS = Thinking("<think>", "</think>", opening="<think>\n", closing="\n</think>\n\n")
SMOLLM3_THINKING = replace(THINK_TAGS, closing="\n</think>\n")
MISTRAL_THINKING = Thinking("[THINK]", "[/THINK]", opening="[THINK]", closing="[/THINK]")
GEMMA_THINKING = Thinking("<|channel>thought", "<channel|>", opening="<|channel>thought\n", closing="\n<channel|>")
HARMONY_THINKING = Thinking(
    open="<|channel|>analysis<|message|>",
    close="<|end|>",
    opening="<|channel|>analysis<|message|>",
    closing="<|end|><|start|>assistant",
)

NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}

JSON_IN_TAGS = Calls(
    marker="<tool_call>",
    before_name='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n</tool_call>",
    arguments="json",
    separator="\n",
    field={"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
)
PARAMETERS_IN_TAGS = Calls(
    marker="<tool_call>",
    before_name="<tool_call>\n<function=",
    after_name=">\n",
    after_arguments="</function>\n</tool_call>",
    arguments="parameters",
    separator="\n",
    field={
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^<>\n]+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": NAMED_CALL,
    },
)
LLAMA_CALLS = Calls(
    marker="",
    before_name='{"name": "',
    after_name='", "parameters": ',
    after_arguments="}",
    arguments="json",
    # The template has no place for content beside a call, so a call is all of a reply.
    field={"open_pattern": r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")', "content": "json"},
)
MISTRAL_LIST = Calls(
    marker="[TOOL_CALLS]",
    before_all="[TOOL_CALLS][",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    after_all="]",
    arguments="json",
    separator=", ",
    field={"open": "[TOOL_CALLS]", "content": "json"},
)
MISTRAL_SPACED_LIST = replace(MISTRAL_LIST, before_all="[TOOL_CALLS] [")
MISTRAL_NAMED = Calls(
    marker="[TOOL_CALLS]",
    before_name="[TOOL_CALLS]",
    after_name="[ARGS]",
    after_arguments="",
    arguments="json",
    separator="",
    field={
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[\s]+)(?:\[CALL_ID\])?(?P<id>\w*)\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        "transform": {"id": "{id}", **NAMED_CALL},
    },
)
GEMMA_CALLS = Calls(
    marker="<|tool_call>",
    before_name="<|tool_call>call:",
    after_name="",
    after_arguments="<tool_call|>",
    arguments="gemma",
    separator="",
    field={
        "open_pattern": r"<\|tool_call>call:(?P<name>[^{<\s]+)",
        "close": "<tool_call|>",
        "content": "json",
        "transform": NAMED_CALL,
    },
)

# The first header of a reply is begun by the prompt.
HARMONY_ROLE = r"(?:<\|start\|>assistant)?"
HARMONY_TYPE = r" ?(?:<\|constrain\|>)?\w*<\|message\|>"
HARMONY_CALLS = Calls(
    marker=" to=functions.",
    before_name=" to=functions.",
    after_name="<|channel|>commentary json<|message|>",
    after_arguments="",
    arguments="json",
    field={
        # The template names the tool before the channel, and the model mostly after it.
        "open_pattern": (
            rf"{HARMONY_ROLE}(?:<\|channel\|>\w+)? to=functions\.(?P<name>[^<\s]+)(?:<\|channel\|>\w+)?{HARMONY_TYPE}"
        ),
        "close": ["<|call|>", "<|end|>"],
        "content": "json",
        "transform": NAMED_CALL,
    },
)
HARMONY = ReplyForm(HARMONY_THINKING, HARMONY_CALLS, "<|channel|>final<|message|>", turn=r"<\|start\|>assistant")
HARMONY_FIELDS: dict[str, Field] = {
    "reasoning": {"open_pattern": rf"{HARMONY_ROLE}<\|channel\|>analysis<\|message\|>", "close": "<|end|>"},
    "content": {"open_pattern": rf"{HARMONY_ROLE}<\|channel\|>(?:final|commentary){HARMONY_TYPE}", "close": "<|end|>"},
    "unfinished_header": {"open_pattern": rf"(?:<\|start\|>\w*|{HARMONY_ROLE}<\|channel\|>\w*)\Z"},
}

# In each table, the first row wins whose text a chat template holds.
THINKING_BY_TEXT = {
    "<|channel>": GEMMA_THINKING,
    "[THINK]": MISTRAL_THINKING,
    "xml_tools": SMOLLM3_THINKING,
    "<think>": THINK_TAGS,
    "</think>": THINK_TAGS,
}
CALLS_BY_TEXT = {
    "<|tool_call>": GEMMA_CALLS,
    "<parameter=": PARAMETERS_IN_TAGS,
    "<arg_key>": None,  # within <tool_call> too, but not JSON
    "<tool_call>": JSON_IN_TAGS,
    "[ARGS]": MISTRAL_NAMED,
    "[TOOL_CALLS] [": MISTRAL_SPACED_LIST,
    "[TOOL_CALLS]": MISTRAL_LIST,
    "Environment: ipython": LLAMA_CALLS,
}
TURN_BY_TEXT = {
    "<|im_start|>": r"<\|im_start\|>assistant\n?",
    "<|turn>": r"<\|turn>model\n|<tool_response\|>",
    "<\uff5cAssistant\uff5c>": "<\uff5cAssistant\uff5c>",  # DeepSeek's bars are full-width
    "<|start_header_id|>": r"<\|start_header_id\|>assistant<\|end_header_id\|>\n*",
    "[/INST]": r"\[/INST\]|\[/TOOL_RESULTS\]",
}


def form_of(tokenizer: Any) -> ReplyForm | None:
    """The form of a model's replies, or None if they are only content. It goes by the chat template, not by a name."""
    source = getattr(tokenizer, "chat_template", None) or ""
    if isinstance(source, Mapping):  # one template for chats, and one for tools
        source = "".join(source.values())
    form = form_in(source)
    response_template = getattr(tokenizer, "response_template", None)
    if isinstance(response_template, Mapping) and response_template.get("fields"):
        return _with_response_template(form, response_template)
    if form.thinking is None and form.calls is None:
        return None
    return form


def form_in(source: str) -> ReplyForm:
    """The form that the source of a chat template shows."""
    if "<|channel|>" in source:
        return HARMONY
    return ReplyForm(
        thinking=next((thinking for text, thinking in THINKING_BY_TEXT.items() if text in source), None),
        calls=next((calls for text, calls in CALLS_BY_TEXT.items() if text in source), None),
        turn=next((turn for text, turn in TURN_BY_TEXT.items() if text in source), ""),
    )


def pattern_of(spec: Mapping[str, Any], key: str) -> str | None:
    """A response template gives a delimiter as a pattern, a text, or a list of texts. This is the pattern for any."""
    if key not in spec:
        return spec.get(f"{key}_pattern")
    texts = [spec[key]] if isinstance(spec[key], str) else spec[key]
    return "|".join(re.escape(text) for text in sorted(texts, key=len, reverse=True))


def _with_response_template(form: ReplyForm, response_template: Mapping[str, Any]) -> ReplyForm:
    thinking = form.thinking
    for name in REASONING_KEYS:
        spec = response_template["fields"].get(name, {})
        if not (isinstance(spec.get("open"), str) and isinstance(spec.get("close"), str)):
            continue
        if thinking is None or thinking.close != spec["close"].strip():
            thinking = Thinking(spec["open"].strip(), spec["close"].strip(), spec["open"], spec["close"])
    turn = pattern_of(response_template, "start_anchor") or form.turn
    return replace(form, thinking=thinking, turn=turn, response_template=response_template)
